"""Training on another image in place of one that cannot be read."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from xbench import keyed
from xbench.data.decode import cause_of
from xbench.data.order import permute
from xbench.data.sources.base import Source
from xbench.errors import UserError

STAND_IN_TRIES = 32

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


def load_or_stand_in(
    source: Source, index: int, load: Callable[[int], T], seed: int, unreadable: list[str]
) -> tuple[int, T]:
    """The index that was used, and what `load` gave for it. A substitution adds a message to `unreadable`."""
    try:
        return index, load(index)
    except OSError as error:
        problem = cannot_read(source, index, error)
    others = stand_ins(seed, index, len(source), STAND_IN_TRIES)
    for other in others:
        with suppress(OSError):
            loaded = load(other)
            unreadable.append(f"{problem} {source.name(other)} stands in for it.")
            return other, loaded
    raise UserError(f"{problem} Nor can any of the {len(others)} images tried in its place. Run `xbench doctor`.")
