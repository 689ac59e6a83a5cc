"""Which split each row of a table belongs to."""

import posixpath
import re
from collections.abc import Mapping

from xbench.config.schema import DataConfig
from xbench.config.settings import as_list
from xbench.data.tables.columns import LABEL_HEADERS, flag
from xbench.data.tables.table import Table, plain
from xbench.errors import UserError

SPLIT_WORDS = ("train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval")
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val"}
_FOR_SCORING = re.compile("val|test|hold|dev")
_MOST_SPLITS = 6
#: Columns of yes and no, as in fastai's tables: the split of a no, and of a yes.
_SIDES = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "val")),
    **dict.fromkeys(("istrain", "istraining"), ("val", "train")),
    "istest": ("train", "test"),
}


def split_name(text: str, data: DataConfig) -> str:
    """`Training` is `train`, and `valid` is `val`, unless a key asks for that very name."""
    name = text.casefold()
    return name if name in _asked_for(data) else _SPELLINGS.get(name, name)


def is_known(split: str | None, data: DataConfig) -> bool:
    return split is None or split in SPLIT_WORDS or split in _asked_for(data)


def _asked_for(data: DataConfig) -> tuple[str, str | None]:
    return data.train_split.casefold(), data.val_split and data.val_split.casefold()


def split_column(table: Table, data: DataConfig, image: int) -> int | None:
    """The one called `split`, or else one that holds the names of splits or is called `is_valid` or the like."""
    if data.split_column is not None:
        return table.column(data.split_column, "data.split_column")
    labels = [table.column(str(name), "data.label_column") for name in as_list(data.label_column)]
    labels = labels or table.called(LABEL_HEADERS[0], table.named_columns)
    others = [column for column in table.named_columns if column not in (image, *labels) and table.is_filled(column)]
    found = table.called(("split",), others) or [c for c in others if _names_splits(table, c) or _sides(table, c)]
    if len(found) > 1:
        raise UserError(f"{table.path} has splits in {table.listing(found)}. Choose one with data.split_column.")
    return found[0] if found else None


def _names_splits(table: Table, column: int) -> bool:
    values = {str(row.cells[column]).casefold() for row in table.rows} - {""}
    has_both = values & {"train", "training"} and any(map(_FOR_SCORING.search, values))
    return values <= set(SPLIT_WORDS) or bool(has_both and len(values) <= _MOST_SPLITS)


def _sides(table: Table, column: int) -> tuple[str, str] | None:
    sides = _SIDES.get(plain(table.columns[column]))
    return sides if sides and all(flag(row.cells[column]) in (0, 1) for row in table.rows) else None


def splits_by_line(table: Table, column: int | None, path_of: Mapping[int, str], data: DataConfig) -> dict[int, str]:
    """By the column, or else by the folders that the images lie in. Empty if neither tells."""
    if column is None:
        return _by_folder(path_of, data)
    cells = {row.line: str(row.cells[column]) for row in table.rows}
    sides = _sides(table, column)
    if sides and data.train_split.casefold() not in map(str.casefold, cells.values()):
        return {line: sides[flag(cell) == 1] for line, cell in cells.items()}
    return {line: split_name(cell, data) for line, cell in cells.items()}


def _by_folder(path_of: Mapping[int, str], data: DataConfig) -> dict[int, str]:
    """The first folders in which the paths differ, if all of those are named as splits."""
    depth = len(posixpath.commonprefix([path.split("/")[:-1] for path in path_of.values()]))
    splits = {line: split_name(path.split("/")[depth], data) for line, path in path_of.items()}
    return splits if all(is_known(split, data) for split in set(splits.values())) else {}
