"""Running a user's code so that its randomness is a function of a key."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike

from xbench import keyed


def sample_keys(seed: int, step: int, slots: ArrayLike) -> list[int]:
    return keyed.bits(seed, "transform", step, slots, 1)[:, 0].tolist()


def seed_globals(key: int) -> None:
    """Each generator gets a seed of its own: all three are Mersenne Twisters, and would draw the same numbers."""
    random.seed(keyed.key(key, "python"))
    np.random.seed(divmod(keyed.key(key, "numpy"), 2**32))
    torch.default_generator.manual_seed(keyed.key(key, "torch"))


@contextmanager
def restoring_globals() -> Iterator[None]:
    """Afterwards the global generators are as they were."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


@contextmanager
def as_in_a_worker() -> Iterator[None]:
    """torch has one thread, since its sums follow the count; and the global generators are put back afterwards."""
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        with restoring_globals():
            yield
    finally:
        torch.set_num_threads(threads)
