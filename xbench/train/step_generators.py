"""Seeding the global generators within a step, so that a draw which is not keyed still repeats and resumes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.optim import Optimizer

from xbench import keyed
from xbench.data.seeding import restoring_globals, seed_globals
from xbench.device import Backend
from xbench.train.optimizer import seed_own_generators


class StepGenerators:
    def __init__(self, seed: int, backend: Backend, *, shared: bool) -> None:
        """With `shared`, Python and NumPy draw the same in every pass of a step, as if it were one batch."""
        self._seed, self._backend, self._shared = seed, backend, shared
        self.has_drawn = False  # from torch, in a pass. Python's generator may be moved by any library's thread
        self._restoring: Callable[[], AbstractContextManager] = restoring_globals

    @contextmanager
    def restored_once(self) -> Iterator[None]:
        """Put the generators back when the block ends, since doing so after each pass costs 1% of a small step."""
        self._restoring = nullcontext
        try:
            with restoring_globals():
                yield
        finally:
            self._restoring = restoring_globals

    @contextmanager
    def for_pass(self, step: int, slots: range) -> Iterator[None]:
        own = keyed.key(self._seed, f"pass from slot {slots.start}", step)
        with self._restoring():
            seed_globals(keyed.key(self._seed, "every pass", step) if self._shared else own)
            torch.default_generator.manual_seed(own)
            self._backend.seed(own)
            before = self._torch_state()
            yield
            self.has_drawn |= self._torch_state() != before

    def _torch_state(self) -> tuple[bytes, bytes]:
        return torch.get_rng_state().numpy().tobytes(), self._backend.generator_state()

    @contextmanager
    def for_update(self, step: int, optimizer: Optimizer) -> Iterator[None]:
        """The same on all processes, or their weights would drift apart."""
        if type(optimizer).__module__.startswith("torch.optim."):  # none of them draws
            yield
            return
        key = keyed.key(self._seed, "update", step)
        with self._restoring():
            seed_globals(key)
            self._backend.seed(key)
            seed_own_generators(optimizer, key)
            yield
