"""The errors that the command line reports as one message, without a traceback."""

import linecache
import traceback
from collections.abc import Sequence

# torch's assert helper, and the hooks that a call to torch passes through. The line that matters is their caller's.
_PASSING_ON = ("_assert", "handle_torch_function", "__torch_function__", "__torch_dispatch__")


class XbenchError(Exception):
    """Base class; `exit_status` is what the command line exits with."""

    exit_status = 1


class UserError(XbenchError):
    """A mistake the user can fix. The message names the key or file, and the fix."""

    exit_status = 2


class RunError(XbenchError):
    """A run that cannot go on: a non-finite loss, a dead worker or rank, a full disk."""


class ReadFailed(RunError):
    """Data that could not be read at this moment, and may be at the next. `advice` is for when it never is."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause, advice)
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}".strip()


def did_you_mean(close: Sequence[str], otherwise: str) -> str:
    """The end of a message about an unknown name."""
    return f"did you mean {' or '.join(close)}?" if close else otherwise


def reason_of(error: BaseException) -> str:
    """The error's text. If it has none, as after a bare assert: its type, and the function and line that failed."""
    if text := str(error).strip():
        return text
    kind = type(error).__name__
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        if code.co_name in _PASSING_ON:
            continue
        line = linecache.getline(code.co_filename, number).strip()
        return f"{kind} in {code.co_qualname}, at `{line}`" if line else f"{kind} in {code.co_qualname}"
    return kind
