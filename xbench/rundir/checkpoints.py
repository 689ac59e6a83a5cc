"""The checkpoints of a run: writing, choosing one to resume from, and pruning."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from xbench.errors import UserError
from xbench.rundir.tensors import DamagedFileError, read_tensors, write_tensors

_NAME = re.compile(r"step-(\d+)\.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    """The state after `step` steps. Tensors are named `model/...`, `ema/...` and `optimizer/...`."""

    step: int
    tensors: dict[str, Tensor]
    state: dict[str, Any]

    @property
    def evaluated_step(self) -> int:
        return self.state["last_eval"]["step"] if self.state["last_eval"] else 0


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.safetensors"


def saved_steps(folder: Path) -> list[int]:
    """Newest first."""
    matches = (_NAME.fullmatch(path.name) for path in folder.glob("step-*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def write_checkpoint(folder: Path, checkpoint: Checkpoint, header: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    write_tensors(checkpoint_path(folder, checkpoint.step), checkpoint.tensors, {**header, "state": checkpoint.state})


def prune(folder: Path, keep: int, best_step: int | None) -> None:
    for step in saved_steps(folder)[keep:]:
        if step != best_step:
            checkpoint_path(folder, step).unlink()


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, header = read_tensors(path)
    if "state" not in header:
        raise DamagedFileError(f"{path} is damaged: it has no training state")
    return Checkpoint(header["step"], tensors, header["state"])


def latest_checkpoint(folder: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest sound checkpoint. Damaged newer ones are reported and set aside, not deleted."""
    damaged: dict[Path, DamagedFileError] = {}
    for path in (checkpoint_path(folder, step) for step in saved_steps(folder)):
        try:
            checkpoint = read_checkpoint(path)
        except DamagedFileError as error:
            damaged[path] = error
            continue
        for bad, reason in damaged.items():
            bad.replace(bad.with_suffix(".damaged"))
            warn(f"{reason}; using {path.name} instead")
        return checkpoint
    if damaged:
        reasons = "; ".join(map(str, damaged.values()))
        raise UserError(f"no sound checkpoint is left: {reasons}. Restore one, or choose a new run.dir")
    return None
