"""The list of a split's images, as flat arrays in one file that every process maps."""

import copy
import json
import mmap
import os
import re
import struct
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from xbench.data.arrays import Array
from xbench.data.sources.base import Source, Target
from xbench.errors import UserError
from xbench.words import first_few

VERSION = 2
_MAGIC = b"xbindex\n"
_PREFIX = struct.Struct("<8sII")  # magic, version, bytes of JSON that follow
_COLUMNS = {"sizes": "<i8", "offsets": "<i8", "name_ends": "<i8", "labels": "<i4", "shards": "<i4"}
_CHECKSUM_BYTES = 8  # at the end, of all that comes before
_DIGITS = re.compile(r"([0-9]+)")


class Entry(NamedTuple):
    """One image. `shard` and `offset` locate it in a tar file, and are 0 in a folder. A pack adds its `checksum`."""

    name: str
    label: int
    size: int
    shard: int = 0
    offset: int = 0
    checksum: int = 0


class _NewerFormat(Exception):
    pass


def checksum_of(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content) % 2**32


def _columns(checksums: bool) -> dict[str, str]:
    return _COLUMNS | {"checksums": "<u4"} if checksums else _COLUMNS


def natural_key(text: str) -> tuple[list[Any], str]:
    """timm's order (no case, numbers by value), with ties broken so that the file system has no say."""
    parts: list[Any] = _DIGITS.split(text.lower())
    parts[1::2] = map(int, parts[1::2])
    return parts, text


def name_key(name: str) -> tuple[tuple[list[Any], str], str]:
    """The order of the images of one class."""
    return natural_key(os.path.splitext(name)[0]), name


def in_canonical_order(entries: Iterable[Entry]) -> Iterator[Entry]:
    """By class, then by name: one order for the same images, however they are stored."""
    label = attrgetter("label")
    for _, members in groupby(sorted(entries, key=label), label):  # a class at a time, because name keys are large
        yield from sorted(members, key=lambda entry: name_key(entry.name))


