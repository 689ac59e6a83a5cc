"""From a table's cells to each image's class, set of classes, or numbers."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from xbench.data.sources.index import natural_key
from xbench.data.tables.columns import flag, not_a_flag
from xbench.data.tables.table import Cell, Row, Table, tidy
from xbench.errors import UserError

_SEPARATORS = ";|,"
_NAMED_SEPARATORS = {"space": " ", "comma": ",", "tab": "\t"}
_WRITTEN_LIST = re.compile(r"\[(.*)\]", re.DOTALL)  # as pandas writes a list into a cell
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]*,[0-9]+(e[-+]?[0-9]+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_LARGEST = float(np.finfo(np.float32).max)

#: A class, a set of classes, or numbers. None where a row has no label.
Value = str | frozenset[str] | tuple[float, ...] | None


@dataclass(frozen=True)
class Targets:
    values: Sequence[Value]  # one for each row
    names: list[str] = field(default_factory=list)  # of the columns, where each class or number has one
    how: str = ""


def read_targets(table: Table, columns: list[int], task: str, separator: str | None, *, in_order: bool) -> Targets:
    """Unless `in_order`, columns are sorted by name, so that moving one in the table changes nothing."""
    if not in_order:
        columns = sorted(columns, key=lambda column: natural_key(table.columns[column]))
    names = [table.columns[column] for column in columns]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{table.path} has several columns called {twice!r}. Rename all but one.")
    if task == "regress":
        return _numbers(table, columns)
    cells = [row.cells[columns[0]] for row in table.rows]
    is_one_flag = task == "multilabel" and separator is None and all(flag(cell) is not None for cell in cells)
    if len(columns) > 1 or is_one_flag:
        has_zeros = any(flag(row.cells[column]) == 0 for row in table.rows for column in columns)
        sets = [_flagged(table, row, columns, has_zeros) for row in table.rows]
        targets = Targets(sets, names)
    elif task == "multilabel":
        return _label_lists(table, cells, _NAMED_SEPARATORS.get(separator or "", separator))
    else:
        sets = [frozenset(filter(None, cell if isinstance(cell, list) else [cell])) or None for cell in cells]
        targets = Targets(sets)
    if task == "multilabel":
        return targets
    return Targets([_only(table, row, labels) for row, labels in zip(table.rows, sets, strict=True)])


def _only(table: Table, row: Row, labels: frozenset[str] | None) -> str | None:
    if labels and len(labels) > 1:
        raise UserError(f"{table.at(row)} has several labels, {sorted(labels)}. For that, set train.task=multilabel.")
    return min(labels) if labels else None


def _flagged(table: Table, row: Row, columns: list[int], has_zeros: bool) -> frozenset[str] | None:
    """An empty cell means no in a table without zeros. Beside zeros it may mean unknown."""
    if has_zeros and not any(row.cells[column] for column in columns):
        return None
    for column in columns:
        if flag(row.cells[column]) is None and (has_zeros or row.cells[column]):
            raise not_a_flag(table, row, column)
    return frozenset(table.columns[column] for column in columns if flag(row.cells[column]))


def _label_lists(table: Table, cells: list[Cell], separator: str | None) -> Targets:
    lists = [_as_written_list(cell) for cell in cells]
    texts = [cell for cell in lists if isinstance(cell, str)]
    separator = separator or _separator_of(table, texts)
    parted = (cell if isinstance(cell, list) else cell.split(separator) if separator else [cell] for cell in lists)
    sets = [frozenset(filter(None, map(tidy, labels))) for labels in parted]
    return Targets(sets, how=f", parted at {separator!r}" if separator and any(texts) else "")


def _as_written_list(cell: Cell) -> Cell:
    if isinstance(cell, str) and (written := _WRITTEN_LIST.fullmatch(cell)):
        return ["".join(groups) for groups in _LIST_ITEM.findall(written[1])]
    return cell


def _separator_of(table: Table, cells: list[str]) -> str | None:
    """A space counts only if a word of some cell is all of another cell, since a label may hold spaces too."""
    distinct = set(cells)
    found = [separator for separator in _SEPARATORS if any(separator in cell for cell in distinct)]
    spaced = sorted(cell for cell in distinct if " " in cell)
    if len(found) == 1 or not (found or spaced):
        return found[0] if found else None
    if not found and any(word in distinct for cell in spaced for word in cell.split()):
        return " "
    holds = " and ".join(map(repr, found)) or f"spaces, as {spaced[0]!r} does"
    raise UserError(
        f"The label cells of {table.path} hold {holds}, so it is not plain where one label ends. "
        "Set data.label_separator, for example to ';' or space."
    )


def _numbers(table: Table, columns: list[int]) -> Targets:
    by_column, names = [], []
    for column in columns:
        cells = [_as_written_list(row.cells[column]) for row in table.rows]
        lists = [cell if isinstance(cell, list) else [cell] * bool(cell) for cell in cells]
        width = len(next(filter(None, lists), [""]))
        name = table.columns[column]
        names += [name] if width == 1 else [f"{name} {number + 1}" for number in range(width)]
        by_column.append(list(_parsed(table, column, lists, width)))
    rows = zip(*by_column, strict=True)
    return Targets([sum(row, ()) if all(row) else None for row in rows], names)


def _parsed(table: Table, column: int, lists: list[list[str]], width: int) -> Iterator[tuple[float, ...]]:
    """A comma is the decimal mark if no cell has a point, and some cell cannot be read as thousands."""
    texts = [text for cell in lists for text in cell]
    commas = [text for text in texts if _DECIMAL_COMMA.fullmatch(text)]
    has_decimal_comma = not all(map(_MAYBE_THOUSANDS.fullmatch, commas)) and not any("." in text for text in texts)
    for row, cell in zip(table.rows, lists, strict=True):
        numbers = tuple(_number(text.replace(",", ".") if has_decimal_comma else text) for text in cell)
        if cell and (len(cell) != width or not all(abs(number) <= _LARGEST for number in numbers)):
            wanted = "a finite number" if width == 1 else f"a list of {width} finite numbers"
            raise UserError(
                f"{table.at(row)} has {row.cells[column]!r} in the column {table.columns[column]!r}, where "
                f"train.task=regress needs {wanted}. Write numbers like 1234.5, with no thousands mark, or leave the "
                "cell empty to leave the image out."
            )
        yield numbers


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
