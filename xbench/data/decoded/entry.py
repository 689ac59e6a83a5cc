"""One decoded image in a file. Whatever is not whole, or was made from other bytes, reads as nothing.

Entries are read and never mapped, since a map of a file that is cut short or on a failing disk kills the process.
"""

import os
import struct
from typing import BinaryIO

import numpy as np
import xxhash

from xbench.data.pixel_layout import Rgb

VERSION = 1
_MAGIC = b"xbpixels"
_HEADER = struct.Struct("<8s16sIIQ")  # magic, key, height, width, checksum


def size_for(image: Rgb) -> int:
    return _HEADER.size + image.nbytes


def write(file: BinaryIO, key: bytes, image: Rgb) -> None:
    """Not synced: after a power loss, the checksum tells."""
    file.write(_HEADER.pack(_MAGIC, key, *image.shape[:2], _checksum(key, image)))
    file.write(image.data)


def read(path: str, key: bytes) -> Rgb | None:
    """None unless the file holds the whole image for `key`. Raises OSError."""
    with open(path, "rb", buffering=0) as file:
        magic, stored_key, height, width, checksum = _read_header(file)
        if (magic, stored_key) != (_MAGIC, key) or os.fstat(file.fileno()).st_size != _HEADER.size + height * width * 3:
            return None
        image = np.empty((height, width, 3), np.uint8)
        is_whole = file.readinto(image.data) == image.nbytes and _checksum(key, image) == checksum
    return image if is_whole else None


def key_of(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return _read_header(file)[1]


def _read_header(file: BinaryIO) -> tuple[bytes, bytes, int, int, int]:
    return _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))


def _checksum(key: bytes, image: Rgb) -> int:
    seed = xxhash.xxh3_64_intdigest(key + struct.pack("<II", *image.shape[:2]))
    return xxhash.xxh3_64_intdigest(image.data, seed)