class Index:
    sizes: NDArray[np.int64]
    offsets: NDArray[np.int64]
    name_ends: NDArray[np.int64]
    labels: NDArray[np.int32]
    shards: NDArray[np.int32]
    checksums: NDArray[np.uint32] | None  # of each image's bytes; only a pack has them
    rows: NDArray[np.float32] | None  # for a task other than classify, each image's number for each of the classes

    def __init__(self, content: bytes | mmap.mmap, path: Path | None = None, *, shown_as: str = "") -> None:
        """`path` is the file that `content` maps."""
        self.content, self.path = content, path
        try:
            self._parse()
        except (struct.error, ValueError, LookupError, TypeError, OverflowError) as error:
            raise UserError(
                f"The index {shown_as or path} is damaged ({error}). Copy or pack the data again."
            ) from error
        except _NewerFormat as error:
            raise UserError(
                f"{shown_as or path} has index format {error}; this xbench reads {VERSION}. Upgrade xbench. "
                "If no newer one wrote it, it is damaged: copy or pack the data again."
            ) from None

    def _parse(self) -> None:
        magic, version, length = _PREFIX.unpack_from(self.content)
        if magic != _MAGIC or version == 0:
            raise ValueError("it does not start as an index does")
        if version > VERSION:
            raise _NewerFormat(version)
        end = len(self.content) - (0 if version == 1 else _CHECKSUM_BYTES)
        if version > 1 and xxhash.xxh3_64_digest(memoryview(self.content)[:end]) != self.content[end:]:
            raise ValueError("it does not match its checksum")
        position = _PREFIX.size + length
        header = json.loads(self.content[_PREFIX.size : position])
        self.classes: tuple[str, ...] = tuple(header["classes"])
        self.named: bool = header["named"]
        self.stamp: dict[str, Any] = header["stamp"]
        self.checksums = None
        for column, dtype in _columns(header.get("checksums", False)).items():
            values = np.frombuffer(self.content, dtype, header["count"], position)
            setattr(self, column, values)
            position += values.nbytes
        self.task: str = header.get("task", "classify")
        self.rows = None
        if self.task != "classify":
            shape = header["count"], len(self.classes)
            self.rows = np.frombuffer(self.content, "<f4", shape[0] * shape[1], position).reshape(shape)
            position += self.rows.nbytes
        self._names_start = position
        if position + int(self.name_ends[-1]) != end:
            raise ValueError("it has the wrong length")
        if version == 1:
            self._check_plausible()

    def _check_plausible(self) -> None:
        """Version 1 has no checksum, so only values that no index could hold give its damage away."""
        if (np.diff(self.labels, prepend=0) < 0).any() or self.labels.max() >= len(self.classes):
            raise ValueError("its labels are out of order, or beyond its classes")
        if (np.diff(self.name_ends, prepend=0) < 0).any() or self.name_ends.min() < 0:
            raise ValueError("its names are out of order")
        if min(self.sizes.min(), self.offsets.min(), self.shards.min()) < 0:
            raise ValueError("it has a negative size or position")

    @classmethod
    def load(cls, path: Path) -> "Index":
        with path.open("rb") as file:
            return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b"", path)

    @classmethod
    def build(
        cls,
        entries: Iterable[Entry],
        classes: Sequence[str],
        stamp: dict[str, Any],
        *,
        named: bool = True,
        checksums: bool = False,
        task: str = "classify",
        rows: NDArray[np.float32] | None = None,
    ) -> "Index":
        """`stamp` is what the files looked like when they were listed; `named` is false for bare numeric labels."""
        numbers, names = array("q"), bytearray()
        for entry in entries:
            names += os.fsencode(entry.name)
            numbers.extend((entry.size, entry.offset, len(names), entry.label, entry.shard, entry.checksum))
        table = np.frombuffer(numbers, np.int64).reshape(-1, len(_columns(checksums=True)))
        facts = {"count": len(table), "classes": list(classes), "named": named, "stamp": stamp, "checksums": checksums}
        header = json.dumps(facts if rows is None else facts | {"task": task}).encode()
        header += b" " * (-len(header) % 8)
        columns = [table[:, i].astype(dtype).data for i, dtype in enumerate(_columns(checksums).values())]
        columns += [] if rows is None else [np.ascontiguousarray(rows, "<f4").data]
        body = b"".join([_PREFIX.pack(_MAGIC, VERSION, len(header)), header, *columns, names])
        return cls(body + xxhash.xxh3_64_digest(body))

    def select(self, chosen: NDArray[np.bool_]) -> "Index":
        """Some of the images, in their order and with all the classes."""
        checksums = np.zeros(len(self), int) if self.checksums is None else self.checksums
        columns = (
            values[chosen].tolist() for values in (self.labels, self.sizes, self.shards, self.offsets, checksums)
        )
        entries = map(Entry, map(self.name, np.flatnonzero(chosen).tolist()), *columns)
        return Index.build(
            entries,
            self.classes,
            self.stamp,
            named=self.named,
            checksums=self.checksums is not None,
            task=self.task,
            rows=None if self.rows is None else self.rows[chosen],
        )

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.content)

    @property
    def name_bytes(self) -> NDArray[np.uint8]:
        """All names, joined."""
        return np.frombuffer(self.content, np.uint8, int(self.name_ends[-1]), self._names_start)

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        start = self._names_start + (int(self.name_ends[index - 1]) if index else 0)
        return os.fsdecode(self.content[start : self._names_start + int(self.name_ends[index])])

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker maps the same file, so that all processes share one copy.
        if self.path is not None and self.path.exists():
            return Index.load, (self.path,)
        return Index, (bytes(self.content),)


class IndexedSource(Source):
    """A source of files that an index lists."""

    def __init__(self, where: str, index: Index, classes: Sequence[str] | None) -> None:
        self.index = index
        super().__init__(where, index.classes, classes, named=index.named)

    def with_index(self, index: Index) -> Self:
        """The same files, read through a selection of their index."""
        part = copy.copy(self)
        part.index = index
        part.use_classes(self.classes)
        return part

    def use_classes(self, classes: Sequence[str]) -> None:
        super().use_classes(classes)
        if self.index.rows is None:
            return
        if self.index.task == "regress" and (lacking := [name for name in classes if name not in self.index.classes]):
            raise UserError(f"{self._where} has no numbers for {first_few(lacking)}. Check data.label_column.")
        self.target_array = Array((len(self.classes),))

    def target(self, index: int) -> Target:
        return self.label(index) if self.index.rows is None else self._spread(self.index.rows[index])

    @property
    def targets(self) -> NDArray[np.int64] | NDArray[np.float32]:
        return self.labels if self.index.rows is None else self._spread(self.index.rows)

    def _spread(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """From the stored classes to those in force."""
        spread = np.zeros((*rows.shape[:-1], len(self.classes)), np.float32)
        spread[..., self._relabel] = rows
        return spread

    @abstractmethod
    def read_start(self, index: int, count: int) -> bytes:
        """Up to `count` of an image's first bytes, unchecked."""

    @property
    def stored_labels(self) -> NDArray[np.integer]:
        return self.index.labels

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.index.sizes

    def name(self, index: int) -> str:
        return self.index.name(index)
