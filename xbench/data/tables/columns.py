"""Which columns of a table hold the labels."""

import json
import re
import shlex

from xbench.config.schema import DataConfig
from xbench.config.settings import as_list
from xbench.data.tables.table import Cell, NotALabelTable, Row, Table
from xbench.errors import UserError

#: As `plain` spells them. Earlier groups are surer.
LABEL_HEADERS = (
    ("label", "labels"),
    ("class", "classes", "classname", "category", "categories", "tag", "tags", "target", "targets"),
    ("labelid", "classid", "categoryid"),
)
_BOOKKEEPING = re.compile(r"(?i:id|index|idx|k?fold|.*[\W_](id|index|fold))|.*[a-z](Id|ID)")
_FLAGS = {"0": 0, "1": 1, "-1": -1, "false": 0, "true": 1, "no": 0, "yes": 1, "x": 1}
_AS_FLOAT = re.compile(r"(-?1|0)([.,]0*)?(e[-+]?0+)?", re.IGNORECASE)
_SEVERAL_LABELS = re.compile(r"[;|\[]")


def flag(cell: Cell) -> int | None:
    """1 for yes, 0 for no, and -1, which is no in some tables and unsure in others. None for anything else."""
    if not isinstance(cell, str):
        return None
    return _FLAGS.get(number[1] if (number := _AS_FLOAT.fullmatch(cell)) else cell.lower())


def label_columns(table: Table, data: DataConfig, task: str, taken: list[int | None], *, by_header: bool) -> list[int]:
    """`taken` are the columns of the image and the split. With `by_header`, a class must be in a column named so."""
    if data.label_column is not None:
        return _named(table, as_list(data.label_column))
    others = [column for column in table.named_columns if column not in taken]
    for headers in LABEL_HEADERS:
        if len(called := table.called(headers, others)) == 1:
            return called
        if called:
            raise UserError(_undecided(table, called, task))
    others = [c for c in others if table.is_filled(c) and not _BOOKKEEPING.fullmatch(table.columns[c])]
    if task == "regress":
        others = [column for column in others if _mostly(table, column, re.compile("[0-9]"))] or others
    flags = [c for c in others if all(flag(row.cells[c]) is not None for row in table.rows if row.cells[c])]
    rest = [column for column in others if column not in flags]
    if task == "multilabel" and flags:
        _refuse_flawed_flags(table, rest)
        lists = [c for c in rest if any(_SEVERAL_LABELS.search(str(row.cells[c])) for row in table.rows)]
        if not rest or (len(flags) > 1 and not lists):
            return flags
    is_plain = len(others) == 1 or (task == "classify" and flags and not rest)
    if is_plain and not by_header:
        return others
    raise NotALabelTable(_undecided(table, others, task))


def _mostly(table: Table, column: int, pattern: re.Pattern[str]) -> bool:
    cells = [str(row.cells[column]) for row in table.rows if row.cells[column]]
    return 2 * sum(bool(pattern.search(cell)) for cell in cells) > len(cells)


def _refuse_flawed_flags(table: Table, columns: list[int]) -> None:
    """A column of mostly 0 and 1 is a label with a slip in it, and must not be passed over."""
    for column in columns:
        odd = [row for row in table.rows if row.cells[column] and flag(row.cells[column]) is None]
        if odd and 2 * len(odd) < sum(flag(row.cells[column]) is not None for row in table.rows):
            raise not_a_flag(table, odd[0], column)


def not_a_flag(table: Table, row: Row, column: int) -> UserError:
    return UserError(
        f"{table.at(row)} has {row.cells[column]!r} in the column {table.columns[column]!r}. Where each label has a "
        "column, a yes is 1, and a no is the same throughout: 0, -1 or an empty cell. Correct the table, or list "
        "only such columns in data.label_column."
    )


def _named(table: Table, names: list[object]) -> list[int]:
    columns = [table.column(str(name), "data.label_column") for name in names]
    if len(set(columns)) < len(columns):
        raise UserError(f"data.label_column names a column twice: {names}.")
    return columns


def _undecided(table: Table, candidates: list[int], task: str) -> str:
    if not candidates:
        return f"{table.path} has no column of labels; its columns are {table.listing()}."
    names = [_as_typed(table.columns[column]) for column in candidates]
    one, several = (shlex.quote(f"data.label_column={value}") for value in (names[0], f"[{','.join(names[:2])}]"))
    return (
        f"It is not plain which column of {table.path} holds the labels; it has {table.listing(candidates)}. "
        f"Name it, as in {one}" + ("." if task == "classify" or len(names) == 1 else f", or list several: {several}.")
    )


def _as_typed(name: str) -> str:
    """So that an override's YAML takes it as text."""
    is_word = re.fullmatch(r"[^\W\d]\w*", name) and name.lower() not in ("yes", "no", "on", "off", "true", "false")
    return name if is_word else json.dumps(name, ensure_ascii=False)
