"""Waiting out a disk or a network that fails for a moment."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0


def retried(action: Callable[[], T], seconds: float, errors: type[Exception] = OSError) -> T:
    """Call `action` until it succeeds, with pauses that double. After `seconds` its error is raised."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while True:
        try:
            return action()
        except errors:
            left = deadline - time.monotonic()
            if left <= 0:
                raise
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
