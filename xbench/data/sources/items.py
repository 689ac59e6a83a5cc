"""A user's data set whose items hold the arrays that a task declares."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from xbench.data.arrays import Declaration
from xbench.data.sources.base import Source, StoredImage
from xbench.data.sources.dataset import check_map_style, class_names

_FINGERPRINTED_ITEMS = 8


class ItemSource(Source):
    """Its items have no labels that xbench knows of."""

    portable = False

    def __init__(self, dataset: Any, declare: Callable[[int], Declaration]) -> None:
        """`declare` gives the arrays for an image size."""
        check_map_style(dataset)
        self._dataset, self.declare, self._labels = dataset, declare, np.zeros(len(dataset), np.uint8)
        super().__init__("The data set", class_names(dataset), None, named=False)

    @property
    def stored_labels(self) -> NDArray[np.integer]:
        return self._labels

    def name(self, index: int) -> str:
        return f"item {index}"

    def read(self, index: int) -> StoredImage:
        return self._dataset[index]

    def item(self, index: int, key: int) -> Any:
        """`read`, with whatever the data set draws from the global generators decided by `key`."""
        from xbench.data.seeding import seed_globals  # imports torch

        seed_globals(~key)  # not the transform's own, or both would draw the same numbers
        return self.read(index)

    @cached_property
    def fingerprint(self) -> str:
        """Of the length, and the integer arrays of a few items. Floats may be rounded differently on another CPU."""
        from xbench.data.seeding import as_in_a_worker

        digest = xxhash.xxh3_64(ascii((len(self), self.classes)).encode())
        for index in np.linspace(0, len(self) - 1, _FINGERPRINTED_ITEMS).astype(int).tolist():
            with as_in_a_worker(), suppress(OSError):
                item = self.item(index, 0)
                parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else ()
                arrays = (np.asarray(part) for part in parts if not isinstance(part, list | tuple))
                digest.update(b"".join(array.tobytes() for array in arrays if array.dtype.kind in "biu"))
        return digest.hexdigest()
