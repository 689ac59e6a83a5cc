"""Holding out a share of each class for evaluation, by the images' names alone."""

import posixpath
import unicodedata

import numpy as np
import xxhash
from numpy.typing import NDArray

from xbench.data.sources.index import IndexedSource


def held_out(source: IndexedSource, fraction: float) -> NDArray[np.bool_]:
    """Within each class, the images whose names hash lowest: at least one, but never the last."""
    strata = _strata(source)
    ranks = np.fromiter((_rank(source.name(index)) for index in range(len(source))), np.uint64, len(source))
    order = np.lexsort((ranks, strata))
    counts = np.bincount(strata)
    wanted = np.minimum(np.maximum(np.floor(fraction * counts + 0.5), 1), counts - 1)
    place_in_class = np.arange(len(source)) - (counts.cumsum() - counts)[strata[order]]
    held = np.empty(len(source), bool)
    held[order] = place_in_class < wanted[strata[order]]
    return held


def _rank(path: str) -> int:
    """Of the file's own name, so that folders, a table and a pack agree. Stored runs depend on it."""
    stem = posixpath.splitext(posixpath.basename(path))[0]
    return xxhash.xxh3_64_intdigest(unicodedata.normalize("NFC", stem).encode(errors="surrogateescape"))


def _strata(source: IndexedSource) -> NDArray[np.integer]:
    """An image with several labels counts for its rarest. Numbers have no classes."""
    index = source.index
    if index.rows is None or index.task == "regress":
        return index.labels
    by_rarity = index.rows.sum(0, np.float64).argsort(kind="stable")
    flags = (index.rows > 0)[:, by_rarity]
    return np.where(flags.any(1), flags.argmax(1), len(by_rarity))
