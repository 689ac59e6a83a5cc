"""Swapping a model's layout-dependent layers for keyed ones, and finding what that missed."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from xbench.model.batchnorm import GroupedBatchNorm, can_group
from xbench.model.masks import KeyedDrop, KeyedFunctionalDropout, Samples
from xbench.model.python_state import PythonState

PROBE_ROWS = 3  # divides few other dimensions, which tells samples from what only looks like them


@dataclass(frozen=True)
class KeyedModel:
    module: nn.Module
    samples: Samples
    functional: AbstractContextManager  # enclose the forward pass in it
    batch_norms: list[GroupedBatchNorm]
    notes: list[str]  # each says what makes it depend on the layout
    varies: str | None = None  # why two forward passes may differ, whatever their inputs


def key_model(
    module: nn.Module, forward: Callable[[], Any], *, traced: bool = False, watch_python: bool = False
) -> tuple[KeyedModel, Any]:
    """Change `module`, which is on the CPU, in place. Its state dict stays as it was.

    `forward` runs it on PROBE_ROWS samples, and what that gave is returned too.
    Every backend makes this one trial pass, so `watch_python` costs a model that counts its calls no further one.
    """
    samples = Samples(counting=True)
    _swap(module, samples, traced, {})
    functional = KeyedFunctionalDropout(samples)
    samples.begin(torch.zeros(PROBE_ROWS, 1, dtype=torch.int32), None)
    module.train()
    before = PythonState.of(module) if watch_python else None
    output, draws = _probe(module, functional, forward)
    samples.assign_columns()

    notes = []
    if draws:
        notes.append(
            f"the model draws randomness that xbench cannot key ({', '.join(sorted(draws))}), "
            "so its results will change with the layout and on resume"
        )
    if odd := sorted({type(m).__name__ for m in module.modules() if isinstance(m, _BatchNorm) and m.training}):
        notes.append(f"{', '.join(odd)} cannot be grouped, so its statistics will change with the layout")
    batch_norms = [m for m in module.modules() if isinstance(m, GroupedBatchNorm) and m.statistics is not None]
    for layer in batch_norms:
        layer.statistics = None
    context = functional if functional.site.calls else nullcontext()
    varies = "the model draws random numbers that xbench does not key" if draws else None
    if before and not varies:
        varies = before.describe_change(PythonState.of(module))
    return KeyedModel(module, samples, context, batch_norms, notes, varies), output


def _swap(parent: nn.Module, samples: Samples, traced: bool, done: dict[nn.Module, nn.Module]) -> None:
    # `named_children` would skip the second name of a shared layer.
    for name, child in parent._modules.items():
        if child is None:
            continue
        if child not in done:
            _swap(child, samples, traced, done)
            done[child] = _keyed(child, samples, traced)
        setattr(parent, name, done[child])
    if isinstance(getattr(parent, "attn_drop", None), KeyedDrop) and hasattr(parent, "fused_attn"):
        setattr(parent, "fused_attn", False)  # noqa: B010  the fused kernel would draw its own mask


def _keyed(layer: Any, samples: Samples, traced: bool) -> nn.Module:
    if type(layer) is DropPath and layer.drop_prob > 0:
        return KeyedDrop(samples, layer.drop_prob, 1, layer.scale_by_keep)
    if type(layer) in (nn.Dropout, nn.Dropout2d) and layer.p > 0:
        return KeyedDrop(samples, layer.p, 2 if type(layer) is nn.Dropout2d else None)
    return GroupedBatchNorm(layer, samples, traced) if can_group(layer) else layer


class _RandomOperations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = func.overloadpacket.__name__
        # The CPU's fused attention carries the tag, but is only chosen when there is no dropout.
        if torch.Tag.nondeterministic_seeded in func.tags and "scaled_dot_product" not in name:
            self.seen.add(name)
        return func(*args, **(kwargs or {}))


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextmanager
def watching_draws() -> Iterator[set[str]]:
    """Afterwards, the yielded set names the sources of randomness that the code inside used."""
    watch, before = _RandomOperations(), _host_random_state()
    with torch.random.fork_rng(devices=[]), watch:
        yield watch.seen
    if _host_random_state() != before:
        watch.seen.add("Python's or NumPy's generator")


def _probe(module: nn.Module, functional: AbstractContextManager, forward: Callable[[], Any]) -> tuple[Any, set[str]]:
    """One training forward pass, leaving no trace: its output, and the random operations in it."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.enable_grad(), functional, watching_draws() as draws:
        output = forward()
    for buffer, saved in buffers:
        buffer.copy_(saved)
    return output, draws


def trainable_leaves(results: list[Tensor]) -> set[Tensor]:
    """The tensors that a backward pass from `results` would give a gradient."""
    seen, waiting = set(), [result.grad_fn for result in results]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(child for child, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}
