"""timm's evaluation transform, without torch."""

import math

from PIL import Image

from xbench.config.schema import ResolvedData
from xbench.data.failures import Unreadable


def neutral_colour(data: ResolvedData) -> tuple[int, ...]:
    """The colour that normalises to zero."""
    return tuple(round(255 * value) for value in data.mean)


def fit_for_evaluation(image: Image.Image, data: ResolvedData) -> Image.Image:
    size, max_pixels = data.eval_size, data.max_pixels
    width, height = resized_size(*image.size, data)
    if width * height > max_pixels:
        raise Unreadable(f"resizing would give it {width} x {height} pixels; data.max_pixels is {max_pixels}")
    image = image.resize((max(width, 1), max(height, 1)), Image.Resampling[data.interpolation.upper()])
    if image.size == (size, size):
        return image
    square = Image.new("RGB", (size, size), neutral_colour(data) if data.crop_mode == "border" else 0)
    square.paste(image, (_centred(image.width, size), _centred(image.height, size)))
    return square


def resized_size(width: int, height: int, data: ResolvedData) -> tuple[int, int]:
    side, mode = math.floor(data.eval_size / data.crop_pct), data.crop_mode
    if mode == "squash":
        return side, side
    if mode == "border":
        shrink = max(width, height) / max(side, 1)
        return round(width / shrink), round(height / shrink)
    return (side, int(side * height / width)) if width <= height else (int(side * width / height), side)


def _centred(length: int, size: int) -> int:
    """Where an image starts on the square. Padding and cropping round differently in torchvision."""
    return (size - length) // 2 if length < size else -round((length - size) / 2)
