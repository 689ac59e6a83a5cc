"""Refusing an output file that would replace an input, or a file of a run or an export."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from xbench.config import Config
from xbench.config.stored import METADATA, is_run
from xbench.errors import UserError
from xbench.model.export_settings import EXPORT_CONFIG, is_export
from xbench.rundir import lock, run
from xbench.rundir.mistakes import MISTAKES

_OF_A_RUN = {
    *(run.CONFIG, run.MANIFEST, run.STEPS, run.EVALS, run.TIMING, run.UNREADABLE),
    *(run.WEIGHTS, run.EMA_WEIGHTS, run.CHECKPOINTS, MISTAKES, lock.LOCK, lock.TOKEN),
}
_WEIGHTS_SUFFIXES = (".safetensors", ".onnx", ".bin", ".pth")


def check_expendable(flag: str, file: Path, config: Config, inputs: Iterable[str | Path] = ()) -> None:
    """`inputs` are those beside the files that `config` names."""
    target = Path(os.path.realpath(file))
    if owner := _owner(target):
        raise UserError(f"{flag}: {file} belongs to {owner}; choose another name")
    if target.exists() and _is_among(target, chain(_named_by(config), inputs)):
        raise UserError(f"{flag}: {file} is one of the inputs, and would be lost; choose another name")


def _named_by(config: Config) -> Iterator[Path]:
    """Even where the tables of labels are not read now, the run needs them to resume."""
    data = config.data
    tables = [Path(os.path.expanduser(table)) for table in (data.labels, data.val_split) if table]
    yield from (Path(os.path.expanduser(path)) for path in (config.model.checkpoint, data.class_map) if path)
    yield from tables
    yield from (tables[0].parent / table for table in tables[1:])
    if data.root:
        root = Path(os.path.expanduser(data.root))
        yield from (root / table for table in tables)
        yield from (path for name in METADATA for depth in ("", "*/") for path in root.glob(depth + name))


def _owner(file: Path) -> str | None:
    folder = file.parent
    if is_run(folder) and file.name in _OF_A_RUN:
        return f"the run {folder}"
    if folder.name == run.CHECKPOINTS and is_run(folder.parent):
        return f"the run {folder.parent}"
    if is_export(folder) and (file.name == EXPORT_CONFIG or file.suffix in _WEIGHTS_SUFFIXES):
        return f"the exported model {folder}"
    return None


def _is_among(file: Path, others: Iterable[str | Path]) -> bool:
    status = file.stat()
    for other in others:
        try:
            if os.path.samestat(status, os.stat(os.path.expanduser(other))):
                return True
        except (OSError, ValueError):
            continue
    return False
