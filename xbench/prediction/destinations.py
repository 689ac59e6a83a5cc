"""Refusing an output file that cannot be written, or that would replace something needed."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from xbench.config import Config
from xbench.errors import UserError
from xbench.prediction.listing import Listing
from xbench.train.expendable import check_expendable


def check_destinations(
    files: Mapping[str, Path], config: Config, inputs: Sequence[str | Path], listing: Listing
) -> None:
    """`files` are the outputs by their flags, and `inputs` the paths that the caller named."""
    targets = {flag: Path(os.path.realpath(path)) for flag, path in files.items()}
    if len(set(targets.values())) < len(targets):
        raise UserError(f"{' and '.join(files)} name the same file; give each its own")
    for flag, target in targets.items():
        if not target.parent.is_dir() or (os.path.lexists(target) and not target.is_file()):
            raise UserError(
                f"{flag}: cannot write {files[flag]}; give the name of a plain file in a folder that exists"
            )
        check_expendable(flag, files[flag], config, chain(inputs, (image.path for image in listing)))
