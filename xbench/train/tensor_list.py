"""Arithmetic on many tensors at once."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


class TensorList:
    """Each operator applies to all the tensors in one call, which on a GPU is a few kernels and not one a tensor."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    def __add__(self, other: "TensorList | float") -> "TensorList":
        return TensorList(torch._foreach_add(self._tensors, _operand(other)))

    def __sub__(self, other: "TensorList") -> "TensorList":
        return TensorList(torch._foreach_sub(self._tensors, other._tensors))

    def __mul__(self, other: "TensorList | Tensor | float") -> "TensorList":
        return TensorList(torch._foreach_mul(self._tensors, _operand(other)))

    def __truediv__(self, other: "TensorList | Tensor | float") -> "TensorList":
        return TensorList(torch._foreach_div(self._tensors, _operand(other)))

    def sqrt(self) -> "TensorList":
        return TensorList(torch._foreach_sqrt(self._tensors))

    def norms(self) -> Tensor:
        """Each tensor's Euclidean norm."""
        return torch.stack(torch._foreach_norm(self._tensors))

    def towards(self, ends: "TensorList", share: Tensor | float) -> "TensorList":
        return self + (ends - self) * share


def _operand(value: TensorList | Tensor | float) -> Any:
    return list(value) if isinstance(value, TensorList) else value
