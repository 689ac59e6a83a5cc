"""Noticing validation images that are also training images, as after a link to the data root."""

import heapq
import posixpath
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from xbench.data.sources.base import Source
from xbench.data.sources.dataset import DatasetSource
from xbench.data.sources.index import Index, IndexedSource

_COMPARED_FILES = 32
_NAMESAKES_RANKED = 2_000  # there are many if every class numbers its files alike, and all have one size
_NAMESAKES_READ = 3
_NAME_BYTES = 12  # from the end
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def overlap_notes(train: Source, val: Source | None) -> list[str]:
    """A warning if the splits share images: files of one name, size and content. It reads only a few of them."""
    if isinstance(train, DatasetSource) and isinstance(val, DatasetSource) and train.dataset is val.dataset:
        return ["warning: train_set and val_set are one data set, so the scores are on training images"]
    if not (isinstance(train, IndexedSource) and isinstance(val, IndexedSource)):
        return []
    train_keys, val_keys = _keys(train.index), _keys(val.index)
    ordered = np.sort(train_keys)  # np.isin takes many times as long
    suspects = np.flatnonzero(ordered.take(ordered.searchsorted(val_keys), mode="clip") == val_keys)
    compared = suspects[:: max(1, -(-len(suspects) // _COMPARED_FILES))].tolist()
    twins = {index: _twin(train, val, index, np.flatnonzero(train_keys == val_keys[index])) for index in compared}
    shared = [(index, twin) for index, twin in twins.items() if twin is not None]
    if not shared:
        return []
    count = round(len(suspects) * len(shared) / len(compared))
    about = "" if len(compared) == len(suspects) else "about "
    index, twin = shared[0]
    return [
        f"warning: {about}{count:,} of the {len(val):,} validation images are also trained on, so the scores will be "
        f"too high. For one, {val.name(index)} is the training image {twin}. Look for a link or a copy that leads "
        "from one split into the other, and check data.train_split and data.val_split"
    ]


def _keys(index: Index) -> NDArray[np.uint64]:
    """A hash of each image's size and the end of its file name, without a Python loop over the images."""
    keys, lengths = index.sizes.astype(np.uint64), np.diff(index.name_ends, prepend=0)
    in_file_name = np.ones(len(index), bool)
    for back in range(1, _NAME_BYTES + 1):
        letters = index.name_bytes.take(index.name_ends - back, mode="clip")
        in_file_name &= (lengths >= back) & (letters != ord("/"))
        keys *= _MULTIPLIER
        keys += letters * in_file_name
    return keys


def _twin(train: Source, val: Source, index: int, namesakes: NDArray[np.intp]) -> str | None:
    """The name of the training image with the same bytes, among the namesakes whose paths end most alike."""
    backwards = val.name(index)[::-1]

    def likeness(other: int) -> int:
        return len(posixpath.commonprefix([train.name(other)[::-1], backwards]))

    likeliest = heapq.nlargest(_NAMESAKES_READ, namesakes[:_NAMESAKES_RANKED].tolist(), likeness)
    with suppress(OSError):  # a note is not worth a wait; the loader deals with failed reads
        content = val.read(index)
        return next((train.name(other) for other in likeliest if train.read(other) == content), None)
    return None
