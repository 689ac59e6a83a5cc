"""The global generators of Python, NumPy and torch: seeding them for a while, and seeing who uses them."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from xbench.data.seeding import restoring_globals, seed_globals

HOST_GENERATORS = "Python's or NumPy's generator"


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Afterwards they are as they were."""
    with restoring_globals():
        seed_globals(key)
        yield


def host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class DrawWatch(TorchDispatchMode):
    """`seen` maps each source of randomness that the code inside uses to what `where` said at its first use."""

    def __init__(self, where: Callable[[], str] = str) -> None:
        super().__init__()
        self.seen: dict[str, str] = {}
        self._where, self._host = where, host_random_state()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = func.overloadpacket.__name__
        # These two carry the tag even when they draw nothing. The CPU's fused attention is only chosen then.
        idle = "scaled_dot_product" in name or (name.startswith("rrelu") and True not in args[4:])
        if torch.Tag.nondeterministic_seeded in func.tags and not idle:
            self.seen.setdefault(name, self._where())
        return func(*args, **(kwargs or {}))

    def look_at_the_host(self) -> None:
        if HOST_GENERATORS not in self.seen and host_random_state() != self._host:
            self.seen[HOST_GENERATORS] = self._where()


@contextmanager
def watching_draws(where: Callable[[], str] = str) -> Iterator[DrawWatch]:
    """The generators start from a fixed seed, so a trial goes the same way each time."""
    with seeded(0), DrawWatch(where) as watch:
        yield watch
        watch.look_at_the_host()
