"""The layout that augmentation works on, and the way between it and Pillow's images."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

#: uint8 [height, width, 4]: red, green, blue and a spare byte, so that a pixel is one machine word.
Pixels = NDArray[np.uint8]
#: uint8 [height, width, 3], for keeping.
Rgb = NDArray[np.uint8]


def canvas(width: int, height: int) -> tuple[Pixels, Image.Image]:
    """New pixels, and an image through which Pillow writes into them."""
    pixels = np.empty((height, width, 4), np.uint8)
    image = Image.frombuffer("RGBX", (width, height), pixels, "raw", "RGBX", 0, 1)
    image.readonly = 0  # or Pillow would write into a copy
    return pixels, image


def pixels_of(image: Image.Image) -> Pixels:
    """Of a loaded RGB image, which Pillow holds in this layout too."""
    pixels, target = canvas(*image.size)
    target.im.paste(image.im, (0, 0, *image.size))  # one copy; `tobytes` or `Image.paste` take ten times as long
    return pixels


def image_of(pixels: Pixels | Rgb) -> Image.Image:
    height, width, channels = pixels.shape
    return Image.frombytes("RGB", (width, height), pixels.data, "raw", "RGBX"[:channels])
