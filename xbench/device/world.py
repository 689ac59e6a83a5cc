"""The processes of a run, and the small host-side messages through which they agree."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would keep the group and its threads alive

from xbench.device.joining import INTERFACE_ADVICE, launched_processes, start_group
from xbench.errors import RunError, XbenchError

T = TypeVar("T")


@dataclass
class World:
    """Messages go over gloo on every backend, so that agreeing never waits for an accelerator."""

    rank: int = 0
    size: int = 1
    group: Any = None
    owned: bool = False

    @classmethod
    def join(cls, backend: str, timeout: timedelta) -> "World":
        """Join the processes that the environment describes; `backend` carries the gradients."""
        owned = not dist.is_initialized()
        if owned and launched_processes() == 1:
            return cls()
        try:
            if owned:
                start_group(backend, timeout)
            group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
            return cls.connected(group, owned=owned)
        except RuntimeError as error:
            if not is_lost_contact(error):
                raise
            raise RunError(
                f"the {launched_processes()} processes did not all join. If all were started, {INTERFACE_ADVICE}. "
                f"({error})"
            ) from error

    @classmethod
    def connected(cls, group: Any = None, *, owned: bool) -> "World":
        """The world of the process group that has been started, once every rank is in it."""
        world = cls(dist.get_rank(), dist.get_world_size(), group, owned)
        world.maximum(0)  # or a quick rank could leave while another is still connecting to it
        return world

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order, on every process."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def maximum(self, *values: int) -> list[int]:
        """The largest of each value over the processes: one process asking decides for all."""
        return self.vote(*values)()

    def vote(self, *values: int) -> Callable[[], list[int]]:
        """`maximum` without waiting for the other processes. Call what it returns for the outcome."""
        if self.size == 1:
            return lambda: list(values)
        votes = torch.tensor(values, dtype=torch.int64)
        counting = dist.all_reduce(votes, dist.ReduceOp.MAX, self.group, async_op=True)

        def outcome() -> list[int]:
            counting.wait()
            return votes.tolist()

        return outcome

    def from_main(self, compute: Callable[[], T]) -> T:
        """Run `compute` on rank 0 only; every process gets its result, or raises its error."""
        if self.size == 1:
            return compute()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = compute()
            except XbenchError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, 0, self.group)
        if isinstance(outcome[0], XbenchError):
            raise outcome[0]
        return outcome[0]

    def leave(self, *, failed: bool) -> None:
        if self.group is not None:
            dist.destroy_process_group(self.group)
            self.group = None  # its threads end with its last reference
        # NCCL's shutdown waits for the other ranks, which after a failure here are waiting for this one.
        if self.owned and not (failed and dist.get_backend() == "nccl"):
            dist.destroy_process_group()


def is_lost_contact(error: BaseException) -> bool:
    # gloo reports a closed connection as a plain RuntimeError that names its source file.
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))
