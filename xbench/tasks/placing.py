"""Moving the tensors that a task or its loss holds, such as class weights."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from xbench.fingerprint.walk import reachable
from xbench.tasks.task import Task

HOST = torch.device("cpu")

T = TypeVar("T", bound=Task)
_Moved = dict[int, tuple[Tensor, Tensor]]  # by id: the tensor, which keeps that id taken, and its copy


def task_on(task: T, device: torch.device) -> T:
    """A copy that uses its tensors on the device, or the task itself if they are all there."""
    moved = {id(tensor): (tensor, tensor.to(device)) for tensor in _elsewhere(task, device)}
    if not moved:
        return task
    placed = deepcopy(task, {key: copy for key, (_, copy) in moved.items()})
    if device != HOST and _elsewhere(placed, device):  # a function's globals and closure are not copied
        for method in ("forward", "losses"):
            vars(placed)[method] = partial(_substituting, moved, getattr(placed, method))
    return placed


def _elsewhere(task: Task, device: torch.device) -> list[Tensor]:
    return [value for value in reachable(task) if isinstance(value, Tensor) and value.device != device]


def _substituting(moved: _Moved, method: Callable[..., Any], *args: Any) -> Any:
    with _Substitute(moved):
        return method(*args)


class _Substitute(TorchFunctionMode):
    def __init__(self, moved: _Moved) -> None:
        super().__init__()
        self._moved = moved

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda tensor: self._moved.get(id(tensor), (tensor,))[-1], (args, kwargs or {})
        )
        return func(*args, **kwargs)
