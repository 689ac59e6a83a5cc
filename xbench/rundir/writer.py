"""Writing a run directory, so that a crash at any moment leaves one that resumes."""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from xbench.config import dump_config
from xbench.config.plan import Plan
from xbench.config.schema import Config, flatten
from xbench.errors import RunError
from xbench.files import write_atomically
from xbench.rundir import run
from xbench.rundir.checkpoints import Checkpoint, prune, write_checkpoint
from xbench.rundir.claim import Claim
from xbench.rundir.environment import describe_environment
from xbench.rundir.identity import recipe_hash
from xbench.rundir.tensors import select_prefix, write_tensors
from xbench.rundir.trackers import open_trackers

_LOGS = {run.STEPS: "train", run.EVALS: "val", run.TIMING: "speed", run.UNREADABLE: None}  # to tracker sections


class RunWriter:
    """One leg of a run. Only rank 0 has one."""

    def __init__(self, claim: Claim, plan: Plan, facts: dict[str, Any], device: dict[str, Any]) -> None:
        """`facts` are the manifest's entries that no later leg changes: the data and the initial weights."""
        self.dir, self._config = claim.dir, plan.config
        start = claim.checkpoint.step if claim.checkpoint else 0
        self._leg: dict[str, Any] = {
            "start_step": start,
            "end_step": start,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": 0.0,
            **describe_environment(),
            "device": device,
            "plan": plan.summary(),
            "execution": flatten(plan.config, "execution"),
        }
        new = {"format_version": run.FORMAT_VERSION, "recipe_hash": recipe_hash(plan.config), **facts}
        legs = [*(claim.manifest["legs"] if claim.manifest else []), self._leg]
        self._manifest = {**(claim.manifest if claim.manifest and start else new), "status": "running", "legs": legs}
        self._clock = time.monotonic()
        self._saver = ThreadPoolExecutor(1, "xbench-checkpoint")
        self._saving: Future | None = None
        with self._disk_errors():
            self._write_manifest()
            write_atomically(self.dir / run.CONFIG, dump_config(_portable(plan.config)).encode())
            evaluated = claim.checkpoint.evaluated_step if claim.checkpoint else 0
            for name in _LOGS:
                _rewind(self.dir / name, evaluated if name == run.EVALS else start)
            (self.dir / run.STEPS).touch()
            (self.dir / run.EVALS).touch()
        self._trackers = open_trackers(plan.config, self.dir, start, legs[0]["started"])

    def log(self, name: str, lines: Sequence[run.Line]) -> None:
        if self._saving and self._saving.done():
            self._wait()
        with self._disk_errors(), (self.dir / name).open("ab") as file:
            file.write(_encode(lines))
        for tracker in self._trackers if _LOGS[name] else ():
            for line in lines:
                values = {f"{_LOGS[name]}/{key}": value for key, value in line.items() if isinstance(value, float)}
                tracker.log(line["step"], values)

    def save(self, checkpoint: Checkpoint, best_step: int | None) -> None:
        """Returns at once, unless the previous save is still being written."""
        self._wait()
        self._saving = self._saver.submit(self._save, checkpoint, best_step)

    def close(self, status: str) -> None:
        try:
            self._wait()
            self._manifest["status"] = status
            with suppress(OSError) if status == "failed" else self._disk_errors():  # keep the first error
                self._write_manifest()
        finally:
            self._saver.shutdown()
            for tracker in self._trackers:
                tracker.close()

    def _save(self, checkpoint: Checkpoint, best_step: int | None) -> None:
        # The checkpoint comes after the logs and weights, so if it is on disk, they are too.
        for name in _LOGS:
            with suppress(FileNotFoundError), (self.dir / name).open("rb") as file:
                os.fsync(file.fileno())
        epoch = checkpoint.step // self._leg["plan"]["steps_per_epoch"]
        header = {"step": checkpoint.step, "epoch": epoch, "classes": self._manifest["data"]["classes"]}
        for name, prefix in ((run.WEIGHTS, "model/"), (run.EMA_WEIGHTS, "ema/")):
            if weights := select_prefix(prefix, checkpoint.tensors):
                write_tensors(self.dir / name, weights, header)
        write_checkpoint(self.dir / run.CHECKPOINTS, checkpoint, header)
        self._leg["end_step"], self._manifest["best_step"] = checkpoint.step, best_step
        self._write_manifest()
        prune(self.dir / run.CHECKPOINTS, self._config.run.keep_checkpoints, best_step)

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            with self._disk_errors():
                saving.result()

    def _write_manifest(self) -> None:
        self._leg["seconds"] = round(time.monotonic() - self._clock, 2)
        write_atomically(self.dir / run.MANIFEST, json.dumps(self._manifest, indent=1).encode() + b"\n")

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"cannot write to {self.dir}: {error.strerror or error}. The earlier checkpoints are intact; "
                f"make room, then run the same command with run.dir={self.dir} to go on"
            ) from error


def _encode(lines: Sequence[run.Line]) -> bytes:
    """Strict JSON has no NaN or infinity, so they become null."""
    finite = (
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in line.items()}
        for line in lines
    )
    return "".join(json.dumps(line) + "\n" for line in finite).encode()


def _rewind(path: Path, step: int) -> None:
    """Cut a log after `step`: the rest is about to be computed again, and a crash may have garbled it."""
    if not path.exists():
        return
    kept = position = 0
    with path.open("r+b") as file:
        for line in file:
            position += len(line)
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] > step or not line.endswith(b"\n"):
                    break
                kept = position
        file.truncate(kept)


def _portable(config: Config) -> Config:
    """So that `--config` on the stored file repeats the run, in a new directory, and finds the data from anywhere."""
    data = replace(config.data, root=_absolute(config.data.root), class_map=_absolute(config.data.class_map))
    return replace(config, data=data, run=replace(config.run, dir=None))


def _absolute(path: str | None) -> str | None:
    return str(Path(path).absolute()) if path and path != "demo" and Path(path).exists() else path
