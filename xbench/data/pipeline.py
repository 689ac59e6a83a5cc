"""A loader's batches in the making. One that fails stays first in line, and can be asked for again."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from xbench.data.arrays import Arrays
from xbench.data.pool import InLine, Pool, Promise, WorkerDied
from xbench.data.workloads import Chunk, Rendered
from xbench.errors import ReadFailed, RunError

B = TypeVar("B")

_MOST_DEATHS = 3  # over one batch; by then it is the batch that kills them


class Draft(NamedTuple, Generic[B]):
    """A batch to be made: its chunks, the rows that each fills, and what makes the batch of them."""

    chunks: list[tuple[Chunk, Arrays]]
    finish: Callable[[Rendered], B]


@dataclass
class _Job:
    chunk: Chunk
    out: Arrays
    promise: Promise
    rendered: Rendered | None = None


class Pipeline(Generic[B]):
    def __init__(self, pool: Pool | InLine, drafts: Iterator[Draft[B]], ahead: int) -> None:
        self._pool, self._drafts, self._ahead = pool, drafts, ahead
        self._pending: deque[tuple[list[_Job], Callable[[Rendered], B]]] = deque()
        self._deaths = 0

    def take(self, timeout: float | None = None) -> B | None:
        """The next batch, or None after the last.

        Raises `ReadFailed` if it could not be made this time, and `TimeoutError` if workers are still at it.
        """
        if self._pool.has_lost_a_worker:
            self._restart()
        for chunks, finish in islice(self._drafts, self._ahead + 1 - len(self._pending)):
            self._pending.append(([_Job(chunk, out, self._pool.submit(chunk, out)) for chunk, out in chunks], finish))
        if not self._pending:
            return None
        jobs, finish = self._pending[0]
        parts = self._collect(jobs, timeout)
        self._pending.popleft()
        self._deaths = 0
        unreadable = {index: message for part in parts for index, message in part.unreadable.items()}
        return finish(Rendered(sum(part.hash for part in parts) % 2**64, unreadable))

    def _collect(self, jobs: list[_Job], timeout: float | None) -> list[Rendered]:
        for job in jobs:
            if job.promise.done() and type(job.promise.exception()) is ReadFailed:  # that moment is over
                job.promise = self._pool.submit(job.chunk, job.out)
        deadline, parts = None if timeout is None else time.monotonic() + timeout, []
        for job in jobs:
            try:
                job.rendered = job.rendered or job.promise.result(deadline and deadline - time.monotonic())
            except WorkerDied as error:
                self._deaths += 1
                if self._deaths == _MOST_DEATHS:
                    raise RunError(f"Loader workers died {_MOST_DEATHS} times over one batch. {error}") from None
                self._pool.has_lost_a_worker = True
                raise
            parts.append(job.rendered)
        return parts

    def _restart(self) -> None:
        """Stopping the workers ends the chunks that they hold, so those are handed out again."""
        self._pool.restart()
        for jobs, _ in self._pending:
            for job in jobs:
                if job.promise.cancelled() or job.promise.exception():
                    job.promise = self._pool.submit(job.chunk, job.out)
