"""Writing CSV in which a user's text stays text when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xbench.errors import UserError
from xbench.files import atomic_writer

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def inert(cell: Any) -> Any:
    """A spreadsheet would run a file or class name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def csv_line(row: Iterable[Any], ending: str = "\r\n") -> bytes:
    """In UTF-8. A file name that is not UTF-8 keeps its bytes, so that it still names the file."""
    text = io.StringIO()
    csv.writer(text).writerow(map(inert, row))  # told of another ending, it would not quote a cell that holds a CR
    return (text.getvalue().removesuffix("\r\n") + ending).encode(errors="surrogateescape")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """The file appears whole or not at all."""
    try:
        with atomic_writer(path) as file:
            file.writelines(map(csv_line, rows))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
