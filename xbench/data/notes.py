"""What to tell a user about the data: how it was read, and what would make its scores mislead."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from xbench.data.overlap import MOST_READS, overlap_notes
from xbench.data.sources.base import Source
from xbench.data.sources.index import IndexedSource
from xbench.data.sources.items import ItemSource
from xbench.words import counted, first_few

_IMBALANCE = 10  # the largest class over the smallest
_MANY_CLASSES = 10
_NUMBER = re.compile(r"[-+]?[0-9]*[.,][0-9]+")


def data_notes(train: Source, val: Source | None, most_reads: float = MOST_READS) -> list[str]:
    """`most_reads` limits the search for files that are in both splits."""
    as_read = dict.fromkeys((*train.notes, *(val.notes if val else ())))
    return [*as_read, *_class_notes(train), *overlap_notes(train, val, most_reads)]


def _class_notes(source: Source) -> Iterator[str]:
    """Signs that the labels were not read as they were meant."""
    if isinstance(source, IndexedSource) and source.index.task == "multilabel":
        everywhere = [source.classes[label] for label in np.flatnonzero(source.targets.all(0)).tolist()]
        if everywhere:
            yield f"warning: every training image has the label {first_few(everywhere)}, so its score says nothing"
    if not _has_one_class_an_image(source):
        return
    counts = np.bincount(source.labels)
    present = [source.classes[label] for label in np.flatnonzero(counts).tolist()]
    if len(present) == 1:
        yield (
            f"warning: all training images are of a single class, {present[0]!r}, so the accuracy says nothing. "
            "data.root must hold a folder for each class, or data.labels must name a table of labels"
        )
    if len(present) >= _MANY_CLASSES and np.count_nonzero(counts == 1) > 0.9 * len(source):
        yield f"warning: nearly every training image is a class of its own, such as {present[0]!r}; check the labels"
    if alike := _spelt_alike(present):
        yield f"warning: {first_few(alike)} are different classes, although they look like one"
    if sum(bool(_NUMBER.fullmatch(name)) for name in present) > len(present) / 2:
        yield f"warning: numbers such as {first_few(present)} are taken as classes; for values, set train.task=regress"
    elif combined := _combinations(present):
        yield f"warning: {first_few(combined)} count as classes; for several labels an image, set train.task=multilabel"


def imbalance_notes(source: Source) -> Iterator[str]:
    if not _has_one_class_an_image(source):
        return
    counts = np.bincount(source.labels)
    largest, smallest = int(counts.argmax()), int(np.where(counts, counts, len(source)).argmin())
    if counts[largest] >= _IMBALANCE * counts[smallest]:
        yield (
            f"warning: the classes are strongly imbalanced: {source.classes[largest]!r} has "
            f"{counted(counts[largest], 'training image')}, and {source.classes[smallest]!r} has {counts[smallest]:,}. "
            "Consider train.sampling=balanced or train.class_weights=balanced, and train.best_by=mean_per_class"
        )


def _has_one_class_an_image(source: Source) -> bool:
    return not isinstance(source, ItemSource) and not source.target_array.shape


def _spelt_alike(names: list[str]) -> list[str]:
    """Single letters are left alone: `a` and `A` are classes of many a data set."""
    groups = defaultdict(list)
    for name in names:
        groups[" ".join(re.sub(r"^([0-9]+)\.0$", r"\1", name).casefold().split())].append(name)
    alike = (group for key, group in groups.items() if len(group) > 1 and (len(key) > 1 or key.isdigit()))
    return next(alike, [])


def _combinations(names: list[str]) -> list[str]:
    known, parts = set(names), {name: re.split(r"\s*[;|,]\s*|\s+", name) for name in names}
    return [name for name in names if len(parts[name]) > 1 and known.issuperset(parts[name])]
