"""The images to label, in order. The list is a temporary SQLite file, so it is sorted and read in constant memory."""

import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from xbench.errors import UserError
from xbench.prediction.finding import Found


class Listed(NamedTuple):
    name: str
    path: str


class Listing:
    def __init__(self, file: Path) -> None:
        self._file, self._database = file, sqlite3.connect(file)
        self._count = self._database.execute("SELECT coalesce(max(rowid), 0) FROM images").fetchone()[0]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Listed:
        row = self._database.execute("SELECT name, path FROM images WHERE rowid = ?", (index + 1,)).fetchone()
        return Listed(*map(os.fsdecode, row))

    def __iter__(self) -> Iterator[Listed]:
        for row in self._database.execute("SELECT name, path FROM images ORDER BY rowid"):
            yield Listed(*map(os.fsdecode, row))

    def digest(self) -> str:
        """Of the names in order."""
        hasher = xxhash.xxh3_64()
        for image in self:
            hasher.update(os.fsencode(image.name) + b"\0")
        return hasher.hexdigest()

    def close(self) -> None:
        self._database.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Listing, (self._file,)  # a worker opens the same file


@contextmanager
def listing_of(groups: Iterable[Iterable[Found]]) -> Iterator[Listing]:
    """One group after another, each in the order of its keys."""
    with tempfile.TemporaryDirectory(prefix="xbench-predict-") as folder:
        file = Path(folder, "images.sqlite")
        try:
            _write(file, groups)
        except sqlite3.Error as error:
            raise UserError(
                f"cannot keep the list of images in {folder}: {error}. Set TMPDIR to a folder with room"
            ) from error
        with closing(Listing(file)) as listing:
            yield listing


def _write(file: Path, groups: Iterable[Iterable[Found]]) -> None:
    rows = (
        (number, image.key, os.fsencode(image.name), os.fsencode(image.path))
        for number, group in enumerate(groups)
        for image in group
    )
    with closing(sqlite3.connect(file)) as database, database:
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA temp_store = FILE;"
            "CREATE TEMP TABLE found (number, key, name, path); CREATE TABLE images (name, path);"
        )
        database.executemany("INSERT INTO found VALUES (?, ?, ?, ?)", rows)
        database.execute("INSERT INTO images SELECT name, path FROM found ORDER BY number, key, rowid")
