"""Keeping what native libraries print off stdout, where a command writes its result."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_STDOUT, _STDERR = 1, 2


@contextmanager
def banners_on_stderr() -> Iterator[None]:
    """gloo announces each connection on the descriptor itself, which `redirect_stdout` does not reach."""
    sys.stdout.flush()
    with ExitStack() as undo:
        with suppress(OSError):  # either may be closed
            stdout = os.dup(_STDOUT)
            undo.callback(os.close, stdout)
            undo.callback(os.dup2, stdout, _STDOUT)
            os.dup2(_STDERR, _STDOUT)
        yield
