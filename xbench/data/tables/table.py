"""A table's columns and rows, whatever format it was saved in."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xbench.errors import UserError

#: Everything is text, so that `007` and `NA` stay as they were typed. JSON and Parquet also have lists.
Cell = str | list[str]

#: What people call a column of file names, as `plain` spells it. Earlier groups are surer.
FILE_HEADERS = (
    ("filename", "filepath", "imagepath", "imagefile", "imagename", "imgpath", "imgname", "fname"),
    ("image", "file", "path", "img", "photo", "picture"),
)
ID_HEADERS = ("imageid", "imgid", "id", "name")


class NotALabelTable(UserError):
    """No column names the images, or none is plainly that of their labels."""


class Row(NamedTuple):
    line: int
    cells: list[Cell]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]  # "" for one without a name, such as pandas' row numbers
    rows: list[Row]
    row_word: str = "line"

    @property
    def named_columns(self) -> list[int]:
        return [column for column, name in enumerate(self.columns) if name]

    def column(self, name: str, key: str) -> int:
        """The column that the setting `key` names."""
        for spelt in (str, plain):
            found = [column for column in self.named_columns if spelt(self.columns[column]) == spelt(tidy(name))]
            if len(found) > 1:
                raise UserError(f"{key}: {self.path} has {len(found)} columns called {name!r}. Rename all but one.")
            if found:
                return found[0]
        raise UserError(f"{key}: {self.path} has no column {name!r}. Its columns are {self.listing()}.")

    def called(self, headers: tuple[str, ...], among: list[int]) -> list[int]:
        return [column for column in among if plain(self.columns[column]) in headers]

    def is_filled(self, column: int) -> bool:
        return any(row.cells[column] for row in self.rows)

    def listing(self, columns: list[int] | None = None) -> str:
        chosen = self.named_columns if columns is None else columns
        names = [repr(self.columns[column]) if self.columns[column] else f"column {column + 1}" for column in chosen]
        return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")

    def at(self, row: Row) -> str:
        return f"{self.row_word} {row.line} of {self.path}"


def tidy(text: str) -> str:
    """macOS stores accents decomposed, and web pages have no-break spaces; a name must be the same everywhere."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def plain(header: str) -> str:
    """`File Name` and `file_name` are one header."""
    return re.sub(r"[\s_-]+", "", header).casefold()
