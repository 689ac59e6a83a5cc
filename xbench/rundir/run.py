"""Reading a run directory."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xbench.config import Config, load_config
from xbench.config.stored import CONFIG, MANIFEST, is_run, read_manifest
from xbench.errors import UserError
from xbench.metrics import Metric
from xbench.rundir.manifest import FORMAT_VERSION, Leg, Manifest, migrated

if TYPE_CHECKING:
    from torch import Tensor

STEPS = "steps.jsonl"
EVALS = "evals.jsonl"
TIMING = "timing.jsonl"
UNREADABLE = "unreadable.jsonl"
WEIGHTS = "weights.safetensors"
EMA_WEIGHTS = "weights_ema.safetensors"
CHECKPOINTS = "checkpoints"

Line = dict[str, Any]


def read_lines(path: Path) -> list[Line]:
    """A log's lines. A last one without its newline was cut short by a crash, and is left out."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    parsed = []
    for number, line in enumerate(lines, 1):
        try:
            parsed.append(json.loads(line))
        except ValueError as error:
            raise UserError(f"line {number} of {path} is damaged ({error}); remove or restore it") from error
    return parsed


@dataclass(frozen=True)
class Run:
    """A run directory as it was when each part was first read. docs/runs.md describes the files."""

    dir: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        folder = Path(path).expanduser()
        if not is_run(folder):
            raise UserError(f"{folder} is not a run directory: it has no {MANIFEST}")
        manifest = read_manifest(folder)
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}, above this xbench's {FORMAT_VERSION}; upgrade it")
        try:
            return cls(folder, migrated(manifest))
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / MANIFEST} is not a readable xbench manifest: {error!r}") from error

    @cached_property
    def config(self) -> Config:
        return load_config(self.dir / CONFIG)

    @cached_property
    def steps(self) -> list[Line]:
        return read_lines(self.dir / STEPS)

    @cached_property
    def evals(self) -> list[Line]:
        return read_lines(self.dir / EVALS)

    @cached_property
    def timing(self) -> list[Line]:
        return read_lines(self.dir / TIMING)

    def weights(self) -> "dict[str, Tensor]":
        from xbench.rundir.tensors import read_tensors  # imports torch, which reading the logs does not need

        return read_tensors(self.dir / WEIGHTS)[0]

    @property
    def legs(self) -> list[Leg]:
        """One entry for each time the run was started, with its hardware and software."""
        return self.manifest["legs"]

    @property
    def status(self) -> str:
        """`running` (or killed), `stopped`, `interrupted`, `failed` or `finished`."""
        return self.manifest["status"]

    @property
    def classes(self) -> list[str]:
        return self.manifest["data"]["classes"]

    @property
    def metrics(self) -> list[Metric]:
        """What its evaluations report: the task's main metric first, and the loss among them."""
        return [Metric(**fields) for fields in self.manifest["metrics"]]

    @property
    def best_checkpoint(self) -> Path | None:
        """The file of the best evaluation, for `model.checkpoint`. None before the first evaluation."""
        from xbench.rundir.checkpoints import checkpoint_path  # imports torch

        step = self.manifest.get("best_step")
        return checkpoint_path(self.dir / CHECKPOINTS, step) if step else None

    @property
    def stopped_by(self) -> str | None:
        """The observer that ended the run early, if one did."""
        return self.legs[-1].get("stopped_by") if self.status == "stopped" else None

    @property
    def seconds(self) -> float:
        """Training time over all legs, evaluation included."""
        return sum(leg["seconds"] for leg in self.legs)
