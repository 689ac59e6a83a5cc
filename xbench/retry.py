"""Waiting out a disk or a network that fails for a moment."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

Deadline = Callable[[], float]  # a time by `time.monotonic`, which is infinite until there is one

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_LONGEST_PAUSE_BEFORE_A_DEADLINE = 0.5


def retried(
    action: Callable[[], T],
    seconds: float,
    errors: type[Exception] = OSError,
    *,
    on_first_failure: Callable[[Exception], None] = lambda error: None,
    deadline: Deadline = lambda: math.inf,
) -> T:
    """Call `action` until it succeeds, with pauses that double.

    Its error is raised `seconds` after the first failure, which may itself be slow in coming, or at the `deadline`.
    """
    failed_at, pause = math.inf, _FIRST_PAUSE
    while True:
        try:
            return action()
        except errors as error:
            now = time.monotonic()
            is_first, failed_at = failed_at == math.inf, min(failed_at, now)
            left = min(failed_at + seconds, deadline()) - now
            if left <= 0:
                raise
            if is_first:
                on_first_failure(error)
        longest = _LONGEST_PAUSE if deadline() == math.inf else _LONGEST_PAUSE_BEFORE_A_DEADLINE
        time.sleep(min(pause, longest, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
