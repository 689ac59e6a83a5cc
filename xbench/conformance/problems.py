"""Saying how a result differs from what it should be."""

from collections.abc import Iterator

import torch
from torch import Tensor

# A check yields what is wrong and goes on. Were it to raise, the other processes would wait in its next collective.
Problems = Iterator[str]


def compare_values(subject: str, got: object, expected: object) -> Problems:
    if got != expected:
        yield f"{subject} is {got!r}, not {expected!r}"


def compare_numbers(subject: str, got: float, expected: float, tolerance: float) -> Problems:
    if not abs(got - expected) <= tolerance:  # also true of NaN
        yield f"{subject} is {got:.7g}, not within {tolerance:.1g} of {expected:.7g}"


def compare_tensors(subject: str, got: Tensor, expected: Tensor, tolerance: float = 0) -> Problems:
    """Compare device, type, shape and values. The tolerance is both absolute and relative."""
    try:
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)
    except AssertionError as error:
        yield f"{subject}: {' '.join(str(error).split())}"
