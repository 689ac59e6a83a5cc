"""Listing the samples of a WebDataset shard. Members are only located, never extracted."""

import json
import posixpath
import re
import tarfile
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

from xbench.data.decode import EXTENSIONS
from xbench.data.sources.listing import is_litter
from xbench.errors import UserError

MAX_LABEL = 999_999
_MAX_SIDECAR_BYTES = 2**20
_NUMBERS = re.compile(r"([-+.,;\[\]() 0-9]|(?<=[0-9])[eE](?=[-+]))*")  # such as 0.5 or [1, 4], which name no class


class Sample(NamedTuple):
    name: str
    label: int | str  # a position among the classes, or a class's name
    size: int
    shard: int
    offset: int


class _Group(NamedTuple):
    """The members of one sample, by what follows the key in their names."""

    key: str
    fields: dict[str, tarfile.TarInfo]

    @property
    def images(self) -> list[tarfile.TarInfo]:
        return [member for field, member in self.fields.items() if f".{field}".endswith(EXTENSIONS)]

    @property
    def is_whole(self) -> bool:
        return len(self.images) == 1 and ("cls" in self.fields or "json" in self.fields)


def list_samples(path: Path, shard: int, shown_as: str) -> list[Sample]:
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            members = list(_members(tar))
            file.seek(tar.offset)  # tarfile takes a damaged or missing header for the end
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end marker")
            return [_sample(file, group, shard) for group in _grouped(members)]
    except tarfile.TarError as error:
        raise UserError(f"{shown_as} is not a whole tar file ({error}). Copy it again.") from error
    except ValueError as error:
        raise UserError(f"{shown_as}: {error}") from error


def _members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for member in tar:
        parts = [part for part in member.name.split("/") if part not in (".", "..")]
        if member.isdir() or any(map(is_litter, parts)):
            continue
        if not member.isreg() or member.issparse():
            raise ValueError(f"{member.name} is a link or a special file. Write the shard with plain files.")
        yield member


def _grouped(members: list[tarfile.TarInfo]) -> list[_Group]:
    """WebDataset's own rule comes first: neighbours whose names agree up to the first dot.

    Where no rule fits, the one that fits best shows what is wrong.
    """
    neighbours = [
        _Group(key, {_at_first_dot(member.name)[1]: member for member in run})
        for key, run in groupby(members, lambda member: _at_first_dot(member.name)[0])
    ]
    if not _misfits(neighbours):
        return neighbours
    best = min(neighbours, _by_name(members, _at_first_dot), _by_name(members, _at_last_dot), key=_misfits)
    if best is not neighbours:
        _refuse_repeated_names(members)
    return best


def _misfits(groups: list[_Group]) -> int:
    return sum(len(group.fields) for group in groups if not group.is_whole)


def _by_name(members: list[tarfile.TarInfo], split: Callable[[str], tuple[str, str]]) -> list[_Group]:
    """Wherever in the shard they lie."""
    fields: dict[str, dict[str, tarfile.TarInfo]] = defaultdict(dict)
    for member in members:
        key, field = split(member.name)
        fields[key][field] = member
    return [_Group(*item) for item in fields.items()]


def _refuse_repeated_names(members: list[tarfile.TarInfo]) -> None:
    (key, field), count = Counter(_at_last_dot(member.name) for member in members).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{count} members are called {key}.{field}, so it is unclear which image has which label. "
            "Write the shard with another key for each sample."
        )


def _at_first_dot(path: str) -> tuple[str, str]:
    folder, name = posixpath.split(path)
    stem, _, field = name.partition(".")
    return posixpath.join(folder, stem), field.lower()


def _at_last_dot(path: str) -> tuple[str, str]:
    key, extension = posixpath.splitext(path)
    return key, extension.removeprefix(".").lower()


def _sample(file: IO[bytes], group: _Group, shard: int) -> Sample:
    key, fields, images = group.key, group.fields, group.images
    if len(images) != 1:
        raise ValueError(f"sample {key} has {len(images)} images. Each needs one, in the same tar file as its label.")
    details = _parsed(file, fields["json"], json.loads) if "json" in fields else None
    details = details if isinstance(details, dict) else {}
    label = _parsed(file, fields["cls"], _number_or_name) if "cls" in fields else details.get("label")
    if isinstance(label, str) and len(label.strip().splitlines()) == 1:
        label = unicodedata.normalize("NFC", label.strip())
    elif type(label) is not int or not 0 <= label <= MAX_LABEL:
        advice = "" if group.is_whole else " An archive of plain images must be unpacked into class folders."
        raise ValueError(
            f"sample {key} has no label from 0 to {MAX_LABEL} and no class name, "
            f'in {key}.cls or as "label" in {key}.json of the same tar file.{advice}'
        )
    name, (image,) = details.get("filename"), images
    return Sample(name if isinstance(name, str) else image.name, label, image.size, shard, image.offset_data)


def _number_or_name(content: bytes) -> int | str | None:
    try:
        return int(content)
    except ValueError:
        text = content.decode("utf-8-sig").strip()
    if text.isascii() and text.isdecimal():  # after a byte order mark
        return int(text)
    return None if _NUMBERS.fullmatch(text) or re.search(r"[\x00-\x1f]", text) else text


def _parsed(file: IO[bytes], member: tarfile.TarInfo, parse: Callable[[bytes], Any]) -> Any:
    if member.size > _MAX_SIDECAR_BYTES:
        raise ValueError(f"{member.name} is over {_MAX_SIDECAR_BYTES >> 20} MiB, too large for a label.")
    file.seek(member.offset_data)
    content = file.read(member.size)
    if len(content) < member.size:
        raise tarfile.ReadError("unexpected end of data")
    try:
        return parse(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot parse {member.name}: {error}") from error
