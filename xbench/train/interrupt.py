"""Turning SIGTERM, SIGHUP and Ctrl-C into a request to save at the next step."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from xbench.train.streams import abandon_stuck_output

_SECONDS_TO_SAVE = 20.0  # launchers kill 30 s after their signal


@dataclass
class StopRequest:
    signal: int = 0
    save_by: float = math.inf  # by `time.monotonic`; one deadline for all the writes that are left


@contextmanager
def stop_requests(request: StopRequest) -> Iterator[None]:
    """A second Ctrl-C stops at once."""

    def note(number: int, frame: FrameType | None) -> None:
        if request.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = request.signal or number
        request.save_by = min(request.save_by, time.monotonic() + _SECONDS_TO_SAVE)
        abandon_stuck_output()

    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers.clear()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
