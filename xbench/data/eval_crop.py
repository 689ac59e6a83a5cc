"""The model's view of an image: what `resolve` filled in, and timm's evaluation transform without torch."""

import math
from dataclasses import dataclass

from PIL import Image

from xbench.config.schema import DataConfig
from xbench.data.decode import Unreadable


@dataclass(frozen=True)
class Preprocessing:
    image_size: int
    eval_size: int
    crop_pct: float
    crop_mode: str
    interpolation: str
    mean: list[float]
    std: list[float]

    @classmethod
    def of(cls, data: DataConfig) -> "Preprocessing":
        values = {name: getattr(data, name) for name in cls.__annotations__}
        if unset := [name for name, value in values.items() if value is None]:
            raise ValueError(f"data.{unset[0]} is unset: pass the config through xbench.config.resolve first.")
        return cls(**values)

    @property
    def fill(self) -> tuple[int, ...]:
        """The colour that normalises to zero."""
        return tuple(round(255 * value) for value in self.mean)


def fit_for_evaluation(image: Image.Image, settings: Preprocessing, max_pixels: int) -> Image.Image:
    size = settings.eval_size
    width, height = _resized_size(*image.size, math.floor(size / settings.crop_pct), settings.crop_mode)
    if width * height > max_pixels:
        raise Unreadable(f"resizing would give it {width} x {height} pixels; data.max_pixels is {max_pixels}")
    image = image.resize((max(width, 1), max(height, 1)), Image.Resampling[settings.interpolation.upper()])
    if image.size == (size, size):
        return image
    square = Image.new("RGB", (size, size), settings.fill if settings.crop_mode == "border" else 0)
    square.paste(image, (_centred(image.width, size), _centred(image.height, size)))
    return square


def _resized_size(width: int, height: int, side: int, mode: str) -> tuple[int, int]:
    if mode == "squash":
        return side, side
    if mode == "border":
        shrink = max(width, height) / max(side, 1)
        return round(width / shrink), round(height / shrink)
    return (side, int(side * height / width)) if width <= height else (int(side * width / height), side)


def _centred(length: int, size: int) -> int:
    """Where an image starts on the square. Padding and cropping round differently in torchvision."""
    return (size - length) // 2 if length < size else -round((length - size) / 2)
