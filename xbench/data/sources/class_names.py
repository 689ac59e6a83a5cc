"""Matching a split's own classes to the list that is in force."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from xbench.errors import UserError
from xbench.words import first_few

_DESCRIBED_SYNSET = re.compile(r"(n[0-9]{8})[\s,;:]+(.+)")  # a line of ImageNet's LOC_synset_mapping.txt
_KEPT_APART = re.compile(r"(.+) \(label [0-9]+\)")


def kept_apart(names: Sequence[str]) -> tuple[str, ...]:
    """Classes that share a name get their label after it, as in `crane (label 134)`."""
    while shared := {name for name, count in Counter(names).items() if count > 1}:
        names = [f"{name} (label {label})" if name in shared else name for label, name in enumerate(names)]
    return tuple(names)


def possible_labels(names: Sequence[str], classes: Sequence[str]) -> list[list[int]]:
    """For each name, the labels among `classes` that it may mean: none if it is unknown, several if it is ambiguous."""
    distinct = kept_apart(classes)
    exact = {name: [label] for label, name in enumerate(distinct)}
    by_short_name = defaultdict(list)
    for label, name in enumerate(distinct):
        for short_name in _short_names(name):
            by_short_name[short_name].append(label)

    def labels_of(name: str) -> list[int]:
        described = _DESCRIBED_SYNSET.fullmatch(name)
        of_its_synset = exact.get(described[1], []) if described else []
        return exact.get(name) or by_short_name.get(name) or of_its_synset

    return list(map(labels_of, names))


def _short_names(name: str) -> set[str]:
    """What else a folder of this class may be called."""
    plain = apart[1] if (apart := _KEPT_APART.fullmatch(name)) else name
    described = _DESCRIBED_SYNSET.fullmatch(plain)
    return {plain, *(described.groups() if described else ())}


def relabelling(where: str, stored: Sequence[str], classes: Sequence[str], named: bool) -> NDArray[np.int64]:
    """For each of the `stored` classes, its label among `classes`."""
    if not named:  # bare numbers are positions in whichever class list is in force
        if len(stored) > len(classes):
            raise UserError(f"{where} has labels up to {len(stored) - 1}, but only {len(classes)} classes are named.")
        return np.arange(len(stored))
    if _is_start_of(stored, classes):
        return np.arange(len(stored))
    possible = possible_labels(stored, classes)
    if unknown := [name for name, labels in zip(stored, possible, strict=True) if not labels]:
        close = difflib.get_close_matches(unknown[0], classes, 1, cutoff=0.8)
        raise UserError(
            f"{where} has {len(unknown)} unknown class(es): {first_few(unknown)}. The {len(classes)} known classes "
            f"({first_few(classes)}) come from the training split, the checkpoint or data.class_map. "
            + (f"The nearest to {unknown[0]!r} is {close[0]!r}. " if close else "")
            + "Rename or remove the unknown ones, or list them in data.class_map."
        )
    _check_one_to_one(where, stored, possible, kept_apart(classes))
    return np.array([label for (label,) in possible], np.int64)


def _is_start_of(stored: Sequence[str], classes: Sequence[str]) -> bool:
    """In a list that is the same, even classes of one name are told apart, by their place."""
    if tuple(stored) != tuple(classes[: len(stored)]):
        return kept_apart(stored) == tuple(classes)
    return not set(stored) & set(classes[len(stored) :])


def _check_one_to_one(where: str, stored: Sequence[str], possible: list[list[int]], classes: Sequence[str]) -> None:
    taken_by: dict[int, str] = {}
    for name, labels in zip(stored, possible, strict=True):
        if len(labels) > 1:
            raise UserError(
                f"{where} has the class {name!r}, which could be any of {first_few([classes[i] for i in labels])} "
                "among the classes of the training split, the checkpoint or data.class_map. Rename it to the one "
                "that it is, or give each of them a name of its own in data.class_map."
            )
        if labels[0] in taken_by:
            raise UserError(
                f"{where} has the classes {taken_by[labels[0]]!r} and {name!r}, which both mean "
                f"{classes[labels[0]]!r}. Merge them, or give each a line of its own in data.class_map."
            )
        taken_by[labels[0]] = name
