"""xbench's weights and checkpoint files: safetensors, with a JSON header and a checksum of both."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from xbench.errors import UserError
from xbench.files import write_atomically

FORMAT_VERSION = 1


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
    text = json.dumps({"format_version": FORMAT_VERSION, **header})
    write_atomically(path, save(tensors, {"format": "pt", "xbench": text, "checksum": digest(tensors, text)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header, which is empty for a safetensors file that xbench did not write."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from error
    if "xbench" not in metadata:
        return tensors, {}
    try:
        header = json.loads(metadata["xbench"])
    except ValueError as error:
        raise DamagedFileError(f"{path} is damaged: its header is not JSON") from error
    # The checksum comes first, and so can never change: a flipped bit must not pass for a newer version.
    if digest(tensors, metadata["xbench"]) != metadata.get("checksum"):
        raise DamagedFileError(f"{path} is damaged: its checksum does not match")
    if header["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format version {header['format_version']}; upgrade xbench to read it")
    return tensors, header


def select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
