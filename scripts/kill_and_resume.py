"""Kill a run with SIGKILL at seeded random moments, resume it each time, and compare it with a straight run.

python scripts/kill_and_resume.py [--kills 20] [--seed 0] [key=value ...]
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from xbench import Run, fit, load_config
from xbench.rundir.tensors import digest

SETTINGS = [
    "device.backend=cpu",
    "device.threads=1",
    "data.workers=0",
    "model.args={depth: 1, embed_dim: 32, patch_size: 14}",
    "model.drop=0.1",
    "train.global_batch=200",
    "train.epochs=6",
    "train.eval_every=1",
    "train.ema_decay=0.99",
    "schedule.warmup_epochs=0.5",
    "run.checkpoint_steps=4",
    "run.log_every=1",
]


def _train(folder: Path, settings: list[str]) -> None:
    fit(load_config(None, [*settings, f"run.dir={folder}"]), quiet=True)


def _logged_steps(folder: Path) -> int:
    log = folder / "steps.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def _train_until_a_save(folder: Path, settings: list[str], step: int, file_pattern: str) -> None:
    """From `step` on, die with such a file half written. A kill from outside could come too late for that."""

    def die_before_the_rename(event: str, args: tuple[Any, ...]) -> None:
        if event == "os.rename" and Path(args[1]).match(file_pattern) and _logged_steps(folder) >= step:
            os.truncate(args[0], os.path.getsize(args[0]) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die_before_the_rename)
    _train(folder, settings)


def kill_repeatedly(folder: Path, settings: list[str], kills: int, seed: int) -> dict[str, int]:
    """Every other kill is in a save. Returns how many kills landed, and how many in a save."""
    context, draws = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(["xbench.train.fit"])
    saved_files = itertools.cycle(["step-*.safetensors", "weights.safetensors"])
    report = {"kills": 0, "during_a_save": 0}
    for attempt in range(kills):
        step = _logged_steps(folder) + draws.randint(2, 10)
        if attempt % 2:
            process = context.Process(target=_train_until_a_save, args=(folder, settings, step, next(saved_files)))
            process.start()
        else:
            process = context.Process(target=_train, args=(folder, settings))
            process.start()
            while process.is_alive() and _logged_steps(folder) < step:
                time.sleep(0.002)
            time.sleep(draws.uniform(0, 0.1))
            process.kill()
        process.join()
        report["kills"] += process.exitcode == -signal.SIGKILL
        report["during_a_save"] += any(folder.rglob(f".*.safetensors.{process.pid}.*.partial"))
    process = context.Process(target=_train, args=(folder, settings))
    process.start()
    process.join()
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    settings = [*SETTINGS, *args.overrides]
    with tempfile.TemporaryDirectory() as scratch:
        report = kill_repeatedly(Path(scratch, "killed"), settings, args.kills, args.seed)
        _train(Path(scratch, "straight"), settings)
        killed, straight = (Run.open(Path(scratch, name)) for name in ("killed", "straight"))
        checks = {
            "every kill landed": report["kills"] == args.kills,
            "half of them in a save": report["during_a_save"] >= args.kills // 2,
            "same weights": digest(killed.weights()) == digest(straight.weights()),
            "same steps.jsonl": killed.steps == straight.steps,
            "same evals.jsonl": killed.evals == straight.evals,
        }
    print(
        f"{report['kills']} kills, {report['during_a_save']} during a save, over {len(straight.steps)} steps: {checks}"
    )
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
