"""Bringing samples of any declared depth to 8 bits, where Pillow leaves that undone or gets it wrong."""

import io

import numpy as np
from PIL import ExifTags, Image

from xbench.data.failures import Unreadable

_WHITE_IS_ZERO, _SIGNED = 0, 2  # values of two TIFF tags
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_FIRST_DEPTH_AT, _CHANNEL_BYTES = 42, 3  # from that start; a channel's first byte is its sign and its bits less one


def to_eight_bits(image: Image.Image, content: bytes | None) -> Image.Image:
    """A loaded image, with black at 0 and white at 255. `content` is its file, if that is at hand."""
    if image.mode == "F":
        raise Unreadable("its pixels are floating-point, with no known range; save it with 8 or 16 bits")
    if image.format == "TIFF" and (image.mode == "L" or image.mode.startswith("I")):
        return _grey_tiff(image)
    if image.mode.startswith("I"):
        return _sixteen_bit_grey(image)
    if image.format == "JPEG2000" and content is not None and not image.mode.startswith("P"):
        return _jpeg_2000(image, content)
    return image


def _sixteen_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips."""
    return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))


def _grey_tiff(image: Image.Image) -> Image.Image:
    tags = image.tag_v2  # type: ignore[attr-defined]
    bits = tags.get(ExifTags.Base.BitsPerSample, (1,))[0]
    signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == _SIGNED
    if bits <= 8 and not signed:
        return image
    samples = np.asarray(image)
    if bits == 32 and (samples if signed else samples.view(np.uint32)).max() <= 65535:
        return _sixteen_bit_grey(image)  # as Pillow saves 16-bit data; on the declared range it would be blank
    levels = (samples >> bits - 8).astype(np.uint8)
    if signed:
        levels ^= 0x80  # the lowest number is black
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = ~levels
    return Image.fromarray(levels)


def _jpeg_2000(image: Image.Image, content: bytes) -> Image.Image:
    """Pillow only shifts. With fewer bits white stays grey, and with more it rounds up to 256, which becomes black."""
    first = content.index(_JPEG_2000_START) + _FIRST_DEPTH_AT
    channels = int.from_bytes(content[first - 2 : first], "big")
    places = range(first, first + channels * _CHANNEL_BYTES, _CHANNEL_BYTES)
    depths = [(content[at] & 0x7F) + 1 for at in places]
    if set(depths) == {8} or channels != len(image.getbands()):
        return image
    levels = np.atleast_3d(np.array(image))
    if max(depths) > 8 and not levels.all():
        # Read as if it had 8 bits, the image loses its shades, but bright stays bright and dark stays dark.
        narrowed = bytearray(content)
        for at, depth in zip(places, depths, strict=True):
            narrowed[at] -= max(depth - 8, 0)
        is_bright = np.atleast_3d(np.asarray(Image.open(io.BytesIO(narrowed), formats=["JPEG2000"]))) > 127
        levels[(levels == 0) & is_bright & (np.array(depths) > 8)] = 255
    for channel, depth in enumerate(depths):
        if depth < 8:
            levels[..., channel] = (levels[..., channel] >> 8 - depth).astype(np.uint16) * 255 // (2**depth - 1)
    return Image.frombytes(image.mode, image.size, levels.tobytes())
