"""The index of a split whose labels come from a table."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xbench.config.paths import expand_home
from xbench.data.sources.class_map import read_class_map
from xbench.data.sources.index import Entry, Index, in_canonical_order, name_key, natural_key
from xbench.errors import UserError
from xbench.words import counted

MAX_TARGETS = 2**30  # images times classes, as rows of float32
_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,5}")


class Labelled(NamedTuple):
    path: str
    size: int
    value: Any  # a class, a set of classes, or numbers


def index_of_classes(images: Sequence[Labelled], class_map: str | None) -> Index:
    """Whole numbers that a class map does not list count its lines."""
    classes = sorted({image.value for image in images}, key=natural_key)
    named = True
    if class_map is not None and all(map(_WHOLE_NUMBER.fullmatch, classes)):
        named = bool(set(classes) & set(read_class_map(expand_home(class_map))))
    if not named:
        classes = [str(label) for label in range(int(classes[-1]) + 1)]
    label_of = {name: label for label, name in enumerate(classes)}
    entries = (Entry(image.path, label_of[image.value], image.size) for image in images)
    return Index.build(in_canonical_order(entries), classes, {}, named=named)


def index_of_rows(images: Sequence[Labelled], classes: Sequence[str], task: str) -> Index:
    if len(images) * len(classes) > MAX_TARGETS:
        raise UserError(
            f"The table gives {counted(len(images), 'image')} {counted(len(classes), 'label')}; images times labels "
            f"must be at most {MAX_TARGETS:,}. Check data.label_column and data.label_separator."
        )
    images = sorted(images, key=lambda image: name_key(image.path))
    column_of = {name: column for column, name in enumerate(classes)}
    rows = np.zeros((len(images), len(classes)), np.float32)
    for row, image in zip(rows, images, strict=True):
        if task == "regress":
            row[:] = image.value
        else:
            row[[column_of[label] for label in image.value]] = 1
    return Index.build((Entry(image.path, 0, image.size) for image in images), classes, {}, task=task, rows=rows)
