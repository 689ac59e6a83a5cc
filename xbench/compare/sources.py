"""Comparing a teacher, or the weights that a run starts from, by content and not by path."""

from collections.abc import Mapping
from typing import Any

from xbench.compare.side import Side

TEACHER = "teacher_weights_hash"
START = "starting_weights_hash"


def known_to_both(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """The hashes that two manifests hold. A run from an earlier release has none, so its paths are compared."""
    return [name for name in (TEACHER, START) if a.get(name) and b.get(name)]


def keys_of_the_same_weights(a: Side, b: Side) -> set[str]:
    """The keys that only say where weights were, if those were the same for both runs."""
    x, y = a.source_weights, b.source_weights
    same = [name for name in known_to_both(x, y) if x.get(name) == y.get(name)]
    keys = {"model.checkpoint"} if START in same else set()
    if TEACHER in same:
        keys.add("distill.teacher_checkpoint")
        if all(str(side.config.distill.teacher).startswith("local-dir:") for side in (a, b)):
            keys.add("distill.teacher")
    return keys
