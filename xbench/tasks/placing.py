"""Moving the tensors that a task or its loss holds, such as class weights."""

from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor

from xbench.fingerprint import reachable
from xbench.tasks.task import Task

HOST = torch.device("cpu")

T = TypeVar("T", bound=Task)


def task_on(task: T, device: torch.device) -> T:
    """A copy with its tensors on the device, or the task itself if they all are. A function's closure is not moved."""
    moved = {id(t): t.to(device) for t in reachable(task) if isinstance(t, Tensor) and t.device != device}
    return deepcopy(task, moved) if moved else task
