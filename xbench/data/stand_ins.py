"""Loading one sample, and training on another image in place of a bad file."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from xbench import keyed
from xbench.data.failures import Unreadable, cause_of, is_bad_file
from xbench.data.order import permute
from xbench.data.sources.base import Source
from xbench.errors import ReadFailed, UserError
from xbench.retry import retried

STAND_IN_TRIES = 32
# Where single reads fail now and then, a whole chunk might never get through at one go.
_QUICK_RETRY_SECONDS = 0.2

T = TypeVar("T")


def stand_ins(seed: int, index: int, count: int, tries: int) -> list[int]:
    """Other images to try, in turn, in place of an unreadable one. They are the same at every step."""
    if count == 1:
        return []
    first = int(keyed.bits(seed, "stand-in", 0, [index], 1)[0, 0]) % (count - 1)
    hops = permute((first + np.arange(min(tries, count - 1))) % (count - 1), count - 1, seed, -1)
    return ((index + 1 + hops) % count).tolist()


def cannot_read(source: Source, index: int, error: OSError) -> str:
    return f"Cannot read {source.name(index)}: {cause_of(error)}."


def is_about(message: str, source: Source, index: int) -> bool:
    """Whether a `cannot_read` message names this image, whatever its cause and stand-in."""
    return message.startswith(f"Cannot read {source.name(index)}: ")


def load_sample(source: Source, index: int, load: Callable[[int], T], retry_seconds: float) -> T:
    """What `load` gives for `index`. Raises `Unreadable` for a bad file, and `ReadFailed` for a bad moment."""

    def attempt() -> T:
        try:
            return load(index)
        except OSError as error:
            if is_bad_file(error):
                raise Unreadable(cause_of(error)) from error
            raise source.read_failure(index, error) from error

    return retried(attempt, min(retry_seconds, _QUICK_RETRY_SECONDS), ReadFailed)


def load_or_stand_in(
    source: Source, index: int, load: Callable[[int], T], seed: int, retry_seconds: float, unreadable: dict[int, str]
) -> tuple[int, T]:
    """The index that was used, and what `load` gave for it. A substitution adds a message to `unreadable`."""
    try:
        return index, load_sample(source, index, load, retry_seconds)
    except Unreadable as error:
        problem = cannot_read(source, index, error)
    others = stand_ins(seed, index, len(source), STAND_IN_TRIES)
    for other in others:
        with suppress(Unreadable):
            loaded = load_sample(source, other, load, retry_seconds)
            unreadable[index] = f"{problem} {source.name(other)} stands in for it."
            return other, loaded
    raise UserError(f"{problem} Nor can any of the {len(others)} images tried in its place. Run `xbench doctor`.")
