"""Which columns of a table hold the labels, and which the split."""

import re
import shlex

from xbench.config.schema import DataConfig
from xbench.config.settings import as_list
from xbench.data.tables.table import IMAGE_HEADERS, Cell, Row, Table
from xbench.errors import UserError

SPLIT_WORDS = ("train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval")
_LABEL_HEADERS = (
    ("label", "labels"),
    ("class", "classes", "classname", "category", "categories", "tag", "tags", "target", "targets"),
)
_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_AS_FLOAT = re.compile(r"([01])([.,]0*)?(e[-+]?0+)?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9][.,]?(e[-+]?[0-9]+)?", re.IGNORECASE)


class NoLabelColumn(UserError):
    """No header says that a column holds labels."""


def flag(cell: Cell) -> int | None:
    if not isinstance(cell, str):
        return None
    return _FLAGS.get(number[1] if (number := _AS_FLOAT.fullmatch(cell)) else cell.lower())


def split_column(table: Table, data: DataConfig, image: int) -> int | None:
    """The one called `split`, or else one that holds nothing but the names of splits."""
    if data.split_column is not None:
        return table.column(data.split_column, "data.split_column")
    labels = [table.column(str(name), "data.label_column") for name in as_list(data.label_column)]
    others = [
        column for column in table.named_columns if column not in (image, *labels) and _is_filled(table.rows, column)
    ]
    found = table.called(("split",), others) or [column for column in others if _names_splits(table, column)]
    if len(found) > 1:
        raise UserError(f"{table.path} has splits in {table.listing(found)}. Choose one with data.split_column.")
    return found[0] if found else None


def _names_splits(table: Table, column: int) -> bool:
    """Most of its cells, so that a slip in one does not put the test images among the rest."""
    values = [str(row.cells[column]).casefold() for row in table.rows if row.cells[column]]
    splits = [value for value in values if value in SPLIT_WORDS]
    return len(splits) == len(values) or (len(set(splits)) > 1 and len(splits) > 0.9 * len(values))


def _is_filled(rows: list[Row], column: int) -> bool:
    return any(row.cells[column] for row in rows)


def label_columns(table: Table, data: DataConfig, task: str, taken: list[int | None], *, by_header: bool) -> list[int]:
    """`taken` are the columns of the image and the split. With `by_header`, contents alone decide nothing."""
    if data.label_column is not None:
        return _named(table, as_list(data.label_column))
    others = [column for column in table.named_columns if column not in taken]
    for headers in _LABEL_HEADERS:
        if len(called := table.called(headers, others)) == 1:
            return called
        if called:
            raise _undecided(table, called, task, UserError)
    others = [c for c in others if _is_filled(table.rows, c) and not table.called(IMAGE_HEADERS[-1][:-1], [c])]
    flags = [c for c in others if all(flag(row.cells[c]) is not None for row in table.rows if row.cells[c])]
    numbers = [c for c in others if 2 * sum(_has_numbers(row.cells[c]) for row in table.rows) > len(table.rows)]
    if task == "multilabel" and flags:
        _refuse_flawed_flags(table, [column for column in others if column not in flags])
        return flags
    if task == "classify" and len(flags) > 1 and flags == others:
        return flags
    if task == "regress" and len(numbers) == 1:
        return numbers
    if len(others) == 1 and not by_header:
        return others
    raise _undecided(table, numbers if task == "regress" and numbers else others, task, NoLabelColumn)


def _refuse_flawed_flags(table: Table, columns: list[int]) -> None:
    """A column of mostly 0 and 1 is a label with a slip in it, and must not be passed over."""
    for column in columns:
        odd = [row for row in table.rows if row.cells[column] and flag(row.cells[column]) is None]
        if odd and 2 * len(odd) < sum(flag(row.cells[column]) is not None for row in table.rows):
            raise not_a_flag(table, odd[0], column)


def not_a_flag(table: Table, row: Row, column: int) -> UserError:
    return UserError(
        f"{table.at(row)} has {row.cells[column]!r} in the column {table.columns[column]!r}. Where each label has a "
        "column, every cell must be 0 or 1. Correct it, or list the label columns in data.label_column."
    )


def _has_numbers(cell: Cell) -> bool:
    return bool(cell) and all(_NUMBER.fullmatch(text) for text in ([cell] if isinstance(cell, str) else cell))


def _named(table: Table, names: list[object]) -> list[int]:
    columns = [table.column(str(name), "data.label_column") for name in names]
    if len(set(columns)) < len(columns):
        raise UserError(f"data.label_column names a column twice: {names}.")
    return columns


def _undecided(table: Table, candidates: list[int], task: str, kind: type[UserError]) -> UserError:
    if not candidates:
        return kind(f"{table.path} has no column of labels; its columns are {table.listing()}.")
    names = [table.columns[column] for column in candidates]
    one, several = (shlex.quote(f"data.label_column={value}") for value in (names[0], f"[{','.join(names[:2])}]"))
    return kind(
        f"It is not plain which column of {table.path} holds the labels; it has {table.listing(candidates)}. "
        f"Name it, as in {one}" + ("." if task == "classify" or len(names) == 1 else f", or list several: {several}.")
    )
