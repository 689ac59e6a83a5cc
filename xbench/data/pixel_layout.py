"""The layout that augmentation works on, and the way between it and Pillow's images."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

#: uint8 [height, width, 4]: red, green, blue and a spare byte, so that a pixel is one machine word.
Pixels = NDArray[np.uint8]
#: uint8 [height, width, 3], for keeping.
Rgb = NDArray[np.uint8]


def pixels_of(image: Image.Image) -> Pixels:
    return np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8).reshape(image.height, image.width, 4)


def image_of(pixels: Pixels | Rgb) -> Image.Image:
    height, width, channels = pixels.shape
    return Image.frombytes("RGB", (width, height), pixels.data, "raw", "RGBX"[:channels])
