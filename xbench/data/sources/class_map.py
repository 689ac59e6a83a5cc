"""The class map file: one class name a line, in label order, as timm reads it."""

import unicodedata
from pathlib import Path

from xbench.data.sources.class_names import kept_apart
from xbench.errors import UserError

MAX_BYTES = 64 * 2**20


def read_class_map(path: Path) -> tuple[str, ...]:
    """A line is a class's name, all of it. `relabelling` also finds a `synset description` line by either part."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"data.class_map: {path} is over {MAX_BYTES >> 20} MiB, too large for a list of classes.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"data.class_map: cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"data.class_map: {path} is not UTF-8 text. Save it as UTF-8, one class a line.") from error
    names = [line.strip() for line in unicodedata.normalize("NFC", text).rstrip().split("\n")]
    if "" in names:  # timm would count it as a class, so skipping it could silently shift the labels
        number = names.index("") + 1
        raise UserError(f"data.class_map: line {number} of {path} is empty. Give one class name on every line.")
    return kept_apart(names)
