"""Operations that map each level to another, as tables shaped (3, 256). Consecutive ones compose into one pass."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from xbench.data.augment.kernels import ONE, count_levels, mean_luma
from xbench.data.pixel_layout import Pixels

Table = NDArray[np.int64]

IDENTITY: Table = np.tile(np.arange(256), (3, 1))


def _enhance(levels: Table, base: int, factor: float) -> Table:
    return np.minimum(np.maximum(base + ((levels - base) * round(factor * ONE) >> 16), 0), 255)


def _histogram(pixels: Pixels) -> Table:
    counts = np.zeros((3, 256), np.int64)
    count_levels(pixels, counts)
    return counts


def _lowest_and_highest(counts: Table) -> tuple[Table, Table]:
    present = counts > 0
    return present.argmax(axis=1, keepdims=True), 255 - present[:, ::-1].argmax(axis=1, keepdims=True)


def _autocontrast(pixels: Pixels, value: float) -> Table:
    low, high = _lowest_and_highest(_histogram(pixels))
    return np.where(high > low, ((IDENTITY - low) * 255 // np.maximum(high - low, 1)).clip(0, 255), IDENTITY)


def _equalize(pixels: Pixels, value: float) -> Table:
    counts = _histogram(pixels)
    below = counts.cumsum(axis=1) - counts
    step = np.take_along_axis(below, _lowest_and_highest(counts)[1], axis=1) // 255
    return np.where(step > 0, np.minimum((below + step // 2) // np.maximum(step, 1), 255), IDENTITY)


#: Given the levels so far and the operation's argument.
FIXED: dict[str, Callable[[Table, float], Table]] = {
    "brightness": lambda levels, factor: _enhance(levels, 0, factor),
    "posterize": lambda levels, bits: levels & (0xFF00 >> min(max(int(bits), 0), 8)),
    "solarize": lambda levels, threshold: np.where(levels < threshold, levels, 255 - levels),
    "solarize_add": lambda levels, amount: np.where(levels < 128, levels + int(amount), levels),
}

#: Given the image, whose statistics they need, and the argument.
MEASURED: dict[str, Callable[[Pixels, float], Table]] = {
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "contrast": lambda pixels, factor: _enhance(IDENTITY, mean_luma(pixels), factor),
}
