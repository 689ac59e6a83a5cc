"""Rotation, shear and translation, in the fixed point that `kernels.warp` takes. The conventions are Pillow's."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from xbench.data.augment.kernels import PHASE_BITS, POSITION_BITS, TAP_BITS, Ints, warp
from xbench.data.pixel_layout import Pixels

Matrix = tuple[tuple[float, float, float], tuple[float, float, float]]


def _rotation(degrees: float, height: int, width: int) -> Matrix:
    # Rounded, so that the last digit of a maths library does not reach the pixels.
    cos, sin = (round(function(math.radians(degrees)) * 2**24) / 2**24 for function in (math.cos, math.sin))
    x, y = width / 2, height / 2
    return (cos, -sin, x - cos * x + sin * y), (sin, cos, y - sin * x - cos * y)


#: From an output position to the input position that it shows, given the argument, height and width.
MATRICES: dict[str, Callable[[float, int, int], Matrix]] = {
    "rotate": _rotation,
    "shear_x": lambda slope, height, width: ((1, slope, 0), (0, 1, 0)),
    "shear_y": lambda slope, height, width: ((1, 0, 0), (slope, 1, 0)),
    "translate_x": lambda share, height, width: ((1, 0, share * width), (0, 1, 0)),
    "translate_y": lambda share, height, width: ((1, 0, 0), (0, 1, share * height)),
}


def transform(pixels: Pixels, matrix: Matrix, cubic: bool, fill: tuple[int, ...]) -> Pixels:
    at_centres = [(a, b, c + (a + b) / 2) for a, b, c in matrix]
    fixed = np.array([[round(value * 2**POSITION_BITS) for value in row] for row in at_centres], np.int64)
    return warp(pixels, fixed, _taps(cubic), _fill_lanes(fill))


@cache
def _taps(cubic: bool) -> Ints:
    """For each phase, four weights that add up to exactly 1, each repeated for a pixel's four lanes."""
    d = np.arange(2**PHASE_BITS) / 2**PHASE_BITS  # these and their cubes are exact
    weights = (
        (-d * (1 - d) * (1 - d), 0 * d, d + d * d * (1 - d), -d * d * (1 - d)) if cubic else (0 * d, 0 * d, d, 0 * d)
    )
    taps = np.rint(np.stack(weights, axis=1) * 2**TAP_BITS).astype(np.int32)
    taps[:, 1] = 2**TAP_BITS - taps.sum(axis=1)
    return taps.repeat(4, axis=1)


@cache
def _fill_lanes(fill: tuple[int, ...]) -> Ints:
    return np.array([*fill, *[0] * 13], np.int32) << 2 * TAP_BITS
