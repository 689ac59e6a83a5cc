"""Making samples of the arrays that a task declares, from a data set's items."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import xxhash

from xbench.config.schema import Config
from xbench.data.arrays import Arrays, Declaration, conformed
from xbench.data.order import order_of
from xbench.data.seeding import as_in_a_worker, sample_keys
from xbench.data.sources.items import ItemSource
from xbench.data.stand_ins import load_or_stand_in
from xbench.data.transform import KeyedTransform
from xbench.data.workloads import Chunk, Rendered
from xbench.errors import UserError


class TrainItemRenderer:
    def __init__(
        self, config: Config, source: ItemSource, declaration: Declaration, transform: Callable[..., Any] | None
    ) -> None:
        self._seed, self._source, self._declaration = config.seed, source, declaration
        self._retry_seconds = config.run.retry_seconds
        self._order, self._transform = order_of(config, source), KeyedTransform(transform) if transform else None

    def __call__(self, chunk: Chunk, out: Arrays) -> Rendered:
        slots, unreadable, total = np.array(chunk.rows), dict[int, str](), 0
        indices, keys = self._order.indices(chunk.step, slots).tolist(), sample_keys(self._seed, chunk.step, slots)
        with as_in_a_worker():
            for row, (slot, index, key) in enumerate(zip(chunk.rows, indices, keys, strict=True)):
                load = partial(self._source.read_keyed, key=key)
                used, item = load_or_stand_in(self._source, index, load, self._seed, self._retry_seconds, unreadable)
                what = f"training {self._source.name(used)}"
                if self._transform:
                    item = self._transform.on_item(item, key, list(self._declaration))
                    what += " after the transform"
                _store(item, self._declaration, out, row, what)
                total += xxhash.xxh3_64_intdigest(b"".join(array[row].tobytes() for array in out.values()), seed=slot)
        return Rendered(total, unreadable)


def store_eval_item(source: ItemSource, declaration: Declaration, index: int, out: Arrays, row: int) -> None:
    _store(source.read_keyed(index, 0), declaration, out, row, f"validation {source.name(index)}")


def _store(item: Any, declaration: Declaration, out: Arrays, row: int, what: str) -> None:
    if isinstance(item, tuple | list) and len(item) == len(declaration):
        item = dict(zip(declaration, item, strict=True))
    if not isinstance(item, Mapping) or declaration.keys() - item.keys():
        held = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        held = f" with the keys {', '.join(map(str, item))}" if isinstance(item, Mapping) else held
        raise UserError(
            f"{what} is a {type(item).__name__}{held}, but the task declares {', '.join(declaration)}. "
            f"Give a mapping with those keys, or a tuple of {len(declaration)} in that order"
        )
    for name, array in declaration.items():
        out[name][row] = conformed(item[name], array, f"{name!r} of {what}")
