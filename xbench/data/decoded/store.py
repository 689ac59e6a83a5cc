"""The cache's folder: who may add an entry, and whose entries give way.

    usage                  the bytes that all entries take; whoever adds or removes one holds its lock
    shelves/SHELF/INDEX    an entry. A shelf is one split of a data set, decoded in one way
    shelves/SHELF/in-use   locked by each loader that uses the shelf
    by-key/KEY             a link to an entry, by which other shelves find it

A shelf that is in use loses nothing. So a data set that does not fit keeps the part that it has, where dropping the
least recently used image would drop each one just before its turn.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from xbench.data.decoded import entry
from xbench.data.decoded.locks import locked
from xbench.data.pixel_layout import Rgb

_IN_USE = "in-use"
_USAGE, _UNKNOWN = struct.Struct("<q"), -1
_BLOCK_BYTES, _NAME_BYTES = 4096, 512  # what a disk rounds a file up to, and what its names and its link take
_LEAST_RESERVE, _MOST_RESERVE = 2 * 10**9, 10 * 10**9
_SPARE_INODES = 10_000
_CLAIM_TRIES = 16
_MOST_SLACK = 64 * 10**6
_WRITER_PATIENCE, _LOADER_PATIENCE = 1.0, 5.0  # seconds


def reserve_on(folder: str) -> int:
    """The bytes to leave free for checkpoints and all else: a tenth of the disk, within bounds."""
    disk = os.statvfs(folder)
    return min(max(disk.f_blocks * disk.f_frsize // 10, _LEAST_RESERVE), _MOST_RESERVE)


@dataclass
class Store:
    """One shelf's view of the folder. Any method may raise OSError."""

    folder: str
    shelf: str
    limit: int
    reserve: int = 0
    _used: int = 0  # known only inside `_accounting`

    def path(self, index: int) -> str:
        return f"{self._shelf_folder(self.shelf)}/{index}"

    def link(self, key: bytes) -> str:
        return f"{self.folder}/by-key/{key.hex()}"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the shelf from giving way."""
        for name in ("shelves", "by-key"):
            os.makedirs(f"{self.folder}/{name}", exist_ok=True)
        self.reserve = reserve_on(self.folder)
        with suppress(BlockingIOError):
            self._tidy()
        with ExitStack() as held:
            marker = self._claim_shelf(held)
            os.utime(marker)
            yield

    def free_bytes(self) -> int:
        """Beyond the reserve. A disk that is nearly out of inodes has none."""
        disk = os.statvfs(self.folder)
        free = disk.f_bavail * disk.f_frsize - self.reserve
        return min(free, 0) if disk.f_files and disk.f_favail < _SPARE_INODES else free

    def add(self, index: int, key: bytes, image: Rgb) -> bool:
        """Put an image in its place, instead of any entry that is there. False if there is no room."""
        path, size = self.path(index), entry.size_for(image)
        with ExitStack() as opened:
            with self._accounting(_WRITER_PATIENCE):
                self._remove(path)
                if not self._make_room(_cost(size)):
                    return False
                file = opened.enter_context(open(path, "xb"))
                self._used += _cost(size)
                file.truncate(size)  # so that a count includes what is still to be written
            entry.write(file, key, image)  # outside the lock, so that writers do not queue
        with suppress(OSError):  # not every disk has links, and only other shelves need them
            with suppress(FileNotFoundError):
                os.unlink(self.link(key))
            os.symlink(self._link_target(path), self.link(key))
        return True

    def _claim_shelf(self, held: ExitStack) -> int:
        """Another run may be removing the shelf at this very moment."""
        for _ in range(_CLAIM_TRIES):
            with suppress(FileNotFoundError, FileExistsError):
                if os.fstat(marker := self._lock_shelf(held)).st_nlink:
                    return marker
        return self._lock_shelf(held)

    def _lock_shelf(self, held: ExitStack) -> int:
        os.makedirs(self._shelf_folder(self.shelf), exist_ok=True)
        return held.enter_context(locked(self._marker(self.shelf), shared=True, patience=_LOADER_PATIENCE))

    def _tidy(self) -> None:
        """With no other loader about, put right what a crash, a user's `rm` or a lower limit has left."""
        with self._accounting(patience=0):
            shelves = self._shelves()
            if not all(map(self._is_idle, shelves)):
                return
            self._used = self._count()
            for shelf in sorted(shelves, key=lambda shelf: shelf == self.shelf):
                self._give_way(shelf, self.limit)
            with os.scandir(f"{self.folder}/by-key") as links:
                for link in links:
                    if not os.path.exists(link):
                        os.unlink(link)

    @contextmanager
    def _accounting(self, patience: float) -> Iterator[None]:
        """Hold the lock, with the usage in `_used`. If the block does not end well, the next holder counts again."""
        with locked(f"{self.folder}/usage", patience=patience) as descriptor:
            stored = os.pread(descriptor, _USAGE.size, 0)
            used = _USAGE.unpack(stored)[0] if len(stored) == _USAGE.size else _UNKNOWN
            os.pwrite(descriptor, _USAGE.pack(_UNKNOWN), 0)
            self._used = self._count() if used < 0 else used
            yield
            os.pwrite(descriptor, _USAGE.pack(self._used), 0)

    def _count(self) -> int:
        return sum(_cost(os.path.getsize(path)) for shelf in self._shelves() for path in self._entries(shelf))

    def _make_room(self, cost: int) -> bool:
        allowed = min(self.limit, self._used + self.free_bytes()) - cost
        if 0 <= allowed < self._used:
            slack = min(self.limit // 100, _MOST_SLACK)  # so that not every write has to search the shelves
            for shelf in self._shelves():
                if shelf != self.shelf:
                    self._give_way(shelf, allowed - slack)
        return self._used <= allowed

    def _give_way(self, shelf: str, goal: int) -> None:
        """Unless the shelf is in use, remove entries until the usage is down to `goal`, and the shelf once empty."""
        with suppress(BlockingIOError), locked(self._marker(shelf)):
            for path in self._entries(shelf):
                if self._used <= goal:
                    return
                self._remove(path)
            os.unlink(self._marker(shelf))
            with suppress(OSError):  # a loader has just claimed it again
                os.rmdir(self._shelf_folder(shelf))

    def _remove(self, path: str) -> None:
        try:
            size = os.path.getsize(path)
        except FileNotFoundError:
            return
        with suppress(OSError):
            if os.readlink(link := self.link(entry.key_of(path))) == self._link_target(path):
                os.unlink(link)
        os.unlink(path)
        self._used -= _cost(size)

    def _is_idle(self, shelf: str) -> bool:
        with suppress(BlockingIOError), locked(self._marker(shelf)):
            return True
        return False

    def _shelves(self) -> list[str]:
        """Starting with the one that was opened longest ago."""
        with os.scandir(f"{self.folder}/shelves") as items:
            return sorted((item.name for item in items if item.is_dir(follow_symlinks=False)), key=self._opened_at)

    def _opened_at(self, shelf: str) -> int:
        try:
            return os.stat(self._marker(shelf)).st_mtime_ns
        except FileNotFoundError:
            return 0

    def _entries(self, shelf: str) -> Iterator[str]:
        with os.scandir(self._shelf_folder(shelf)) as items:
            yield from (item.path for item in items if item.name.isdigit())

    def _shelf_folder(self, shelf: str) -> str:
        return f"{self.folder}/shelves/{shelf}"

    def _marker(self, shelf: str) -> str:
        return f"{self._shelf_folder(shelf)}/{_IN_USE}"

    def _link_target(self, path: str) -> str:
        return ".." + path.removeprefix(self.folder)


def _cost(size: int) -> int:
    return size + -size % _BLOCK_BYTES + _NAME_BYTES
