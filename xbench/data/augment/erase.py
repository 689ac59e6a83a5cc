"""Random erasing in uint8: the noise is what would normalise to a standard normal, clipped to the pixel range."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from xbench.data.augment.draws import Erasure
from xbench.data.augment.kernels import NOISE_BITS, fill_with_noise
from xbench.data.pixel_layout import Pixels

_QUANTILES = 2**NOISE_BITS


def noise_table(mode: str, mean: Sequence[float], std: Sequence[float]) -> NDArray[np.uint8]:
    """Equally likely levels of each channel, shaped (3, quantiles)."""
    normal = ndtri((np.arange(_QUANTILES) + 0.5) / _QUANTILES) * (mode != "const")
    levels = 255 * (np.array(mean)[:, None] + np.array(std)[:, None] * normal)
    return levels.round().clip(0, 255).astype(np.uint8)


def erase(pixels: Pixels, erasure: Erasure, mode: str, table: NDArray[np.uint8]) -> None:
    fill_with_noise(pixels, *erasure.box, erasure.noise_key, mode == "pixel", table)
