"""Finding the images that some paths stand for: files, folders at any depth, and tables."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from xbench.config.paths import expand_home
from xbench.data.decode import EXTENSIONS
from xbench.data.failures import cause_of
from xbench.data.sources.listing import is_litter
from xbench.data.tables import is_table, listed_images
from xbench.words import counted, first_few

_NUMBER = re.compile(r"0*([0-9]+)")
_EXAMPLES = 5


class Found(NamedTuple):
    name: str  # for the output
    path: str
    key: bytes = b""  # orders the images of one folder; those with equal keys stay in the order found


class Finder:
    """It also remembers what it had to leave out."""

    def __init__(self, image_column: str | None = None, root: Path | None = None) -> None:
        """Both are for tables: the column of names, and a further folder to look in."""
        self._image_column, self._root = image_column, root
        self._problems: list[str] = []
        self._other_files, self._examples = 0, list[str]()

    def images_in(self, given: str | Path) -> Iterator[Found]:
        """A file that is named is taken whatever its extension, and even if it is missing."""
        path = os.fspath(given if os.path.lexists(given) else expand_home(given))
        if os.path.isdir(path):
            is_empty = True
            for found in self._walk(path, b"", ()):
                is_empty = False
                yield found
            if is_empty:
                self._problems.append(f"{path} holds no images")
        elif os.path.exists(path) and is_table(Path(path)):
            for name, file in listed_images(Path(path), self._image_column, self._root):
                yield Found(name, os.fspath(file))
        else:
            yield Found(path, path)

    @property
    def warnings(self) -> list[str]:
        left_out = f"left out {counted(self._other_files, 'file')} without an image's extension: "
        return self._problems + ([left_out + first_few(self._examples)] if self._other_files else [])

    def _walk(self, folder: str, key: bytes, above: tuple[Path, ...]) -> Iterator[Found]:
        """In the file system's order, since sorting here would hold a whole folder in memory."""
        real = Path(os.path.realpath(folder))
        if any(ancestor.is_relative_to(real) for ancestor in above):  # a link that leads back up
            return
        subfolders = []
        try:
            with os.scandir(folder) as items:
                for item in items:
                    if is_litter(item.name):
                        continue
                    if _is_folder(item):
                        subfolders.append(item)
                    elif item.name.lower().endswith(EXTENSIONS):
                        yield Found(item.path, item.path, key + _order(os.path.splitext(item.name)[0], item.name))
                    else:
                        self._leave_out(item)
        except OSError as error:
            self._problems.append(f"cannot list {folder}, so its images are left out: {cause_of(error)}")
        for item in subfolders:
            yield from self._walk(item.path, key + _order(item.name, item.name), (*above, real))

    def _leave_out(self, item: os.DirEntry[str]) -> None:
        if item.is_symlink() and not os.path.exists(item.path):
            self._problems.append(f"{item.path} is a broken link, so a folder may be missing")
            return
        self._other_files += 1
        self._examples = sorted([*self._examples, item.path])[:_EXAMPLES]


def _is_folder(item: os.DirEntry[str]) -> bool:
    try:
        return item.is_dir()
    except OSError:  # a link to itself
        return False


def _order(stem: str, name: str) -> bytes:
    """Bytes that sort as `natural_key` does: no case, and numbers by value, for which each gets its length first."""
    folded = unicodedata.normalize("NFC", stem).lower()
    numbered = _NUMBER.sub(lambda number: f"\1{chr(len(number[1]))}{number[1]}", folded)
    return f"{numbered}\0{name}\0".encode(errors="surrogatepass")
