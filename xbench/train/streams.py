"""A stdout and stderr that cannot fail, so that no work depends on being able to print."""

import errno
import os
import select
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import IO, Any, cast

WriteErrors = dict[int | None, OSError]  # by number
READER_GONE = {errno.EPIPE, errno.EIO}  # a closed pipe, or a terminal that hung up

_STDOUT, _STDERR = 1, 2
_SECONDS_FOR_A_SLOW_READER = 1.0


class ForgivingStream:
    """Passes everything on to a stream, and notes the errors of writing in place of raising them."""

    def __init__(self, stream: IO[Any], errors: WriteErrors) -> None:
        self._stream, self._errors = stream, errors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> "ForgivingStream":
        return ForgivingStream(cast(Any, self._stream).buffer, self._errors)

    def write(self, content: Any) -> int:
        with self._noting_errors():
            self._stream.write(content)
        return len(content)

    def flush(self) -> None:
        with self._noting_errors():
            self._stream.flush()

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._errors.setdefault(error.errno, error)


@contextmanager
def forgiving_output() -> Iterator[WriteErrors]:
    """Inside, what cannot be printed is dropped. Yields the errors of stdout, complete once it is left."""
    with _forgiving(sys.stderr, redirect_stderr), _forgiving(sys.stdout, redirect_stdout) as errors:
        yield errors


def abandon_stuck_output() -> None:
    """For a signal handler: a print that waits for a reader who has stopped reading would never get to the save."""
    for descriptor in (_STDOUT, _STDERR):
        with suppress(OSError):
            if not select.select([], [descriptor], [], _SECONDS_FOR_A_SLOW_READER)[1]:
                _send_to_nowhere(descriptor)


@contextmanager
def _forgiving(stream: IO[Any] | None, redirect: Any) -> Iterator[WriteErrors]:
    errors: WriteErrors = {}
    with ExitStack() as stack:
        stream = stream or stack.enter_context(open(os.devnull, "w"))  # None after the shell's `>&-`
        forgiving = stack.enter_context(redirect(ForgivingStream(stream, errors)))
        try:
            yield errors
        finally:
            forgiving.flush()
            if errors and not _has_recovered(stream, errors):
                with suppress(OSError):  # it may have no descriptor
                    _send_to_nowhere(stream.fileno())  # or Python's flush at exit would make the exit status 120


def _has_recovered(stream: IO[Any], errors: WriteErrors) -> bool:
    """A full disk may have room again, and a script may have more to print. A pipe or terminal does not come back."""
    try:
        stream.flush()
    except OSError:
        return False
    return not errors.keys() & READER_GONE


def _send_to_nowhere(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
