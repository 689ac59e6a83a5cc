"""Tracing the steps of `run.profile`."""

from contextlib import ExitStack

from xbench.device import Backend
from xbench.train.observers.observer import Observer, Start


class Profiler(Observer):
    def __init__(self, first_and_last: list[int], backend: Backend) -> None:
        self._first, self._last = first_and_last
        self._backend, self._trace = backend, ExitStack()

    def on_start(self, start: Start) -> None:
        self._folder = start.dir / "profile"

    def before_step(self, step: int) -> None:
        if step == self._first:
            self._folder.mkdir(exist_ok=True)
            self._trace.enter_context(self._backend.profile(self._folder))
        elif step == self._last + 1:
            self._trace.close()

    def on_end(self, status: str) -> None:
        self._trace.close()
