"""A short cut for the commonest kind of file: an upright colour or grey JPEG, of which only the top may be needed.

The pixels are Pillow's own, from the same decoder. Anything unusual is left to `decode.decode`.
"""

import struct
from typing import NamedTuple

from xbench.config.schema import DataConfig
from xbench.data.pixel_layout import Pixels, canvas
from xbench.data.reduction import reduced_size

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _RESTARTS, _APP1 = 0xC0, 0xC1, 0xC2, 0xDA, 0xDD, 0xE1
_SKIPPED = {0xC4, 0xDB, _RESTARTS, 0xFE, *range(0xE0, 0xF0)}  # tables, comments and metadata
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_MOST_SEGMENTS = 256
_CHROMA_MARGIN = 4  # a row's colour is interpolated with the chroma row below it
# By byte order: the orientation tag, and the rest of its entry when it says upright.
_EXIF_ORIENTATION = {b"II": (b"\x12\x01", b"\3\0\1\0\0\0\1\0"), b"MM": (b"\x01\x12", b"\0\3\0\0\0\1\0\1")}
_XMP_UPRIGHT = (b'tiff:Orientation="1"', b"tiff:Orientation>1<", b"</tiff:Orientation")


class Header(NamedTuple):
    height: int
    width: int
    height_at: int | None  # where the file states its height, if it may be decoded in part


def read_header(content: bytes, data: DataConfig) -> Header | None:
    """None unless this is a plain JPEG within the limits, which needs no reducing."""
    segments = _segments(content)
    if (frame := _only_frame(segments)) is None:
        return None
    bits, height, width, channels = _FRAME.unpack_from(content, frame + 4)
    if bits != 8 or channels not in (1, 3) or not 0 < height * width <= data.max_pixels:
        return None
    if reduced_size(width, height, data.max_side) != (width, height):
        return None
    if data.apply_exif and any(_may_turn(content[at:end]) for marker, at, end in segments if marker == _APP1):
        return None
    # One unbroken scan with an end marker is read, or not, whatever the number of rows asked for. In other
    # files, damage could show only below the crop, and then the batch would depend on how it is sliced.
    one_scan = content[frame + 1] != _PROGRESSIVE and content[segments[-1][1] + 4] == channels
    has_restarts = any(marker == _RESTARTS for marker, _, _ in segments)
    can_stop = one_scan and not has_restarts and content.endswith(b"\xff\xd9")
    return Header(height, width, frame + 5 if can_stop else None)


def can_be_scaled(content: bytes) -> bool:
    """Whether this is a JPEG that can be decoded at 1/2, 1/4 or 1/8 of its size.

    A lossless one cannot. Pillow does not check, and the decoder would write whole rows into its smaller image.
    """
    return _only_frame(_segments(content)) is not None


def _only_frame(segments: list[tuple[int, int, int]]) -> int | None:
    """Where the frame's header starts, if it is of a usual kind and all else is tables and metadata."""
    others = [(marker, at) for marker, at, _ in segments[:-1] if marker not in _SKIPPED]
    return others[0][1] if len(others) == 1 and others[0][0] in (_BASELINE, _EXTENDED, _PROGRESSIVE) else None


def _segments(content: bytes) -> list[tuple[int, int, int]]:
    """Marker, start and end of each segment up to the first scan's; none if the file is not laid out so."""
    segments: list[tuple[int, int, int]] = []
    at = 2
    while content.startswith(b"\xff\xd8") and at + _SEGMENT.size + _FRAME.size <= len(content):
        flag, marker, length = _SEGMENT.unpack_from(content, at)
        if flag != 0xFF or length < 2 or len(segments) == _MOST_SEGMENTS:
            break
        segments.append((marker, at, at + 2 + length))
        if marker == _SCAN:
            return segments
        at += 2 + length
    return []


def _may_turn(segment: bytes) -> bool:
    """Whether metadata may hold an orientation other than upright. Parsing it takes as long as a small decode."""
    if segment[4:10] != b"Exif\0\0":
        return segment.count(b"tiff:Orientation") != sum(map(segment.count, _XMP_UPRIGHT))
    tag, upright = _EXIF_ORIENTATION.get(segment[10:12], (b"", b"?"))
    return segment.count(tag) != segment.count(tag + upright)


def decode_top(content: bytes, header: Header, rows: int) -> Pixels | None:
    """At least the first `rows` rows, by telling the decoder that the image is shorter. None if it fails."""
    height = header.height
    if header.height_at is not None and rows + _CHROMA_MARGIN < height:
        height = rows + _CHROMA_MARGIN
        view = memoryview(content)
        content = b"".join((view[: header.height_at], height.to_bytes(2, "big"), view[header.height_at + 2 :]))
    pixels, image = canvas(header.width, height)
    try:
        image.frombytes(content, "jpeg", "RGB", "")
    except (ValueError, OSError):
        return None
    return pixels
