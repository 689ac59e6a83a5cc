"""Refusing an output file that cannot be written, or that would replace something needed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from xbench.config import Config
from xbench.config.stored import is_run
from xbench.errors import UserError
from xbench.model.export_settings import EXPORT_CONFIG, is_export
from xbench.prediction.listing import Listing
from xbench.rundir import lock, run

_OF_A_RUN = {
    *(run.CONFIG, run.MANIFEST, run.STEPS, run.EVALS, run.TIMING, run.UNREADABLE),
    *(run.WEIGHTS, run.EMA_WEIGHTS, run.CHECKPOINTS, lock.LOCK, lock.TOKEN),
}
_WEIGHTS_SUFFIXES = (".safetensors", ".onnx", ".bin", ".pth")


def check_destinations(
    files: Mapping[str, Path], config: Config, inputs: Iterable[str | Path], listing: Listing
) -> None:
    """`files` are the outputs by their flags, and `inputs` the paths that the caller named."""
    needed = [*inputs, *_named_by(config)]
    targets = {flag: Path(os.path.realpath(path)) for flag, path in files.items()}
    if len(set(targets.values())) < len(targets):
        raise UserError(f"{' and '.join(files)} name the same file; give each its own")
    for flag, target in targets.items():
        if not target.parent.is_dir() or (os.path.lexists(target) and not target.is_file()):
            raise UserError(
                f"{flag}: cannot write {files[flag]}; give the name of a plain file in a folder that exists"
            )
        if owner := _owner(target):
            raise UserError(f"{flag}: {files[flag]} belongs to {owner}; choose another name")
        if target.exists() and _is_among(target, chain(needed, (image.path for image in listing))):
            raise UserError(f"{flag}: {files[flag]} is one of the inputs, and would be lost; choose another name")


def _named_by(config: Config) -> Iterator[Path]:
    """A run's table of labels is not read now, but the run needs it to resume."""
    data = config.data
    for path in filter(None, (config.model.checkpoint, data.class_map, data.labels)):
        yield Path(os.path.expanduser(path))
    if data.labels and data.root:
        yield Path(os.path.expanduser(data.root), data.labels)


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
