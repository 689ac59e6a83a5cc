"""Telling a run's observers what happens, so that none of them can harm it."""

import sys
import traceback
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from xbench.errors import RunError, UserError, XbenchError, reason_of
from xbench.train.observers.observer import Observer, Start


def checked_observers(observers: Any) -> list[Observer]:
    listed = list(observers) if isinstance(observers, Iterable) else [observers]
    for observer in listed:
        if not isinstance(observer, Observer):
            raise UserError(f"an observer must be an instance of a subclass of xbench.Observer, not {observer!r}")
    return listed


class Audience:
    """Only on rank 0 does it hold any observers. The loop shares a request to stop with the other ranks."""

    def __init__(self, observers: Iterable[Observer]) -> None:
        self._waiting, self._observers = list(observers), list[Observer]()
        self.stopped_by: str | None = None
        self.failures: list[str] = []

    def start(self, start: Start) -> None:
        """Nothing is at stake yet, so here a failure ends the run."""
        for observer in self._waiting:
            try:
                self._hear(observer, observer.on_start(deepcopy(start)))
            except XbenchError:
                raise
            except (Exception, SystemExit) as error:
                raise RunError(f"{_failure(observer, 'on_start', error)}\n{traceback.format_exc()}") from error
            self._observers.append(observer)

    def tell(self, event: str, *values: Any) -> None:
        """Call each observer's method of that name, with its own copy of the values."""
        for observer in list(self._observers):
            try:
                answer = getattr(observer, event)(*deepcopy(values))
                if event not in ("before_step", "on_end"):
                    self._hear(observer, answer)
            except (Exception, SystemExit) as error:
                self._observers.remove(observer)
                self.failures.append(_failure(observer, event, error))
                traceback.print_exc()
                print(f"warning: {self.failures[-1]}. The run goes on without it", file=sys.stderr)

    def listens_to(self, event: str) -> bool:
        return any(getattr(type(observer), event) is not getattr(Observer, event) for observer in self._observers)

    def _hear(self, observer: Observer, wants_to_stop: Any) -> None:
        if wants_to_stop and not self.stopped_by:
            self.stopped_by = type(observer).__name__


def _failure(observer: Observer, event: str, error: BaseException) -> str:
    return f"the observer {type(observer).__name__} failed in {event}: {reason_of(error)}"
