"""xbench's weights and checkpoint files: safetensors, with a JSON header and a checksum of both."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from xbench.errors import UserError
from xbench.files import write_atomically
from xbench.rundir.disk import read_patiently

NEWEST_VERSION = 2  # which adds `run_hash` and `logs` to the header; a file without them is still written as 1
_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SIGNS_OF_OUR_HEADER = (rb'"{\"format_version\": ', b'"checksum":')


class DamagedFileError(UserError):
    """The file is cut short, or its checksum does not match."""


def digest(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """A hash of the names, types, shapes and bits of CPU tensors."""
    hasher = xxhash.xxh3_128(text.encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name}/{tensor.dtype}/{tuple(tensor.shape)}".encode())
        hasher.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def write_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    text = json.dumps({"format_version": 1, **header})
    write_atomically(path, save(tensors, {"format": "pt", "xbench": text, "checksum": digest(tensors, text)}))


def read_tensors(path: Path, retry_seconds: float = 0) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header, which is empty for a safetensors file that xbench did not write."""
    # Not mapped into memory, where a read error would be a SIGBUS, or come out of safetensors looking like damage.
    content = read_patiently(path, Path.read_bytes, retry_seconds)
    try:
        loaded = load(content)
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from error
    text = _header_bytes(io.BytesIO(content))
    metadata, header = _parse_header(path, text)
    del content
    tensors = {name: loaded.pop(name).clone() for name in sorted(loaded)}  # into torch's own, aligned memory
    if "xbench" not in metadata:
        if all(sign in text for sign in _SIGNS_OF_OUR_HEADER):
            raise DamagedFileError(f"{path} is damaged: the key of its header has changed")
        return tensors, {}
    # The checksum comes first, and so can never change: a flipped bit must not pass for a newer version.
    if digest(tensors, metadata["xbench"]) != metadata.get("checksum"):
        raise DamagedFileError(f"{path} is damaged: its checksum does not match")
    if header["format_version"] > NEWEST_VERSION:
        raise UserError(f"{path} has format version {header['format_version']}; upgrade xbench to read it")
    return tensors, header


def peek_header(path: Path, retry_seconds: float) -> dict[str, Any]:
    """The header without the tensors, and so without a check of the checksum."""

    def read(path: Path) -> bytes:
        with path.open("rb") as file:
            return _header_bytes(file)

    return _parse_header(path, read_patiently(path, read, retry_seconds))[1]


def _header_bytes(file: BinaryIO) -> bytes:
    return file.read(min(int.from_bytes(file.read(_LENGTH_BYTES), "little"), _MOST_HEADER_BYTES))


def _parse_header(path: Path, text: bytes) -> tuple[dict[str, str], dict[str, Any]]:
    """safetensors' metadata, and xbench's header in it."""
    try:
        metadata = json.loads(text).get("__metadata__") or {}
        return metadata, json.loads(metadata.get("xbench", "{}"))
    except (ValueError, AttributeError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged: its header is not JSON") from error


def select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
