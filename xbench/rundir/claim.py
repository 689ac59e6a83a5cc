"""Taking a run directory: a new one, or an old one that holds the same run."""

import itertools
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from xbench.config.schema import Config
from xbench.config.stored import is_run
from xbench.errors import UserError
from xbench.files import PARTIAL_SUFFIX
from xbench.rundir import run
from xbench.rundir.checkpoints import Checkpoint, latest_checkpoint
from xbench.rundir.identity import describe_parts, differences, identity, recipe_hash, trained_legs
from xbench.rundir.lock import LOCK, locked
from xbench.rundir.manifest import DataRecord, Manifest, PartRecord
from xbench.rundir.tensors import select_prefix

_OURS = (run.CONFIG, run.STEPS, run.EVALS, run.TIMING, run.WEIGHTS, run.EMA_WEIGHTS, run.CHECKPOINTS)


@dataclass(frozen=True)
class Claim:
    dir: Path
    manifest: Manifest | None = None  # None: a new run
    checkpoint: Checkpoint | None = None

    @property
    def finished(self) -> bool:
        return self.manifest is not None and self.manifest["status"] == "finished"

    @property
    def has_trained(self) -> bool:
        return self.finished or self.checkpoint is not None


def claim(config: Config, data: DataRecord, model: str, held: ExitStack, warn: Callable[[str], None]) -> Claim:
    """Lock the run's directory until `held` closes, and load what there is to resume from.

    Without `run.dir`, a new folder is named after the `model`.
    """
    try:
        folder = Path(config.run.dir).expanduser() if config.run.dir else _new_folder(config, model)
        if (unlocked := _inspect(folder, config, data)).finished:
            return unlocked
        folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(locked(folder))
    except OSError as error:
        raise UserError(f"run.dir cannot be written: {error}") from error
    held.callback(_remove_if_unused, folder)
    claimed = _inspect(folder, config, data)  # again, now that nobody else can change it
    if claimed.manifest is None or claimed.finished:
        return claimed
    for leftover in (*folder.glob(f".*{PARTIAL_SUFFIX}"), *folder.glob(f"{run.CHECKPOINTS}/.*{PARTIAL_SUFFIX}")):
        leftover.unlink()
    checkpoint = latest_checkpoint(folder / run.CHECKPOINTS, warn)
    saved = max(leg["end_step"] for leg in claimed.manifest["legs"])
    if checkpoint is None and saved:
        raise UserError(
            f"{folder} reached step {saved}, but {run.CHECKPOINTS}/ is gone. Restore it, or choose a new run.dir"
        )
    return Claim(folder, claimed.manifest, checkpoint)


def check_same_model(claimed: Claim, own: nn.Module | None) -> None:
    """Whatever else a script changes, the stored weights must fit its model."""
    if not (claimed.manifest and claimed.has_trained):
        return
    old = {"the model": claimed.manifest["own_model"] or "model.name"}
    new = {"the model": "model.name" if own is None else type(own).__qualname__}
    if own is not None and old == new and (claimed.checkpoint or (claimed.dir / run.WEIGHTS).exists()):
        saved = claimed.checkpoint
        weights = select_prefix("model/", saved.tensors) if saved else run.Run.open(claimed.dir).weights()
        old, new = ({name: str(list(t.shape)) for name, t in state.items()} for state in (weights, own.state_dict()))
    if changes := differences(old, new):
        raise UserError(f"{claimed.dir} holds a run of another model:{changes}\nUndo that, or choose a new run.dir")


def changed_parts(claimed: Claim, parts: Mapping[str, PartRecord]) -> str:
    """A line for each of the script's parts that is not the one that the run last trained with."""
    if not (claimed.manifest and claimed.has_trained):
        return ""
    before = trained_legs(claimed.manifest["legs"])[-1]["parts"]
    unknown = {part: record for part, record in before.items() if record["fingerprint"] is None}
    return "".join(
        f"\n  the {part}: {history.replace(' then ', ' -> ')}"
        for part, history in describe_parts(before, {**parts, **unknown}).items()
        if " then " in history
    )


def _inspect(folder: Path, config: Config, data: DataRecord) -> Claim:
    if not is_run(folder):
        if taken := [name for name in _OURS if (folder / name).exists()]:
            raise UserError(f"run.dir={folder} is not a run, and its {taken[0]} would be overwritten; choose another")
        return Claim(folder)
    old = run.Run.open(folder)
    if not (folder / run.CONFIG).exists() and not old.steps:
        return Claim(folder)  # killed between writing its first two files
    if changes := differences(identity(old.config, old.manifest["data"], {}), identity(config, data, {})):
        raise UserError(
            f"{folder} holds a run with another recipe or data set:{changes}\n"
            f"Undo that to resume it. To start a new run from its weights, choose a new run.dir "
            f"and add model.checkpoint={folder}"
        )
    return Claim(folder, old.manifest)


def _new_folder(config: Config, model: str) -> Path:
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        return Path("runs", f"{_safe(config.model.name)}-{recipe_hash(config)}")  # a restart must find the same one
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{_safe(model)}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder
        if not folder.exists():
            raise NotADirectoryError(f"{folder.parent} is not a folder")
    raise AssertionError


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)[-60:]


def _remove_if_unused(folder: Path) -> None:
    if [path.name for path in folder.iterdir()] == [LOCK]:
        (folder / LOCK).unlink()
        with suppress(OSError):  # a mount point, or the working directory
            folder.rmdir()
