"""Noticing, while XLA traces, what the host does that a replay would leave out."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch_xla.debug.metrics as metrics
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xbench.device.tracing import NotReplayable

_TORCH = Path(torch.__file__).parent


class _HostWork(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.refusals: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._refuse(f"{_caller()} draws random numbers that xbench does not key ({name})")
        result = func(*args, **(kwargs or {}))
        if any(map(_on_xla, tree_leaves((args, kwargs)))) and any(map(_on_host, tree_leaves(result))):
            self._refuse(f"{_caller()} reads a tensor's value")
        return result

    def _refuse(self, reason: str) -> None:
        self.refusals.append(reason)  # the traced code may catch the exception
        raise NotReplayable(reason)


def _on_xla(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == "xla"


def _on_host(value: Any) -> bool:
    return isinstance(value, int | float | complex) or (isinstance(value, Tensor) and value.device.type == "cpu")


def _caller() -> str:
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not _is_plumbing(Path(frame.filename)))
    return f"{Path(frame.filename).name}, line {frame.lineno},"


def _is_plumbing(file: Path) -> bool:
    in_torch = file.is_relative_to(_TORCH) and not file.is_relative_to(_TORCH / "optim")
    return in_torch or file.parent == Path(__file__).parent


def _fallbacks() -> dict[str, int]:
    """How often torch_xla has handed each operation to the CPU."""
    return {name: metrics.counter_value(name) for name in metrics.executed_fallback_ops()}


@contextmanager
def refusing_host_work() -> Iterator[None]:
    """Raise NotReplayable if the code inside reads a value, draws random numbers or falls back to the CPU."""
    before, watch = _fallbacks(), _HostWork()
    with watch:
        yield
    if watch.refusals:
        raise NotReplayable(watch.refusals[0])
    if on_cpu := [name for name, count in _fallbacks().items() if count != before.get(name)]:
        raise NotReplayable(f"torch_xla computes {', '.join(on_cpu)} on the host")
