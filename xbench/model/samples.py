"""What the keyed layers know of the pass under way, and the random words that they make of it.

The host draws one key for each sample and each draw of the model. The device expands it with int32 arithmetic that
is exact on the CPU, CUDA and XLA.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from xbench import keyed

if TYPE_CHECKING:
    from xbench.device.team import Team
    from xbench.model.batchnorm import SpanningGroups

WORD_BITS = 31


@dataclass(eq=False)
class Draw:
    """One call of a random function in a forward pass."""

    kind: str
    shape: tuple[int, ...]  # in the first trial pass
    site: "Site"
    column: int = 0  # of the keys
    axis: int | None = 0  # along which the samples lie; None if they all share the draw
    interleaved: bool = False  # that axis is (something, samples) flattened, and not (samples, something)
    is_keyed: bool = True

    def fits(self, kind: str, shape: Sequence[int], rows: int) -> bool:
        if kind != self.kind or len(shape) != len(self.shape):
            return False
        if self.axis is not None:
            return shape[self.axis] % rows == 0
        return tuple(shape) == self.shape or not self.is_keyed


@dataclass(eq=False)
class Site:
    """A layer whose own code draws, and its draws in the order of one forward pass."""

    layer: str  # its name in the model
    draws: list[Draw] = field(default_factory=list)
    cursor: int = 0
    served: int = 0  # in this forward pass

    def has_run_out(self) -> bool:
        """Counts a call. One more than the trial saw would get a key again, which only a recomputation may."""
        if torch.compiler.is_compiling() or torch._C._current_graph_task_id() != -1:
            return False
        self.served += 1
        return self.served > len(self.draws)


@dataclass(eq=False)
class Samples:
    """Set anew for each pass. Gradient checkpointing recomputes before it changes."""

    keys: Tensor = field(default_factory=lambda: torch.zeros(0, 1, dtype=torch.int32))
    in_pass: bool = False  # outside a training pass, every layer runs its own code
    bn_group: int = 1  # samples that share statistics
    bn_groups: int = 1  # that have samples in this pass
    spanning: "SpanningGroups | None" = None
    team: "Team | None" = None
    draws: list[Draw] = field(default_factory=list)  # one for each column
    sites: list[Site] = field(default_factory=list)
    recording: list[Draw] | None = None  # in the trial passes that find the draws

    def draw(self, seed: int, step: int, slots: ArrayLike) -> Tensor:
        """The keys of some slots, on the host. The key of a draw with no sample axis is the same in every row."""
        words = keyed.bits(seed, "masks", step, slots, max(1, len(self.draws)))
        if shared := [draw.column for draw in self.draws if draw.axis is None]:
            words[:, shared] = keyed.bits(seed, "shared masks", step, shared, 1).T
        return torch.from_numpy((words >> np.uint64(64 - WORD_BITS)).astype(np.int32))

    def begin(
        self, keys: Tensor, bn_group: int | None, spanning: "SpanningGroups | None" = None, team: "Team | None" = None
    ) -> None:
        self.keys, self.in_pass, self.spanning, self.team = keys, True, spanning, team
        self.bn_group = bn_group or len(keys)
        self.bn_groups = max(1, len(keys) // self.bn_group)
        for site in self.sites:
            site.cursor = site.served = 0

    def end(self) -> None:
        self.in_pass, self.team = False, None

    def words(self, site: Site, kind: str, shape: Sequence[int]) -> Tensor | None:
        """Uniform int32 words of WORD_BITS bits for the site's next draw, or None if that one is not keyed."""
        count, rows = math.prod(shape), self.keys.shape[0]
        if not count:
            return None
        if self.recording is not None:
            self.recording.append(Draw(kind, tuple(shape), site))
            return _expand(self.keys[:1, 0], count).reshape(shape)
        if not (site.draws and site.draws[site.cursor].fits(kind, shape, rows)) or site.has_run_out():
            return None
        draw = site.draws[site.cursor]
        if len(site.draws) > 1:  # torch.compile allows no such change inside a checkpointed block
            site.cursor = (site.cursor + 1) % len(site.draws)
        if not draw.is_keyed:
            return None
        keys = self.keys[:, draw.column]
        if draw.axis is None:  # picking one row would make XLA gather them all
            return _expand(keys.amax(0, keepdim=True), count).reshape(shape)
        words = _expand(keys, count // rows) if count > rows else keys
        outer = math.prod(shape[: draw.axis]) * (shape[draw.axis] // rows if draw.interleaved else 1)
        return (words.reshape(rows, outer, -1).transpose(0, 1) if outer > 1 else words).reshape(shape)


def _fold(x: Tensor, bits: int) -> Tensor:
    """`x ^ (x >>> bits)`. XLA shifts by dividing, which is only exact with the low bits cleared."""
    return x ^ (((x & -(1 << bits)) >> bits) & ((1 << (32 - bits)) - 1))


def _expand(keys: Tensor, count: int) -> Tensor:
    """`count` words from each key: a Weyl sequence through MurmurHash3's finaliser, wrapping in int32."""
    # This is `key + index * -1640531527`, since the two factors multiply to 1. Inductor would fold the
    # constant into its index arithmetic, where the products do not wrap and Triton refuses them.
    x = (keys[:, None] * 340573321 + torch.arange(count, dtype=torch.int32, device=keys.device)) * -1640531527
    x = _fold(x, 16) * -2048144789
    x = _fold(x, 13) * -1028477387
    return _fold(x, 16) & (2**WORD_BITS - 1)
