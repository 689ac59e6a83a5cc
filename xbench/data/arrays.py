"""What a batch holds: named arrays with samples on axis 0, each of one shape and type throughout the run."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xbench.errors import UserError

DTYPES = ("uint8", "int32", "int64", "float32", "bool")
_ALIGNMENT = 64


class Array(NamedTuple):
    """One sample's part of a batch.

    Attributes:
        shape: Without the axis of samples; `()` for one number.
        dtype: `uint8`, `int32`, `int64`, `float32` or `bool`. An `int64` must fit 32 bits, as on a TPU.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


Declaration = dict[str, Array]
Arrays = dict[str, NDArray[Any]]


def image_array(size: int) -> Array:
    return Array((size, size, 3), "uint8")


def checked_declaration(declared: Any) -> Declaration:
    """What a task's `arrays` returned, as plain values."""
    example = "such as {'image': xbench.Array((size, size, 3), 'uint8')}"
    if not isinstance(declared, Mapping) or not declared:
        raise UserError(f"the task's arrays() must return a mapping from names to arrays, {example}")
    declaration = {}
    for name, array in declared.items():
        try:
            shape, dtype = Array(*array)
            declaration[name] = Array(tuple(map(int, shape)), getattr(dtype, "__name__", str(dtype).split(".")[-1]))
        except (TypeError, ValueError) as error:
            raise UserError(f"the task's array {name!r} needs a shape and a type, {example}") from error
        if declaration[name].dtype not in DTYPES or min(declaration[name].shape, default=1) < 1:
            raise UserError(f"the task's array {name!r} needs sizes above 0, and one of the types {', '.join(DTYPES)}")
    return declaration


def buffer_size(declaration: Declaration, rows: int) -> int:
    return sum(_aligned(rows * array.nbytes) for array in declaration.values())


def laid_out(buffer: Any, declaration: Declaration, rows: int) -> Arrays:
    """Views of a buffer that holds `rows` samples of each array, one array after another."""
    views, offset = {}, 0
    for name, array in declaration.items():
        views[name] = np.ndarray((rows, *array.shape), array.dtype, buffer, offset)
        offset += _aligned(rows * array.nbytes)
    return views


def conformed(value: Any, array: Array, what: str) -> NDArray[Any]:
    """A PIL image, tensor, array or number as `array` declares it. `what` starts the message if it does not fit."""
    values = np.asarray(value)
    is_tensor = hasattr(value, "permute")  # so torchvision's, with channels first
    if is_tensor and values.ndim == 3 and array.dtype == "uint8" and array.shape == (*values.shape[1:], len(values)):
        values = values.transpose(1, 2, 0)
    elif values.shape == (1, *array.shape):
        values = values[0]
    is_pixels = values.ndim == 3 and 3 in (values.shape[0], values.shape[2])
    if is_pixels and {values.dtype.name, array.dtype} == {"uint8", "float32"}:
        raise UserError(
            f"{what} is {values.dtype}, but the task declares {array.dtype}. xbench normalises an `image` that is "
            "uint8 (height, width, 3), in training and evaluation alike: declare that, and leave ToDtype, ToTensor "
            "and Normalize out of the transform"
        )
    if values.shape != array.shape:
        fix = "Its axes are in another order" if sorted(values.shape) == sorted(array.shape) else "Crop or resize it"
        raise UserError(f"{what} is shaped {values.shape}, but the task declares {array.shape}. {fix}")
    if values.dtype.kind not in ("biuf" if array.dtype == "float32" else "biu"):
        raise UserError(f"{what} is {values.dtype}, but the task declares {array.dtype}")
    converted = values.astype("int32" if array.dtype == "int64" else array.dtype, order="C", copy=False)
    if array.dtype != "float32" and converted.dtype != values.dtype and (converted != values).any():
        limit = "32 bits" if array.dtype == "int64" else array.dtype
        raise UserError(f"{what} runs from {values.min()} to {values.max()}, which does not fit {limit}")
    return converted


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
