"""Writing rows as CSV or JSON Lines, and features as a .npy file, a batch at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from xbench.errors import UserError
from xbench.files import atomic_writer
from xbench.prediction.answers import Row
from xbench.spreadsheet import csv_line

_SEPARATORS = (";", "|")  # for a multi-label cell


class CsvRows:
    """The header comes with the first row, so nothing is written if there is none."""

    def __init__(self, write: Callable[[bytes], Any], names: Sequence[str]) -> None:
        self._write, self._columns = write, list[str]()
        self._separator = next((mark for mark in _SEPARATORS if not any(mark in name for name in names)), "\n")

    def __call__(self, rows: list[Row]) -> None:
        if rows and not self._columns:
            self._columns = [column for column in rows[0] if not column.startswith("description")]
            self._write(csv_line(self._columns, "\n"))
        self._write(b"".join(csv_line((self._cell(row[column]) for column in self._columns), "\n") for row in rows))

    def _cell(self, value: Any) -> Any:
        return self._separator.join(value) if isinstance(value, list) else value


def json_lines(rows: list[Row]) -> bytes:
    """A byte of a name that is not UTF-8 becomes an escape, which `os.fsencode` turns back into that byte."""
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows).encode(errors="backslashreplace")


class FeatureRows:
    """NumPy pads a header so that its count of rows can be filled in later."""

    def __init__(self, file: BinaryIO, width: int) -> None:
        self._file, self._width, self._count = file, width, 0
        self.write_header()

    def __call__(self, features: NDArray[np.float32]) -> None:
        self._file.write(np.ascontiguousarray(features, "<f4").tobytes())
        self._count += len(features)

    def write_header(self) -> None:
        self._file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (self._count, self._width)}
        np.lib.format.write_array_header_1_0(self._file, header)


@contextmanager
def naming_failures(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """It appears if the block succeeds. A link is written through, not replaced."""
    in_the_block = None
    try:
        with atomic_writer(path.resolve()) as file:
            try:
                yield file
            except OSError as error:
                in_the_block = error
                raise
    except OSError as error:
        if error is in_the_block:
            raise
        raise UserError(f"cannot write {path}: {error.strerror}") from error
