"""Listing the samples of a WebDataset shard. Members are only located, never extracted."""

import json
import posixpath
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from xbench.data.decode import EXTENSIONS
from xbench.data.sources.folder import is_litter
from xbench.data.sources.index import Entry
from xbench.errors import UserError

MAX_LABEL = 999_999
_MAX_SIDECAR_BYTES = 2**20


def list_samples(path: Path, shard: int, shown_as: str) -> list[Entry]:
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            groups = groupby(_members(tar), lambda member: _key_and_field(member)[0])
            entries = [_entry(file, key, list(members), shard) for key, members in groups]
            file.seek(tar.offset)  # tarfile takes a damaged or missing header for the end
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end marker")
            return entries
    except tarfile.TarError as error:
        raise UserError(f"{shown_as} is not a whole, uncompressed tar file ({error}). Copy it again.") from error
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


def _key_and_field(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, name = posixpath.split(member.name)
    stem, _, field = name.partition(".")
    return posixpath.join(folder, stem), field.lower()


def _entry(file: IO[bytes], key: str, members: list[tarfile.TarInfo], shard: int) -> Entry:
    fields = {_key_and_field(member)[1]: member for member in members}
    images = [member for field, member in fields.items() if f".{field}".endswith(EXTENSIONS)]
    if len(images) != 1:
        raise ValueError(f"sample {key} has {len(images)} images. Each needs one, next to its label in the tar file.")
    details = _parsed(file, fields.get("json"))
    details = details if isinstance(details, dict) else {}
    label = _parsed(file, fields["cls"]) if "cls" in fields else details.get("label")
    if type(label) is not int or not 0 <= label <= MAX_LABEL:
        raise ValueError(
            f'sample {key} has no label from 0 to {MAX_LABEL} in {key}.cls, or as "label" in {key}.json. '
            "An archive of plain images must be unpacked into class folders."
        )
    name = details.get("filename")
    return Entry(name if isinstance(name, str) else images[0].name, label, images[0].size, shard, images[0].offset_data)


def _parsed(file: IO[bytes], member: tarfile.TarInfo | None) -> Any:
    if member is None:
        return None
    if member.size > _MAX_SIDECAR_BYTES:
        raise ValueError(f"{member.name} is over {_MAX_SIDECAR_BYTES >> 20} MiB, too large for a label.")
    file.seek(member.offset_data)
    content = file.read(member.size)
    if len(content) < member.size:
        raise tarfile.ReadError("unexpected end of data")
    try:
        return int(content) if member.name.lower().endswith(".cls") else json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot parse {member.name}: {error}") from error
