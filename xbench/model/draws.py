"""Serving the random calls in a layer's own code from the keys of the pass."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from xbench.model.random_functions import KEYED, NotKeyed
from xbench.model.samples import Samples, Site

FUNCTIONAL_DROPOUT = "F.dropout"

_KINDS = {function: function.__name__ for function in KEYED} | {functional.dropout: FUNCTIONAL_DROPOUT}
_SORTS = (torch.argsort, torch.sort, Tensor.argsort, Tensor.sort)


def _opened(function: Any) -> Callable:
    """A copy that runs its body under a mode. The original hands itself to the mode whole, which hides its draws."""
    names: dict[str, Any] = {
        name: lambda *_: False for name in function.__globals__ if name.startswith("has_torch_function")
    }
    names["dropout"] = lambda x, p: torch.dropout(x, p, True)  # F.dropout's columns are those of direct calls
    return FunctionType(function.__code__, function.__globals__ | names, function.__name__, function.__defaults__)


_DRAWING_INSIDE = {
    function: _opened(function)
    for function in (
        functional.multi_head_attention_forward,
        functional.gumbel_softmax,
        functional.dropout1d,
        functional.dropout2d,
        functional.dropout3d,
        functional.alpha_dropout,
        functional.feature_alpha_dropout,
        functional.rrelu,
    )
}


class KeyedDraws(TorchFunctionMode):
    """Inside, torch's random functions are draws of the site."""

    def __init__(self, samples: Samples, site: Site) -> None:
        super().__init__()
        self.samples, self.site = samples, site

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWING_INSIDE:
            with self:
                return _DRAWING_INSIDE[func](*args, **kwargs)
        if func in _SORTS and args and kwargs.keys() <= {"dim", "descending"}:
            return _stable(func, *args, **kwargs)
        if func not in KEYED:
            return func(*args, **kwargs)
        if _is_plain_call(args, kwargs):
            try:
                return self._keyed(func, args, {k: v for k, v in kwargs.items() if k not in ("generator", "out")})
            except NotKeyed:
                pass
        with DisableTorchFunction():  # or an enclosing layer would take the draw for one of its own
            return func(*args, **kwargs)

    def _keyed(self, func: Callable, args: tuple, kwargs: dict) -> Tensor:
        def words(shape: Sequence[int]) -> Tensor:
            drawn = self.samples.words(self.site, _KINDS[func], shape)
            if drawn is None:
                raise NotKeyed
            return drawn

        return KEYED[func](words, *args, **kwargs)


def _is_plain_call(args: tuple, kwargs: dict) -> bool:
    dtype = kwargs.get("dtype") or (getattr(args[0], "dtype", None) if args else None)
    has_options = kwargs.get("generator") is not None or kwargs.get("out") is not None or kwargs.get("requires_grad")
    return not (has_options or getattr(dtype, "is_complex", False))


def _stable(sort: Callable, input: Tensor, dim: int = -1, descending: bool = False) -> Any:
    """Sorting noise is how a model picks tokens, and devices break ties differently."""
    return sort(input, dim=dim, descending=descending, stable=True)


class DrawingForward:
    """The `forward` of a layer that draws. It brings its keys along, so a recomputation finds them too."""

    def __init__(self, forward: Callable, draws: KeyedDraws) -> None:
        self.forward, self.draws = forward, draws

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.draws.samples.in_pass:
            return self.forward(*args, **kwargs)
        with self.draws:
            return self.forward(*args, **kwargs)
