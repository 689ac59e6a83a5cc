"""Matching a split's own classes to the list that is in force."""

import difflib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from xbench.errors import UserError
from xbench.words import first_few


def relabelling(where: str, stored: Sequence[str], classes: Sequence[str], named: bool) -> NDArray[np.int64]:
    """For each of the `stored` classes, its label among `classes`."""
    if not named:  # bare numbers are positions in whichever class list is in force
        if len(stored) > len(classes):
            raise UserError(f"{where} has labels up to {len(stored) - 1}, but only {len(classes)} classes are named.")
        return np.arange(len(stored))
    labels = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in stored if name not in labels]:
        close = difflib.get_close_matches(unknown[0], classes, 1, cutoff=0.8)
        raise UserError(
            f"{where} has {len(unknown)} unknown class(es): {first_few(unknown)}. The {len(classes)} known classes "
            f"({first_few(classes)}) come from the training split, the checkpoint or data.class_map. "
            + (f"The nearest to {unknown[0]!r} is {close[0]!r}. " if close else "")
            + "Rename or remove the unknown ones, or list them in data.class_map."
        )
    return np.array([labels[name] for name in stored], np.int64)
