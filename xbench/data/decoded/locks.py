"""File locks that end with their process, and are never waited for long: their holder may be a suspended job."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAUSE_SECONDS = 0.001


@contextmanager
def locked(path: str, *, shared: bool = False, patience: float = 0) -> Iterator[int]:
    """Yield a descriptor of the file, which is made if need be. Raises `BlockingIOError` after `patience` seconds."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _acquire(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, time.monotonic() + patience)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough, since a forked worker has a copy
    finally:
        os.close(descriptor)


def _acquire(descriptor: int, kind: int, deadline: float) -> None:
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_PAUSE_SECONDS)
