"""A user's data set whose items hold the arrays that a task declares."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from xbench.data.arrays import Declaration
from xbench.data.failures import Unreadable
from xbench.data.sources.dataset import UserSource, check_map_style, class_names
from xbench.data.stand_ins import load_sample
from xbench.fingerprint.arrays import describe_values

_FINGERPRINTED_ITEMS = 8


class ItemSource(UserSource):
    """Its items have no labels that xbench knows of."""

    def __init__(self, dataset: Any, declare: Callable[[int], Declaration]) -> None:
        """`declare` gives the arrays for an image size."""
        check_map_style(dataset)
        self._dataset, self.declare, self.listed = dataset, declare, np.zeros(len(dataset), np.uint8)
        super().__init__("The data set", class_names(dataset), None, named=False)

    def read(self, index: int) -> Any:
        return self._dataset[index]

    @cached_property
    def fingerprint(self) -> str:
        """Of the length, the classes, and the numbers in a few items. Text may be a path, and so is left out."""
        with self.reading():
            indices = np.linspace(0, len(self) - 1, _FINGERPRINTED_ITEMS).astype(int).tolist()
            arrays = [array.ravel() for index in indices for array in self._arrays(index)]
        by_kind = ([np.empty(0, int), *(a for a in arrays if a.dtype.kind in kinds)] for kinds in ("biu", "f"))
        values = [describe_values(np.concatenate(group)) for group in by_kind]
        return xxhash.xxh3_64_hexdigest(ascii((len(self), self.classes, values)).encode())

    def _arrays(self, index: int) -> Iterator[NDArray[Any]]:
        with suppress(Unreadable):
            item = load_sample(self, index, partial(self.read_keyed, key=0), 0)
            for part in item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else ():
                with suppress(ValueError):  # lists of different lengths
                    yield np.asarray(part)
