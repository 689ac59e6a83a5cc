"""Swapping a model's layout-dependent layers for keyed ones, and finding what that missed."""

import pickle
import random
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from xbench.errors import UserError
from xbench.model.batchnorm import GroupedBatchNorm, can_group
from xbench.model.masks import KeyedDrop, KeyedFunctionalDropout, Samples
from xbench.model.python_state import PythonState

_PROBE_ROWS = 3  # divides few other dimensions, which tells samples from what only looks like them


@dataclass(frozen=True)
class KeyedModel:
    module: nn.Module
    samples: Samples
    functional: AbstractContextManager  # enclose the forward pass in it
    batch_norms: list[GroupedBatchNorm]
    unused: list[str]  # parameters that the output does not depend on
    outputs: int
    notes: list[str]
    varies: str | None = None  # why two forward passes may differ, whatever their inputs


def key_model(module: nn.Module, image_size: int, *, traced: bool = False, watch_python: bool = False) -> KeyedModel:
    """Change `module`, which is on the CPU, in place. Its state dict stays as it was.

    Every backend makes this one trial pass, so `watch_python` costs a model that counts its calls no further one.
    """
    samples = Samples(counting=True)
    _swap(module, samples, traced, {})
    functional = KeyedFunctionalDropout(samples)
    samples.begin(torch.zeros(_PROBE_ROWS, 1, dtype=torch.int32), None)
    module.train()
    before = PythonState.of(module) if watch_python else None
    outputs, draws = _probe(module, functional, image_size)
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
    reached = _leaves(outputs)
    unused = [name for name, p in module.named_parameters() if p.requires_grad and id(p) not in reached]
    context = functional if functional.site.calls else nullcontext()
    varies = "the model draws random numbers that xbench does not key" if draws else None
    if before and not varies:
        varies = before.describe_change(PythonState.of(module))
    return KeyedModel(module, samples, context, batch_norms, unused, outputs[0].shape[1], notes, varies)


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


def _probe(module: nn.Module, functional: AbstractContextManager, size: int) -> tuple[list[Tensor], set[str]]:
    """One training forward pass, leaving no trace: its outputs, and the random operations in it."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    watch, before = _RandomOperations(), _host_random_state()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), functional, watch:
            result = module(torch.zeros(_PROBE_ROWS, 3, size, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"the model fails on images of data.image_size={size}: {error}") from error
    for buffer, saved in buffers:
        buffer.copy_(saved)
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    if not all(isinstance(output, Tensor) and output.ndim == 2 for output in outputs):
        raise UserError("the model must return logits shaped (samples, classes); check model.name and model.args")
    return outputs, watch.seen | ({"Python's or NumPy's generator"} if _host_random_state() != before else set())


def _leaves(outputs: list[Tensor]) -> set[int]:
    """The ids of the parameters that a backward pass from `outputs` would reach."""
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(child for child, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
