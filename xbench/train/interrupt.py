"""Turning SIGTERM, SIGHUP and Ctrl-C into a request to save at the next step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from xbench.train.streams import abandon_stuck_output


@dataclass
class StopRequest:
    signal: int = 0


@contextmanager
def stop_requests(request: StopRequest) -> Iterator[None]:
    """A second Ctrl-C stops at once."""

    def note(number: int, frame: FrameType | None) -> None:
        if request.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = request.signal or number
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
