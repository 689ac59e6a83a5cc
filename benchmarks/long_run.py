"""The memory and time that `diff`, `report` and `stats` take on two runs of millions of steps. It needs Linux.

python benchmarks/long_run.py [--steps 4000000] [--allowance-mb 1000] [--dir DIR]

Each command first runs on two runs of 1,000 steps, and its peak address space is its baseline. It then runs on the long
runs with RLIMIT_AS at the baseline plus the allowance. The runs differ by rounding at every step, so all are compared.
They log their speed at every step too, and the second lacks a line, which costs a copy.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TEMPLATE = Path(__file__).parents[1] / "tests" / "train" / "fixtures" / "run-v1"
STEPS_BETWEEN_EVALUATIONS = 100

MEASURED = """
import re, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]),) * 2)
from xbench.cli import main
status = main(sys.argv[2:])
print(*re.findall(r"(?:VmPeak|VmHWM):\\s*(\\d+)", open("/proc/self/status").read()))
sys.exit(status)
"""


def write_run(folder: Path, steps: int, *, second: bool) -> None:
    """A released run's config and manifest, with logs of this length."""
    folder.mkdir(parents=True)
    manifest = json.loads((TEMPLATE / "manifest.json").read_text())
    manifest["status"], manifest["legs"][-1]["end_step"], manifest["legs"][-1]["plan"]["total_steps"] = (
        "finished",
        steps,
        steps,
    )
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "config.yaml").write_text((TEMPLATE / "config.yaml").read_text())
    losses = (1 + np.random.default_rng(0).random(steps) + second * 1e-7).tolist()
    with (folder / "steps.jsonl").open("w") as file:
        file.writelines(
            f'{{"step": {step}, "lr": {1 / (step + 999)}, "loss": {loss}, "grad_norm": {loss / 3}, '
            f'"batch_hash": "{step * 0x9E3779B97F4A7C15 % 2**64:016x}"}}\n'
            for step, loss in enumerate(losses, 1)
            if not (second and step == steps // 2)
        )
    with (folder / "timing.jsonl").open("w") as file:
        file.writelines(
            f'{{"step": {step}, "images_per_s": 812.4, "data_wait": 0.01}}\n' for step in range(1, steps + 1)
        )
    with (folder / "evals.jsonl").open("w") as file:
        file.writelines(
            json.dumps({"step": step, "epoch": epoch, "top1": 70.0, "top5": 90.0, "loss": 1.0, "count": 1000}) + "\n"
            for epoch, step in enumerate(range(STEPS_BETWEEN_EVALUATIONS, steps + 1, STEPS_BETWEEN_EVALUATIONS), 1)
        )


def peaks(command: list[str], folder: Path, cap: int = -1) -> tuple[int, int] | str:
    """The most address space and resident memory in bytes, or why the command failed."""
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, str(cap), *command], cwd=folder, capture_output=True, text=True
    )
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:  # diff exits 1 for the missing line
        return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    address_space, resident = (1024 * int(word) for word in done.stdout.split()[-2:])
    return address_space, resident


def cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4_000_000)
    parser.add_argument("--allowance-mb", type=int, default=1000)
    parser.add_argument("--dir", type=Path, help="keeps the runs (1.6 GB) for the next time")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        short, long = ((args.dir or Path(scratch)) / str(steps) for steps in (1000, args.steps))
        for folder in (short, long):
            if not folder.exists():
                write_run(folder / "a", int(folder.name), second=False)
                write_run(folder / "b", int(folder.name), second=True)
        for command in (["diff", "a", "b"], ["report", "a", "b"], ["stats", "a", "--vs", "b"]):
            baseline = peaks(command, short)
            assert not isinstance(baseline, str), baseline
            start = cpu_seconds()
            result = peaks(command, long, baseline[0] + args.allowance_mb * 10**6)
            if isinstance(result, str):
                failed = True
                print(f"{command[0]}: failed with {args.allowance_mb:,} MB above its baseline: {result}", flush=True)
                continue
            address_space, resident = ((peak - base) / 1e6 for peak, base in zip(result, baseline, strict=True))
            print(
                f"{command[0]}: {address_space:.0f} MB of address space and {resident:.0f} MB of resident memory above "
                f"its baseline ({baseline[0] / 1e6:,.0f} and {baseline[1] / 1e6:,.0f} MB), "
                f"in {cpu_seconds() - start:.0f} s of CPU time",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
