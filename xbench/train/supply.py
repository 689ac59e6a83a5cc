"""Batches for processes that move in step: none starts on its batch until all have theirs.

A process that failed to read its batch could not leave the others inside the step's all-reduce. So each holds one
batch in advance, and says in a vote whether it has it. If one has not, all wait together, or all stop together.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from xbench.data.pipeline import Pipeline
from xbench.device.world import World
from xbench.errors import ReadFailed, RunError, XbenchError, reason_of
from xbench.retry import retried

B = TypeVar("B")

_LOOK_SECONDS = 1.0  # how long a process waits for its workers before it tells the others
_SAVE_AFTER_SECONDS = 1.0  # of failing reads
_STALLED_SECONDS = 30.0  # without an answer, as from a hard NFS mount whose server is away
_SLOW_SECONDS = 5.0  # until then, a signal waits for a batch that is merely slow
_REMINDER_SECONDS = 30.0


class Interrupted(Exception):
    """A signal came while the processes were waiting for data, or evaluating."""


@dataclass(frozen=True)
class Waiting:
    """What to do during a wait. Every process calls `save` and `before_stopping` at the same point."""

    say: Callable[[str], None]
    is_signalled: Callable[[], bool] = lambda: False
    save: Callable[[], None] = lambda: None
    before_stopping: Callable[[], None] = lambda: None


class _Report(NamedTuple):
    """One process's part in a round of waiting."""

    is_slow: bool
    error: XbenchError | None
    is_signalled: bool
    waited: float


class _NotYet(Exception):
    """A read has failed, and is to be tried again after a pause."""


class _GiveUp(Exception):
    """Every process stops, for the error that this holds."""


class Supply(Generic[B]):
    def __init__(self, pipeline: Pipeline[B], count: int, world: World, retry_seconds: float, waiting: Waiting) -> None:
        """Every process takes `count` times. One whose pipeline has fewer batches then gets None."""
        self._pipeline, self._left, self._world = pipeline, count, world
        self._retry_seconds, self._waiting = retry_seconds, waiting
        self._held: B | None = None
        self._error: Exception | None = None
        self._is_slow = False
        if count:
            self._fetch()

    @property
    def lacks_next(self) -> bool:
        """If so on any process, all must call `wait` before they next `take`."""
        return self._is_slow or self._error is not None

    def take(self) -> B | None:
        batch, self._held = self._held, None
        self._left -= 1
        if self._left:
            self._fetch()
        return batch

    def __iter__(self) -> Iterator[B | None]:
        """For a caller that has no vote of its own for `lacks_next` to go in. Raises `Interrupted` after a signal."""
        (lacking,), signalled = self._world.maximum(self.lacks_next), 0
        while self._left:
            if signalled:
                raise Interrupted
            if lacking:
                self.wait()
            batch = self.take()
            vote = self._world.vote(self.lacks_next, self._waiting.is_signalled())
            yield batch
            lacking, signalled = vote()

    def wait(self) -> None:
        """Return once every process has its next batch. Otherwise all raise: the cause, or `Interrupted`."""
        wait = _Wait(self._waiting, self._retry_seconds)

        def until_a_read_fails() -> None:
            while not wait.is_over(self._world.gather(self._report(wait))):
                pass

        try:
            retried(until_a_read_fails, math.inf, _NotYet)  # the deadline is one that all agree on
            return
        except _GiveUp as verdict:
            (cause,) = verdict.args
        self._waiting.before_stopping()
        if self._error is not None and not isinstance(self._error, ReadFailed):
            raise self._error  # which has its type and its traceback
        raise cause

    def _report(self, wait: "_Wait") -> _Report:
        if self.lacks_next and wait.rounds:  # the first round tells of what has already gone wrong
            self._fetch()
        error = self._error
        if error is not None and not isinstance(error, XbenchError):
            error = RunError(f"rank {self._world.rank} could not make its batch: {reason_of(error)}")
        return _Report(self._is_slow, error, self._waiting.is_signalled(), time.monotonic() - wait.began)

    def _fetch(self) -> None:
        self._error, self._is_slow = None, False
        try:
            self._held = self._pipeline.take(_LOOK_SECONDS)
        except TimeoutError:
            self._is_slow = True
        except Exception as error:
            self._error = error


class _Wait:
    """Decides from the reports alone, so that every process decides the same."""

    def __init__(self, waiting: Waiting, retry_seconds: float) -> None:
        self._waiting, self._retry_seconds = waiting, retry_seconds
        self.began, self.rounds = time.monotonic(), 0
        self._failing_since: float | None = None
        self._said_at: float | None = None

    def is_over(self, reports: list[_Report]) -> bool:
        """False if a batch is still being made. Raises `_NotYet`, `_GiveUp` or `Interrupted`."""
        self.rounds += 1
        waited, is_signalled = reports[0].waited, any(report.is_signalled for report in reports)
        errors = [report.error for report in reports if report.error]
        failures = [error for error in errors if isinstance(error, ReadFailed)]
        if lasting := [error for error in errors if error not in failures]:
            raise _GiveUp(lasting[0])
        if not failures and not any(report.is_slow for report in reports):
            if self._said_at is not None:
                self._waiting.say(f"the data is being read again, after {waited:.0f} s")
            return True
        if is_signalled and (failures or waited >= _SLOW_SECONDS):
            raise Interrupted
        if failures:
            self._bear_with(failures[0], waited)
            raise _NotYet
        if waited >= _STALLED_SECONDS:
            self._remind(f"the loader has given no batch for {waited:.0f} s. Still waiting for it.", waited)
            self._waiting.save()
        return False

    def _bear_with(self, failure: ReadFailed, waited: float) -> None:
        if self._failing_since is None:
            self._failing_since = waited
        left = self._failing_since + self._retry_seconds - waited
        if left <= 0:
            tried = f"It was tried for run.retry_seconds={self._retry_seconds:g}."
            raise _GiveUp(ReadFailed(f"{failure.cause} {tried}", failure.advice))
        self._remind(f"{failure.cause} Trying again for up to {math.ceil(left)} s.", waited)
        if waited - self._failing_since >= _SAVE_AFTER_SECONDS:
            self._waiting.save()  # whatever took the data away may take this process next

    def _remind(self, message: str, waited: float) -> None:
        if self._said_at is None or waited - self._said_at >= _REMINDER_SECONDS:
            self._said_at = waited
            self._waiting.say(f"warning: {message}")
