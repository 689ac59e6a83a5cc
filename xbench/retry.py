"""Waiting out a disk or a network that fails for a moment."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_SECONDS_IN_A_HURRY = 2.0  # launchers kill 30 s after their signal


def retried(
    action: Callable[[], T],
    seconds: float,
    errors: type[Exception] = OSError,
    *,
    on_first_failure: Callable[[Exception], None] = lambda error: None,
    in_a_hurry: Callable[[], bool] = lambda: False,
) -> T:
    """Call `action` until it succeeds, with pauses that double. After `seconds` its error is raised.

    Once `in_a_hurry` is true, as after a signal, only a moment of that time is left.
    """
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while True:
        try:
            return action()
        except errors as error:
            if in_a_hurry():
                deadline = min(deadline, time.monotonic() + _SECONDS_IN_A_HURRY)
            left = deadline - time.monotonic()
            if left <= 0:
                raise
            if pause == _FIRST_PAUSE:
                on_first_failure(error)
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
