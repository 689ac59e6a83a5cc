"""Progress of long data chores on stderr: a bar in a terminal, an occasional line elsewhere."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 10


def track(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    if sys.stderr.isatty():
        from rich import console, markup, progress

        yield from progress.track(items, markup.escape(what), total, console=console.Console(stderr=True))
        return
    reported = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if done == total or time.monotonic() - reported > _SECONDS_BETWEEN_LINES:
            print(f"{what}: {done:,} of {total:,}", file=sys.stderr, flush=True)
            reported = time.monotonic()


@contextmanager
def counting(total: int, what: str) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the count so far. Unlike `track`, it leaves stdout alone, for a result."""
    if sys.stderr.isatty():
        from rich import console, markup, progress

        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        terminal = console.Console(stderr=True, soft_wrap=True)
        with progress.Progress(*columns, console=terminal, redirect_stdout=False, transient=True) as bar:
            task = bar.add_task(markup.escape(what), total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    reported = time.monotonic()

    def report(done: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _SECONDS_BETWEEN_LINES:
            print(f"{what}: {done:,} of {total:,}", file=sys.stderr, flush=True)
            reported = time.monotonic()

    yield report
