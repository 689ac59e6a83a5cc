"""Describing an array's values in a way that another CPU's rounding rarely changes."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from xbench import keyed


def describe_values(values: NDArray[Any]) -> str:
    """Integers count exactly. Floats count by two weighted sums to six digits, in which last bits average out."""
    if values.dtype.kind != "f":
        return xxhash.xxh3_64_hexdigest(values.tobytes())
    flat = np.nan_to_num(values.astype(np.float64).ravel(), nan=3.0, posinf=5.0, neginf=-7.0)
    weights = keyed.uniform(0, "fingerprint", 0, 0, len(flat))[0] + 0.5
    return " ".join(f"{(np.maximum(side, 0) * weights).sum():.6g}" for side in (flat, -flat))
