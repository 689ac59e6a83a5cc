"""The peak memory of `xbench predict` as the images grow from a thousand to a hundred thousand.

    python benchmarks/predict_memory.py [--counts 1000 10000 100000] [--json]

The images are tiny, and all in one folder, which is the hardest case for listing them in order. The model is tiny
too, so that any growth shows. Each count runs in a new process, with --out and --features. Needs Linux.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

TINY = ("model.args.depth=1", "model.args.embed_dim=64", "train.stop_at_step=1", "data.workers=0")
_SECONDS_BETWEEN_LOOKS = 0.1


def xbench(*args: object) -> list[str]:
    return [sys.executable, "-m", "xbench", *map(str, args)]


def add_images(folder: Path, numbers: range) -> None:
    encoded = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(encoded, "JPEG")
    for number in numbers:
        (folder / f"photo {number}.jpg").write_bytes(encoded.getvalue())


def peak_mb(process: int) -> float:
    """0 once the process has gone."""
    try:
        lines = Path(f"/proc/{process}/status").read_text().splitlines()
    except OSError:
        return 0
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), 0)


def workers_of(process: int) -> list[int]:
    """Those that have started their own program; before that, a child shows its parent's memory."""
    try:
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        return [int(child) for child in children if b"data.worker" in Path(f"/proc/{child}/cmdline").read_bytes()]
    except OSError:
        return []


def measure(scratch: Path, count: int) -> dict[str, float]:
    rows, features = scratch / "rows.csv", scratch / "features.npy"
    command = xbench(
        "predict", scratch / "run", scratch / "images", "data.workers=1", "-o", rows, "--features", features
    )
    started, worker_mb = time.monotonic(), 0.0
    process = os.posix_spawn(sys.executable, command, os.environ)
    while not (ended := os.wait4(process, os.WNOHANG))[0]:
        worker_mb = max([worker_mb, *map(peak_mb, workers_of(process))])
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    _, status, usage = ended
    if status or not len(np.load(features, mmap_mode="r")) == rows.read_bytes().count(b"\n") - 1 == count:
        sys.exit(f"the prediction of {count:,} images failed, or lacks some")
    seconds = time.monotonic() - started
    return {"images": count, "main_mb": usage.ru_maxrss / 1024, "worker_mb": worker_mb, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, made = Path(folder), 0
        subprocess.run(xbench("train", *TINY, f"run.dir={scratch / 'run'}"), check=True, stdout=subprocess.DEVNULL)
        (scratch / "images").mkdir()
        for count in sorted(args.counts):
            add_images(scratch / "images", range(made, count))
            result, made = measure(scratch, count), count
            text = "{images:>9,} images  main {main_mb:.0f} MB  worker {worker_mb:.0f} MB  {seconds:.0f} s"
            print(json.dumps(result) if args.json else text.format(**result), flush=True)


if __name__ == "__main__":
    main()
