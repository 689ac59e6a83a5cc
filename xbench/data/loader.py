"""The training and evaluation loaders."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Self

import numpy as np

from xbench.config.preprocessing import require_resolved
from xbench.config.schema import Config
from xbench.data.augment.policy import check_policy
from xbench.data.order import Order
from xbench.data.pool import InLine, Pool
from xbench.data.sources.base import Source
from xbench.data.workloads import Chunk, EvalWorkload, Targets, TrainWorkload, Workload

if TYPE_CHECKING:
    from torch import Tensor

_CHUNK_PIXELS = 48 * 224 * 224  # small enough to stay in the cache, large enough to spread a chunk's fixed cost
_MIN_CHUNK_ROWS = 8


@dataclass(frozen=True)
class Batch:
    """Consecutive slots of one step's global batch."""

    step: int
    images: "Tensor"  # uint8 [n, size, size, 3], already mixed
    labels: "Tensor"
    partner_labels: "Tensor"
    lam: "Tensor"  # the weight of `labels`; `partner_labels` has the rest
    hash: int  # the slices' hashes add up, modulo 2**64, to the global batch's
    unreadable: tuple[str, ...]


@dataclass(frozen=True)
class EvalBatch:
    indices: range
    images: "Tensor"  # uint8 [n, size, size, 3]
    labels: "Tensor"  # -1 for an unreadable image
    unreadable: tuple[str, ...]


class _Loader:
    """Keeps a few batches in the making, each split among the workers."""

    def __init__(self, workload: Workload, size: int, rows: int, prefetch: int, workers: int, pin_memory: bool) -> None:
        self._workload, self._size, self._workers, self._pin_memory = workload, size, workers, pin_memory
        share = max(_MIN_CHUNK_ROWS, math.ceil(rows / max(workers, 1)))
        self._chunk_rows = min(share, math.ceil(_CHUNK_PIXELS / size**2))
        chunks_per_batch = max(1, math.ceil(rows / self._chunk_rows))
        self._ahead = max(prefetch, math.ceil(2 * workers / chunks_per_batch)) if workers else 0
        self._pool: Pool | InLine | None = None

    def __enter__(self) -> Self:
        chunk_bytes = self._chunk_rows * self._size**2 * 3
        self._pool = Pool(self._workload, self._workers, chunk_bytes) if self._workers else InLine(self._workload)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None

    def _tensor(self, values: np.ndarray) -> "Tensor":
        import torch  # not at the top: workers import this package, and never need torch

        tensor = torch.from_numpy(values)
        return tensor.pin_memory() if self._pin_memory else tensor

    def _submit(self, chunks: list[Chunk]) -> tuple["Tensor", list[Callable[[], Targets]]]:
        import torch

        if self._pool is None:
            raise RuntimeError("Iterate over a loader inside its `with` block.")
        shape = (sum(len(chunk.rows) for chunk in chunks), self._size, self._size, 3)
        if self._pin_memory:  # the pool's threads fill it, so pinning costs no further copy
            images = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        else:  # NumPy asks for huge pages, which fault far less often
            images = torch.from_numpy(np.empty(shape, np.uint8))
        pieces = np.split(images.numpy(), np.cumsum([len(chunk.rows) for chunk in chunks[:-1]], dtype=np.int64))
        return images, [self._pool.submit(chunk, piece) for chunk, piece in zip(chunks, pieces, strict=True)]

    def _render(self, batches: Iterable[list[Chunk]]) -> Iterator[tuple["Tensor", Targets]]:
        submitted = map(self._submit, batches)
        pending = deque(islice(submitted, self._ahead))
        while True:
            pending.extend(islice(submitted, 1))
            if not pending:
                return
            images, results = pending.popleft()
            labels, partner_labels, lam, hashes, unreadable = zip(*(result() for result in results), strict=True)
            joined = np.concatenate(labels), np.concatenate(partner_labels), np.concatenate(lam)
            yield images, Targets(*joined, sum(hashes) % 2**64, list(dict.fromkeys(chain(*unreadable))))


class TrainLoader(_Loader):
    """Yields the `slots` of each of `steps`, which count optimiser steps from 0 and run on across epochs."""

    def __init__(
        self, config: Config, source: Source, steps: range, slots: range, *, workers: int, pin_memory: bool = False
    ) -> None:
        check_policy(config.augment)
        if slots.step != 1 or not 0 <= slots.start < slots.stop <= config.train.global_batch:
            raise ValueError(f"{slots} is not a run of slots in a global batch of {config.train.global_batch}.")
        config = require_resolved(config)
        size = config.data.image_size
        super().__init__(TrainWorkload(config, source), size, len(slots), config.data.prefetch, workers, pin_memory)
        self._order = Order(config.seed, len(source), config.train.global_batch, config.augment.repeats)
        self._chunk_rows += -self._chunk_rows % self._order.block
        self._steps, self._slots = steps, slots

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Batch]:
        for step, (images, targets) in zip(self._steps, self._render(map(self._chunks, self._steps)), strict=True):
            labels, partner_labels, lam = (self._tensor(values) for values in targets[:3])
            yield Batch(step, images, labels, partner_labels, lam, targets.hash, tuple(targets.unreadable))

    def _chunks(self, step: int) -> list[Chunk]:
        return [Chunk(step, rows) for rows in self._order.cut(step, self._slots, self._chunk_rows)]


class EvalLoader(_Loader):
    """Yields `indices` in order, as often as it is iterated over."""

    def __init__(
        self, config: Config, source: Source, indices: range, batch_size: int, *, workers: int, pin_memory: bool = False
    ) -> None:
        config = require_resolved(config)
        size = config.data.eval_size
        workers = min(workers, math.ceil(len(indices) / _MIN_CHUNK_ROWS))
        super().__init__(EvalWorkload(config.data, source), size, batch_size, config.data.prefetch, workers, pin_memory)
        self._batches = _pieces(indices, batch_size)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[EvalBatch]:
        chunks = ([Chunk(0, rows) for rows in _pieces(batch, self._chunk_rows)] for batch in self._batches)
        for indices, (images, targets) in zip(self._batches, self._render(chunks), strict=True):
            yield EvalBatch(indices, images, self._tensor(targets.labels), tuple(targets.unreadable))


def _pieces(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
