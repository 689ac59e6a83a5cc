"""Which image fills which slot of which step."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xbench import keyed
from xbench.config.batching import steps_per_epoch
from xbench.config.schema import Config
from xbench.data.sources.base import Source

_ROUNDS = 8


def permute(positions: NDArray[np.int64], count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Where a keyed permutation of `range(count)` sends `positions`.

    A Feistel network shuffles a square just larger than `count`, and is applied again to whatever lands
    outside. No table is built, so an epoch starts at no cost whatever the size of the data set.
    """
    side = np.uint64(max(4, math.isqrt(count - 1) + 1))
    keys = keyed.bits(seed, "order", epoch, [0], _ROUNDS)[0]
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], side)
        for key in keys:
            left, right = right, (left + keyed.mix(right + key) % side) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


@dataclass(frozen=True)
class Order:
    """An epoch is a stream of blocks. With three repeats, a block is two images laid out as A B A B A B.

    Neighbours are therefore always different images, and an image's repeats are close together.
    """

    seed: int
    images: int
    global_batch: int
    repeats: int

    @property
    def block(self) -> int:
        return 2 * self.repeats

    def locate(self, step: int) -> tuple[int, int]:
        """The step's epoch, and the position of its first slot in that epoch's stream."""
        epoch, step_in_epoch = divmod(step, steps_per_epoch(self.images, self.global_batch))
        return epoch, step_in_epoch * self.global_batch

    def indices(self, step: int, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        epoch, start = self.locate(step)
        positions = start + slots
        drawn = positions // self.block * 2 + positions % 2
        return permute(drawn % self.images, self.images, self.seed, epoch)

    def partners(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """Slots 2p and 2p + 1 mix with each other. The last of an odd batch borrows the one before it."""
        partners = slots ^ 1
        return np.where(partners < self.global_batch, partners, np.maximum(slots - 1, 0))

    def cut(self, step: int, slots: range, size: int) -> list[range]:
        """Pieces of up to `size` slots, a multiple of `block`, that end where blocks end: no image is decoded twice."""
        first = slots.start - (self.locate(step)[1] + slots.start) % self.block
        return [range(max(at, slots.start), min(at + size, slots.stop)) for at in range(first, slots.stop, size)]


@dataclass(frozen=True)
class BalancedOrder(Order):
    """An epoch is as long as ever, but its places are dealt to the classes in turn.

    A class fills its places from a shuffle of its images, and a small class goes round it several times.
    """

    members: list[NDArray[np.intp]]  # the images of each class that has any

    def indices(self, step: int, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        epoch = self.locate(step)[0]
        turns, classes = np.divmod(super().indices(step, slots), len(self.members))
        chosen = np.empty_like(turns)
        for number in np.unique(classes).tolist():
            members, ours = self.members[number], classes == number
            shuffle = keyed.key(self.seed, "balanced", number)
            chosen[ours] = members[permute(turns[ours] % len(members), len(members), shuffle, epoch)]
        return chosen


def order_of(config: Config, source: Source) -> Order:
    settings = config.seed, len(source), config.train.global_batch, config.augment.repeats
    if config.train.sampling == "shuffle":
        return Order(*settings)
    labels = source.labels
    by_class = np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
    return BalancedOrder(*settings, [members for members in by_class if len(members)])
