"""A run's logs on the disk: appending whole lines, checking the saved part, and cutting off the rest."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from xbench.metrics import without_nan
from xbench.rundir.manifest import LogMark

_CHUNK_BYTES = 1 << 20
_STEP = re.compile(rb'\{"step": (\d+)\b.*\n')


class ShortLogError(OSError):
    """The file under a log's name lacks lines that were written to it."""


class Log:
    """A log that is being written. It hashes as it goes, so a save never reads it again."""

    def __init__(self, path: Path, length: int) -> None:
        """Keeps the file's first `length` bytes. The file is left alone until `cut`."""
        self.path = path
        self._hasher, self._length = _hashed(path, length)
        self._waiting = b""
        self._size_before_attempt: int | None = None

    @property
    def mark(self) -> LogMark:
        """Of the lines that have been written."""
        return {"bytes": self._length, "checksum": self._hasher.hexdigest()}

    def cut(self) -> None:
        with _empty_if_missing(self.path):
            os.truncate(self.path, self._length)

    def add(self, lines: Sequence[Mapping[str, Any]]) -> None:
        self._waiting += "".join(json.dumps(without_nan(line)) + "\n" for line in lines).encode()

    def write(self) -> None:
        """Append the lines that were added. After a failure, the next call first takes back what that one wrote."""
        if not self._waiting:
            return
        with self.path.open("ab") as file:
            if file.tell() < self._length:
                raise ShortLogError(f"{self.path.name} has {file.tell()} of the {self._length} bytes written to it")
            if self._size_before_attempt is None:
                self._size_before_attempt = file.tell()
            elif file.tell() > self._size_before_attempt:
                file.truncate(self._size_before_attempt)
            file.write(self._waiting)
        self._hasher.update(self._waiting)
        self._length += len(self._waiting)
        self._waiting, self._size_before_attempt = b"", None

    def accept_loss(self) -> None:
        """Go on from the whole lines that a shortened file still has."""
        self._hasher, self._length = _hashed(self.path, length_through(self.path, sys.maxsize))
        self._size_before_attempt = self._length

    def sync(self) -> None:
        with _empty_if_missing(self.path), self.path.open("rb") as file:
            os.fsync(file.fileno())


def matches(path: Path, mark: LogMark) -> bool:
    """Whether the log still begins with what it held at a save."""
    return Log(path, mark["bytes"]).mark == mark


def length_through(path: Path, last_step: int) -> int:
    """Where the lines up to `last_step` end, for a log that no mark vouches for.

    Any line may be garbled or name a wrong step, so this is the cut that leaves the fewest lines on its wrong side.
    """
    length = score = best_score = 0
    for step, end in _steps(path):
        if step is not None:
            score += -1 if step > last_step else 1 + (step == last_step)  # the last step's own line breaks a tie
        if score > best_score:
            length, best_score = end, score
    return length


def has_every_step(path: Path, last_step: int) -> bool:
    """Whether the log begins with one line for each step up to `last_step`."""
    logged = (step for step, _ in _steps(path))
    return all(next(logged, None) == step for step in range(1, last_step + 1))


def _steps(path: Path) -> Iterator[tuple[int | None, int]]:
    """Each line's step, if it can be read, and where the line ends."""
    end = 0
    with _empty_if_missing(path), path.open("rb") as file:
        for line in file:
            end += len(line)
            match = _STEP.fullmatch(line)
            yield int(match[1]) if match else None, end


def _hashed(path: Path, most_bytes: int) -> tuple[xxhash.xxh3_64, int]:
    hasher, length = xxhash.xxh3_64(), 0
    with _empty_if_missing(path), path.open("rb") as file:
        while chunk := file.read(min(_CHUNK_BYTES, most_bytes - length)):
            hasher.update(chunk)
            length += len(chunk)
    return hasher, length


@contextmanager
def _empty_if_missing(path: Path) -> Iterator[None]:
    """A log has no file before its first line. But a disk that is away says nothing of the log."""
    try:
        yield
    except FileNotFoundError:
        if not path.parent.is_dir() or path.exists():  # still away, or already back
            raise
