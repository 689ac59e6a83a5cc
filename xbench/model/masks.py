"""Drop-path and dropout whose masks are a function of (seed, step, slot, position in the model).

The host draws one key for each sample and site. The device expands it with int32 arithmetic that
is exact on the CPU, CUDA and XLA.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbench import keyed

if TYPE_CHECKING:
    from xbench.model.batchnorm import SpanningGroups

_KEY_BITS = 31


@dataclass(eq=False)
class DropSite:
    """Where a model drops. Each call in one forward pass has its own column of the keys."""

    first: int = 0
    calls: int = 0
    cursor: int = 0


@dataclass(eq=False)
class Samples:
    """What the keyed layers know of the pass under way. Gradient checkpointing recomputes before it changes."""

    keys: Tensor = field(default_factory=lambda: torch.zeros(0, 1, dtype=torch.int32))
    bn_groups: int = 1
    spanning: "SpanningGroups | None" = None
    sites: list[DropSite] = field(default_factory=list)
    counting: bool = False  # in the first forward pass, which finds out how often each site is called

    def new_site(self) -> DropSite:
        self.sites.append(DropSite())
        return self.sites[-1]

    def assign_columns(self) -> None:
        first = 0
        for site in self.sites:
            site.first, first = first, first + site.calls
        self.counting = False

    def draw(self, seed: int, step: int, slots: range) -> Tensor:
        """The keys of some slots, on the host."""
        words = keyed.bits(seed, "masks", step, slots, max(1, sum(site.calls for site in self.sites)))
        return torch.from_numpy((words >> np.uint64(64 - _KEY_BITS)).astype(np.int32))

    def begin(self, keys: Tensor, bn_group: int | None, spanning: "SpanningGroups | None" = None) -> None:
        self.keys, self.bn_groups, self.spanning = keys, len(keys) // (bn_group or len(keys)), spanning
        for site in self.sites:
            site.cursor = 0

    def drop(self, site: DropSite, x: Tensor, rate: float, mask_dims: int | None, rescale: bool = True) -> Tensor:
        """Zero parts of `x`; the mask varies over its first `mask_dims` dimensions (None: all)."""
        rows = self.keys.shape[0]
        if self.counting:
            site.calls += 1
        if x.ndim == 0 or x.shape[0] % rows or not site.calls:
            return _unkeyed(x, rate, mask_dims, rescale)
        if self.counting:
            return x
        words = self.keys[:, site.first + site.cursor]
        if site.calls > 1:
            site.cursor = (site.cursor + 1) % site.calls
        shape = x.shape[:mask_dims]
        if shape.numel() > rows:
            words = _expand(words, shape.numel() // rows)
        # Subtract and clamp, since comparing with a Python int would bring in int64 on XLA.
        keep = (words - int(rate * (2**_KEY_BITS - 1))).clamp(0, 1).to(x.dtype)
        if rescale and rate < 1:
            keep = keep * (1 / (1 - rate))
        return x * keep.reshape(*shape, *[1] * (x.ndim - len(shape)))


def _unkeyed(x: Tensor, rate: float, mask_dims: int | None, rescale: bool) -> Tensor:
    """For a tensor whose rows are not samples. The probe sees this draw, and the plan reports it."""
    shape = x.shape[:mask_dims]
    keep = x.new_empty(*shape, *[1] * (x.ndim - len(shape))).bernoulli_(1 - rate)
    return x * (keep / (1 - rate) if rescale and rate < 1 else keep)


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
    return _fold(x, 16) & (2**_KEY_BITS - 1)


class KeyedDrop(nn.Module):
    """Stands in for nn.Dropout (`mask_dims` None), nn.Dropout2d (2) and timm's DropPath (1)."""

    def __init__(self, samples: Samples, p: float, mask_dims: int | None, rescale: bool = True) -> None:
        super().__init__()
        self.samples, self.site = samples, samples.new_site()
        self.p, self.mask_dims, self.rescale = p, mask_dims, rescale

    def forward(self, x: Tensor) -> Tensor:
        return self.samples.drop(self.site, x, self.p, self.mask_dims, self.rescale) if self.training else x


class KeyedFunctionalDropout(TorchFunctionMode):
    """Keys the `F.dropout` calls that many convolutional models make before their head."""

    def __init__(self, samples: Samples) -> None:
        super().__init__()
        self.samples, self.site = samples, samples.new_site()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is nn.functional.dropout and kwargs and kwargs["training"] and kwargs["p"] > 0:
            return self.samples.drop(self.site, args[0], kwargs["p"], None)
        return func(*args, **(kwargs or {}))
