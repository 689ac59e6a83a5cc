"""One process's copy of a model, which ends its part in the process group when the backend closes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from xbench.errors import UserError

_in_group: WeakSet["Replica"] = WeakSet()


class Replica(DistributedDataParallel):
    _released = False

    def __init__(self, module: nn.Module, *, unused_parameters: bool) -> None:
        super().__init__(
            module, broadcast_buffers=False, find_unused_parameters=unused_parameters, gradient_as_bucket_view=True
        )
        _in_group.add(self)

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """DDP would refuse a SyncBatchNorm on the CPU, but that of a keyed model never runs its own forward."""

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self) if self._released else super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("_released"):
            nn.Module.__setstate__(self, state)
        else:
            super().__setstate__(state)  # a deep copy gets a reducer of its own
            _in_group.add(self)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self._released:
            return super().forward(*inputs, **kwargs)
        if self.training and torch.is_grad_enabled():
            raise UserError(
                "the backend is closed, so gradients cannot be averaged. "
                "Train inside its `with`; to predict, call the model's eval() first"
            )
        return self.module(*inputs, **kwargs)

    def release(self) -> None:
        _in_group.remove(self)
        self._released = True
        del self.logger, self.reducer, self.process_group


@contextmanager
def releasing_replicas() -> Iterator[None]:
    """Release the replicas made inside. Leave this before the group is destroyed.

    Were a reducer the group's last owner, it would join gloo's threads with the GIL held,
    and a thread that is still freeing its last message's tensors waits for the GIL: a deadlock.
    """
    outer = _in_group.copy()
    try:
        yield
    finally:
        for replica in list(_in_group - outer):
            replica.release()
