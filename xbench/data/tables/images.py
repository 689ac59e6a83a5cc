"""Finding the files that a table names."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

from xbench.data.decode import EXTENSIONS
from xbench.data.sources.listing import images_under
from xbench.data.tables.read import read_table
from xbench.data.tables.splits import SPLIT_WORDS
from xbench.data.tables.table import FILE_HEADERS, ID_HEADERS, Cell, NotALabelTable, Table, tidy
from xbench.errors import UserError
from xbench.words import first_few

_SAMPLED_ROWS = 200
_MOST_CASE_TWINS = 8  # more namesakes are in other folders, and stay ambiguous


class Finder:
    """Matches a table's names to the files under a folder, whose paths count from that folder."""

    def __init__(self, folder: Path, table: Path, paths: Iterable[str]) -> None:
        self._real = os.path.realpath(folder)
        self._tops = f"{os.path.abspath(folder)}/", f"{self._real}/"
        beside_table = os.path.relpath(os.path.realpath(table.parent), self._real)
        self._starts = list(dict.fromkeys([beside_table, "."]))
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._paths = list(paths)
        for path in self._paths:
            for spelling in _spellings(path):
                self._by_path[spelling].append(path)

    def matches(self, cell: Cell) -> list[str]:
        """The files that a name may mean, by its closest reading. It may lack its extension and its first folders."""
        if not cell or not isinstance(cell, str):
            return []
        name = posixpath.normpath(cell.replace("\\", "/"))
        name = next((name.removeprefix(top) for top in self._tops if name.startswith(top)), name)
        paths = [posixpath.normpath(posixpath.join(start, name)) for start in self._starts]
        for path in paths:
            if found := self._by_path.get(path):
                return found
        for path in paths:  # outside the folder, or without an image's extension
            if os.path.isfile(posixpath.join(self._real, path)):
                return [os.path.relpath(posixpath.join(self._real, path), self._real)]
        return self._by_ending(name) or self._without_first_folders(name)

    def _by_ending(self, name: str) -> list[str]:
        """Windows and macOS ignore the case, but a file that has it right comes first."""
        found = self._endings.get(name.casefold(), [])
        if 1 < len(found) <= _MOST_CASE_TWINS:
            exact = [p for p in found if any(f"/{s}".endswith(f"/{name}") for s in _spellings(p))]
            return exact or found
        return found

    @cached_property
    def _endings(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for path in self._paths:
            for spelling in _spellings(path):
                parts = spelling.casefold().split("/")
                for start in range(len(parts)):
                    files["/".join(parts[start:])].append(path)
        return files

    def _without_first_folders(self, name: str) -> list[str]:
        """For a path from above this folder, or of another machine. `test/1.jpg` must not become `train/1.jpg`."""
        parts, own_name = name.split("/"), os.path.basename(self._real)
        for start in range(1, len(parts)):
            dropped, rest = parts[start - 1], parts[start:]
            if dropped != own_name and dropped.casefold() in SPLIT_WORDS:
                break
            is_telling = dropped == own_name or len(rest) > 1 or name.startswith("/") or ":" in parts[0]
            if is_telling and (found := self._by_path.get("/".join(rest))):
                return found
        return []


def _spellings(path: str) -> tuple[str, str]:
    return tidy(path), _stem(tidy(path))


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(EXTENSIONS) else name


def image_column(table: Table, given: str | None, matches: Callable[[Cell], Sequence[object]], where: Path) -> int:
    """The column with the likeliest header among those that name files, or else the only one that does."""
    if given is not None:
        return table.column(given, "data.image_column")
    sample = table.rows[:: max(1, len(table.rows) // _SAMPLED_ROWS)]
    values = {column: {str(row.cells[column]) for row in sample} for column in range(len(table.columns))}
    for headers in FILE_HEADERS:  # spares the search for other columns' values
        called = table.called(headers, table.named_columns)
        if len(called) == 1 and any(map(matches, values[called[0]])):
            return called[0]
    found = {column: sum(bool(matches(value)) for value in values[column]) for column in values}
    if any(found[column] for column in table.named_columns):  # or else pandas' index may hold the names
        found = {column: found[column] for column in table.named_columns}
    naming = [column for column in found if found[column] and 2 * found[column] > max(found.values())]
    if not naming:
        first = [str(cell) for cell in table.rows[0].cells]
        raise NotALabelTable(
            f"No column of {table.path} names a file in {where}. Its columns are {table.listing()}, and its first "
            f"row is {first_few(first)}. Give the folder of the images as data.root."
        )
    with_extension = [column for column in naming if any(_stem(value) != value for value in values[column])]
    likely = with_extension or table.called(ID_HEADERS, naming) or naming
    if len(likely) > 1:
        raise UserError(
            f"{table.path} names files in the columns {table.listing(likely)}. Choose one with data.image_column."
        )
    return likely[0]


def ambiguous(where: str, name: Cell, paths: Sequence[str]) -> UserError:
    return UserError(
        f"{where} names {name!r}, which may be any of {first_few(sorted(paths))}. Write its whole path there, "
        "or give the one folder that holds the table's images as data.root."
    )


def listed_images(table: Path, image_column_name: str | None, root: Path | None = None) -> Iterator[tuple[str, Path]]:
    """Each row's image as the table names it, and its path, which may not exist.

    The images are looked for in `root`, beside the table and in the working directory.
    """
    content, folder = read_table(table), root or table.parent
    starts = list(dict.fromkeys([folder, table.parent, Path()]))

    @cache
    def finder() -> Finder:
        return Finder(folder, table, images_under(folder))

    def matches(cell: Cell) -> list[Path]:
        """The folder is only listed for a name that is no path."""
        direct = next((start / str(cell) for start in starts if os.path.isfile(start / str(cell))), None)
        return [direct] if direct else [folder / path for path in finder().matches(cell)]

    column = image_column(content, image_column_name, matches, folder)
    for row in content.rows:
        if name := row.cells[column]:
            if len(paths := matches(name)) > 1:
                raise ambiguous(content.at(row), name, list(map(str, paths)))
            yield str(name), paths[0] if paths else folder / str(name)
