"""CSV and TSV as spreadsheets save them: finding the delimiter, and the header below any title."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from xbench.data.decode import EXTENSIONS
from xbench.data.tables.table import FILE_HEADERS, ID_HEADERS, Row, Table, plain, tidy
from xbench.errors import UserError

_DELIMITERS = ",;\t|"
_SAMPLED_CHARACTERS = 2**18
_SAMPLED_ROWS = 100
_MOST_ROWS_ABOVE_DATA = 20
_KNOWN_HEADERS = set(chain(*FILE_HEADERS, ID_HEADERS))


def parse_delimited(path: Path, text: str) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell may hold a mask
    delimiter = max(_DELIMITERS, key=lambda delimiter: _regularity(text[:_SAMPLED_CHARACTERS], delimiter))
    rows: list[Any] = []
    try:
        rows.extend(_filled_rows(text, delimiter))
    except csv.Error as error:
        where = f"after line {rows[-1].line}" if rows else "in its first row"
        raise UserError(f"{path} cannot be read as a table {where}: {error}. Look for a stray quote.") from error
    if not rows:
        return Table(path, [], [])
    columns, body = _header_and_body(rows)
    for row in body:
        if any(row.cells[len(columns) :]):
            raise UserError(
                f"line {row.line} of {path} has more cells than the {len(columns)} columns of its header. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        row.cells[len(columns) :] = [""] * (len(columns) - len(row.cells))
    return Table(path, columns, body)


def _filled_rows(text: str, delimiter: str) -> Iterator[Any]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    for cells in reader:
        if any(tidied := list(map(tidy, cells))):
            yield Row(reader.line_num, tidied)  # type: ignore[arg-type]


def _regularity(sample: str, delimiter: str) -> tuple[int, int, int]:
    """Rows of the commonest width; to break a tie, cells that are file names or known headers; then that width.

    `csv.Sniffer` is misled by a title, and by lists inside cells.
    """
    rows: list[Any] = []
    with suppress(csv.Error):  # the wrong delimiter, or the sample's end
        rows.extend(row.cells for row in islice(_filled_rows(sample, delimiter), _SAMPLED_ROWS))
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)
    if width == 1 and count > 1:
        return 0, 0, 0
    familiar = sum(_is_file_name(cell) or plain(cell) in _KNOWN_HEADERS for cell in chain(*rows))
    return count * (max(map(len, rows), default=0) > 1), familiar, width


def _header_and_body(rows: list[Any]) -> tuple[list[str], list[Row]]:
    """The header is the fullest row above the data. Columns without one are called 1, 2, ..."""
    top = rows[:_MOST_ROWS_ABOVE_DATA]
    data_start = next((number for number, row in enumerate(top) if any(map(_is_file_name, row.cells))), None)
    filled = [sum(map(bool, row.cells)) for row in top]

    def likeness(number: int) -> tuple[bool, int, int]:
        """A known header counts most, unless the row is as bare as a title; then fullness, then nearness."""
        is_known = any(plain(cell) in _KNOWN_HEADERS for cell in top[number].cells)
        is_full_enough = filled[number] >= max(min(2, filled[-1]), max(filled) / 2)
        nearness = -number if data_start is None else number
        return is_known and is_full_enough, filled[number], nearness

    header = max(range(len(top) if data_start is None else data_start), key=likeness, default=None)
    if data_start is not None and (header is None or _is_title(top[header], top[data_start])):
        width = Counter(len(row.cells) for row in top[data_start:]).most_common(1)[0][0]
        return [str(number + 1) for number in range(width)], rows[data_start:]
    assert header is not None
    names = ["" if name.startswith("Unnamed: ") else name for name in top[header].cells]
    return names, rows[header + 1 :]


def _is_title(row: Row, first_of_data: Row) -> bool:
    """pandas leaves the header of its index empty, so a header's only name may stand in the second cell."""
    return not any(row.cells[1:]) and sum(map(bool, first_of_data.cells)) > 1


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(EXTENSIONS)
