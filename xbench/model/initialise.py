"""Initial weights that depend on the seed alone: not on the global RNG, the CPU or torch's version.

The model's own initialisation code runs unchanged, so its distributions are kept. Only the
kernels are replaced: random ones by keyed draws, inexact ones by float64 versions whose
differences vanish when rounded to float32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from timm.layers import trunc_normal_
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from xbench import keyed

_CHUNK = 1 << 15  # stays in the cache

_INEXACT = frozenset(
    {"sin", "cos", "tan", "tanh", "exp", "expm1", "log", "log1p", "log2", "pow", "sqrt", "rsqrt", "erf"}
    | {"mean", "sum", "std", "var", "norm", "linalg_vector_norm", "linalg_qr", "mm", "bmm"}
    | {"upsample_bicubic2d", "upsample_bilinear2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"}
)
_RANGES = frozenset({"linspace", "logspace", "arange"})
_FACTORIES = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_", "randn_like": "normal_"}


class _KeyedKernels(TorchDispatchMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed, self.draws = seed, 0
        self.unkeyed: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in ("uniform_", "normal_", "erfinv_") and args[0].is_meta:
            return args[0]
        if name in ("uniform_", "normal_"):
            return self._fill(name, *args)
        if name in _FACTORIES:
            made = func(*args, **kwargs)
            return made if made.is_meta else self._fill(_FACTORIES[name], made)
        if name == "erfinv_":
            return args[0].copy_(torch.as_tensor(special.erfinv(args[0].detach().double().numpy())))
        result = func(*args, **kwargs)
        if name in _RANGES and result.dtype == torch.float32:
            return func(*args, **{**kwargs, "dtype": torch.float64}).float()
        if name in _INEXACT and "out" not in kwargs and _all_float32(result):
            wide = func(*tree_map_only(Tensor, _widen, args), **kwargs)
            return tree_map_only(Tensor, Tensor.float, wide)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.unkeyed.add(name)
        return result

    def _fill(self, kind: str, tensor: Tensor, first: float = 0.0, second: float = 1.0) -> Tensor:
        """`first` and `second` are a uniform's bounds, or a normal's mean and deviation."""
        self.draws += 1
        values: NDArray[np.float32] = np.empty(tensor.numel(), np.float32)
        for chunk, start in enumerate(range(0, len(values), _CHUNK)):
            unit = keyed.uniform(self.seed, "init", self.draws, chunk, min(_CHUNK, len(values) - start))[0]
            draw = first + (second - first) * unit if kind == "uniform_" else first + second * special.ndtri(unit)
            values[start : start + _CHUNK] = draw
        return tensor.copy_(torch.from_numpy(values).view(tensor.shape))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor


def _all_float32(result: Tensor | tuple) -> bool:
    return all(tensor.dtype == torch.float32 for tensor in (result if isinstance(result, tuple) else [result]))


def _truncated_normal(tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None) -> Tensor:
    return trunc_normal_(tensor, mean, std, a, b)


@contextmanager
def keyed_initialisation(seed: int) -> Iterator[set[str]]:
    """Build a module inside this. The yielded set collects the random operations that were not keyed."""
    kernels = _KeyedKernels(seed)
    # torch's truncated normal changes algorithm between releases; timm's draws from the same distribution.
    with torch.random.fork_rng(devices=[]), patch("torch.nn.init._no_grad_trunc_normal_", _truncated_normal), kernels:
        torch.default_generator.manual_seed(keyed.key(seed, "unkeyed init"))
        yield kernels.unkeyed
