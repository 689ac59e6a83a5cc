"""From a table's cells to each image's class, set of classes, or numbers."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from xbench.config.schema import DataConfig
from xbench.data.sources.index import natural_key
from xbench.data.tables.columns import LABEL_HEADERS, flag, not_a_flag
from xbench.data.tables.table import Cell, Row, Table, tidy
from xbench.errors import UserError

_SEPARATORS = ";|,"
_NAMED_SEPARATORS = {"space": " ", "comma": ",", "tab": "\t"}
_WRITTEN_LIST = re.compile(r"[\[({](.*)[\])}]", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)(?:'([^']*)'|"([^"]*)")""")
_WHOLE_AS_FLOAT = re.compile(r"-?[0-9]+\.0")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]*,[0-9]+(e[-+]?[0-9]+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_LARGEST = float(np.finfo(np.float32).max)

#: A class, a set of classes, or numbers. None where a row has no label.
Value = str | frozenset[str] | tuple[float, ...] | None


@dataclass(frozen=True)
class Targets:
    values: Sequence[Value]  # one for each row
    names: list[str] = field(default_factory=list)  # of the classes or the numbers; not for classify
    how: str = ""


def read_targets(table: Table, columns: list[int], task: str, data: DataConfig) -> Targets:
    """Columns that no key lists are sorted by name, so that moving one in the table changes nothing."""
    if data.label_column is None:
        columns = sorted(columns, key=lambda column: natural_key(table.columns[column]))
    names = [table.columns[column] for column in columns]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{table.path} has several columns called {twice!r}. Rename all but one.")
    if task == "regress":
        return _numbers(table, columns)
    cells = [row.cells[columns[0]] for row in table.rows]
    is_one_flag = all(flag(cell) is not None for cell in cells) and not table.called(LABEL_HEADERS[0], columns)
    if len(columns) > 1 or (task == "multilabel" and is_one_flag and data.label_separator is None):
        targets = Targets(_flagged(table, columns), names)
    elif task == "multilabel":
        targets = _label_lists(table, columns[0], data.label_separator)
    else:
        cells = [_as_written_list(cell) if cell[:1] == "[" else cell for cell in _whole_numbers_restored(cells)]
        lists = [cell if isinstance(cell, list) else [cell] for cell in cells]
        targets = _as_sets(lists, names[0])
    if task == "multilabel":
        return targets
    return Targets([_only(table, row, labels) for row, labels in zip(table.rows, targets.values, strict=True)])


def _whole_numbers_restored(cells: list[Cell]) -> list[Cell]:
    """pandas writes a column of whole numbers as `1.0` if it has an empty cell."""
    if "" in cells and all(_WHOLE_AS_FLOAT.fullmatch(str(cell)) for cell in cells if cell):
        return [str(cell).removesuffix(".0") for cell in cells]
    return cells


def _only(table: Table, row: Row, labels: Value) -> str | None:
    assert labels is None or isinstance(labels, frozenset)
    if labels and len(labels) > 1:
        raise UserError(f"{table.at(row)} has several labels, {sorted(labels)}. For that, set train.task=multilabel.")
    return min(labels) if labels else None


def _flagged(table: Table, columns: list[int]) -> list[Value]:
    """A table has one way to say no. Beside zeros, -1 or an empty cell may mean unknown."""
    flags = [[flag(row.cells[column]) for column in columns] for row in table.rows]
    no = next((no for no in (0, -1) if any(no in row for row in flags)), None)
    sets: list[Value] = []
    for row, its_flags in zip(table.rows, flags, strict=True):
        if no is not None and not any(row.cells[column] for column in columns):
            sets.append(None)
            continue
        for column, value in zip(columns, its_flags, strict=True):
            if value not in (1, no) or (value is None and row.cells[column]):
                raise not_a_flag(table, row, column)
        sets.append(frozenset(table.columns[c] for c, value in zip(columns, its_flags, strict=True) if value == 1))
    return sets


def _label_lists(table: Table, column: int, separator: str | None) -> Targets:
    cells = [_as_written_list(row.cells[column]) for row in table.rows]
    texts = [cell for cell in cells if isinstance(cell, str)]
    separator = _NAMED_SEPARATORS.get(separator, separator) if separator else _separator_of(table, texts)
    lists = [cell if isinstance(cell, list) else cell.split(separator) if separator else [cell] for cell in cells]
    targets = _as_sets([list(map(tidy, labels)) for labels in lists], table.columns[column])
    return replace(targets, how=f", parted at {separator!r}") if separator and any(texts) else targets


def _as_sets(lists: list[list[str]], header: str) -> Targets:
    """The names are those of the whole table, since a rare label may be in any split."""
    width = len(lists[0])
    if width > 1 and all(len(cell) == width and all(flag(item) in (0, 1) for item in cell) for cell in lists):
        names = [f"{header} {place}" for place in range(width)]
        sets = [frozenset(name for name, item in zip(names, cell, strict=True) if flag(item)) for cell in lists]
        return Targets(sets, names, ", as a 0 or 1 for each class")
    sets = [frozenset(filter(None, labels)) for labels in lists]
    return Targets(sets, sorted(frozenset().union(*sets), key=natural_key))


def _as_written_list(cell: Cell) -> Cell:
    """As Python or NumPy prints a list, a tuple or a set, which is what pandas writes into a cell."""
    written = _WRITTEN_LIST.fullmatch(cell) if isinstance(cell, str) else None
    if written is None:
        return [] if cell == "set()" else cell
    inside = written[1].strip()
    if quoted := _QUOTED.findall(inside):
        return ["".join(groups) for groups in quoted]
    if "," in inside:
        return [item.strip() for item in inside.split(",") if item.strip()]
    return inside.split() if all(not math.isnan(_number(item)) for item in inside.split()) else [inside]


def _separator_of(table: Table, cells: list[str]) -> str | None:
    distinct = set(cells)
    found = [separator for separator in _SEPARATORS if any(separator in cell for cell in distinct)]
    spaced = sorted(cell for cell in distinct if " " in cell)
    if len(found) == 1 or not (found or spaced):
        return found[0] if found else None
    if not found and _are_words_labels(distinct):
        return " "
    holds = " and ".join(map(repr, found)) or f"spaces, as {spaced[0]!r} does"
    raise UserError(
        f"The label cells of {table.path} hold {holds}, so it is not plain where one label ends. "
        "Set data.label_separator, for example to ';' or space."
    )


def _are_words_labels(cells: set[str]) -> bool:
    """Some word of a longer cell must stand alone, and no two may come only together, as in `ice cream`."""
    phrases = [cell.split() for cell in cells]
    words = Counter(word for phrase in phrases for word in phrase)
    pairs = Counter(pair for phrase in phrases for pair in pairwise(phrase))
    if all(flag(word) in (0, 1) for word in words):
        return True
    has_fixed_pair = any(count == words[first] == words[second] for (first, second), count in pairs.items())
    return any(word in cells for pair in pairs for word in pair) and not has_fixed_pair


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
