"""Whatever depth a file declares, its lowest value is black and its highest is white."""

import struct

import numpy as np
import pytest

from tests.data.support import encoded
from xbench.config.schema import DataConfig
from xbench.data.decode import Unreadable, decode

SHADES = np.array([0, 0.25, 0.75, 1])


def levels(content):
    """Of the four bands that each test image has."""
    pixels = np.asarray(decode(content, DataConfig())).astype(int)
    return pixels[len(pixels) // 2, pixels.shape[1] // 8 :: pixels.shape[1] // 4].T


def tiff(bits, signed=False, white_is_zero=False, order="<", values=None):
    """One row of four samples, laid out by the specification."""
    if values is None:
        shades = 1 - SHADES if white_is_zero else SHADES
        values = [round(shade * (2**bits - 1)) - signed * 2 ** (bits - 1) for shade in shades]
    if bits % 8:
        samples = int("".join(f"{value:0{bits}b}" for value in values), 2).to_bytes(bits // 2, "big")
    else:
        samples = np.array(values, f"{order}{'i' if signed else 'u'}{bits // 8}").tobytes()
    tags = {256: 4, 257: 1, 258: bits, 259: 1, 262: 1 - white_is_zero, 273: 8, 277: 1, 278: 1}
    tags |= {279: len(samples), 339: 1 + signed}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 24)
    return start + samples.ljust(16, b"\0") + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    "kind",
    [
        *({"bits": bits} for bits in (4, 8, 12, 16, 32)),
        *({"bits": bits, "signed": True, "order": order} for bits in (8, 16, 32) for order in "<>"),
        *({"bits": bits, "white_is_zero": True} for bits in (4, 8, 16)),
        {"bits": 16, "order": ">"},
    ],
    ids=str,
)
def test_tiff(kind):
    found = levels(tiff(**kind))
    assert (found[:, [0, -1]] == [0, 255]).all()
    assert np.abs(found - 255 * SHADES).max() <= (5 if kind["bits"] == 4 else 1)


@pytest.mark.parametrize("signed", [False, True])
def test_16_bit_values_in_a_32_bit_tiff_keep_their_range(signed):
    assert (levels(tiff(32, signed, values=[0, 16384, 49152, 65535])) == [0, 64, 192, 255]).all()


@pytest.mark.parametrize("bits", [10, 14])
def test_a_depth_that_pillow_lacks_is_named(bits):
    with pytest.raises(Unreadable, match=r"TIFF.* 10 or 14 bits; save it with 8 or 16"):
        levels(tiff(bits))


@pytest.mark.parametrize("highest", [100, 1023, 4095, 65535])
@pytest.mark.parametrize(("magic", "channels"), [("P5", 1), ("P6", 3)])
def test_pnm(highest, magic, channels):
    samples = (SHADES * highest).round().repeat(channels).astype(">u2" if highest > 255 else "u1")
    found = levels(f"{magic} 4 1 {highest}\n".encode() + samples.tobytes())
    assert (found[:, [0, -1]] == [0, 255]).all()
    assert np.abs(found - 255 * SHADES).max() <= 1


def jpeg_2000(bits, channels, boxed):
    """Pillow writes only 8 bits. A lossless stream holds distances from mid-grey, which keep under another depth."""
    distances = [-128, -64, 64, 127] if bits > 8 else (SHADES * (2**bits - 1)).round() - 2 ** (bits - 1)
    grey = np.tile(np.add(distances, 128).astype(np.uint8).repeat(8), (8, 1))
    image = np.dstack([grey] * 3) if channels == 3 else grey
    content = bytearray(encoded(image, "JPEG2000", no_jp2=not boxed, num_resolutions=1))
    start = content.index(b"\xff\x4f\xff\x51")
    content[start + 42 : start + 42 + 3 * channels : 3] = [bits - 1] * channels
    if boxed:
        content[content.index(b"ihdr") + 14] = bits - 1
    if bits > 8:  # more bit planes multiply the distances, and the decoder fills the new ones with a half
        content[content.index(b"\xff\x5c", start) + 5] += bits - 8 << 3
    return bytes(content)


@pytest.mark.parametrize("bits", [4, 9, 12, 16])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("boxed", [False, True])
def test_jpeg_2000(bits, channels, boxed):
    found = levels(jpeg_2000(bits, channels, boxed))
    assert (found[:, [0, -1]] == [0, 255]).all()
    assert np.abs(found - 255 * SHADES).max() <= (5 if bits == 4 else 2)
