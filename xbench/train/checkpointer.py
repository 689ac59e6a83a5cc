"""The one owner of what is saved, when, and in which order."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from torch import Tensor

from xbench.device.tracing import Tensors
from xbench.errors import RunError
from xbench.rundir import run
from xbench.rundir.checkpoints import Checkpoint, checkpoint_path
from xbench.rundir.writer import RunWriter
from xbench.train.journal import Journal
from xbench.train.leaderboard import Leaderboard
from xbench.train.observers.audience import Audience
from xbench.train.state import EMA, MODEL
from xbench.train.stepper import Stepper


class Stateful(Protocol):
    def snapshot(self) -> tuple[Tensors, dict[str, Any]]:
        """Its tensors as copies on the CPU, and the rest of its state as JSON."""

    def restore(self, checkpoint: Checkpoint) -> None: ...


class Checkpointer:
    """Every rank has one, and all call `save` together. Only that of rank 0 has a writer."""

    def __init__(
        self, step: Stepper, journal: Journal, leaderboard: Leaderboard, writer: RunWriter | None, audience: Audience
    ) -> None:
        self._parts: tuple[Stateful, ...] = (step, leaderboard, journal)
        self._journal, self._leaderboard, self._writer, self._audience = journal, leaderboard, writer, audience
        self._plan, self._world = step.plan, step.backend.world
        self._thread = ThreadPoolExecutor(1, "xbench-checkpoint")
        self._writing: Future | None = None
        self._saved_at = time.monotonic()
        self._infinite_at_start = _infinite(step.backend.fetch_on_main(step.model.state_dict(prefix=MODEL)))

    def restore(self, checkpoint: Checkpoint) -> None:
        self._infinite_at_start |= _infinite(checkpoint.tensors)
        for part in self._parts:
            part.restore(checkpoint)

    def is_overdue(self) -> bool:
        minutes = self._plan.config.run.checkpoint_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(self, step: int, *, alone: bool = False) -> None:
        """Log, then copy the state, and leave the writing to a thread.

        `alone` waits for no other process, since after a failure they may be anywhere.
        """
        self._journal.flush()
        tensors: Tensors = {}
        state: dict[str, Any] = {}
        for part_tensors, part_state in (part.snapshot() for part in self._parts):
            tensors |= part_tensors
            state |= part_state
        if alone:
            _check_finite(tensors, self._infinite_at_start, step)
        else:
            self._world.from_main(lambda: _check_finite(tensors, self._infinite_at_start, step))
        if self._writer:
            self._wait()
            checkpoint, best = self._writer.checkpoint_of(step, tensors, state), self._leaderboard.best
            self._writing = self._thread.submit(self._write, checkpoint, best and best["step"])
            if self._audience.listens_to("on_save"):
                self._wait()
                self._audience.tell("on_save", step, checkpoint_path(self._writer.dir / run.CHECKPOINTS, step))
        self._saved_at = time.monotonic()

    def raise_if_failed(self) -> None:
        """Without waiting for a write that is still under way."""
        if self._writing and self._writing.done():
            self._wait()

    def close(self) -> None:
        """Wait for the last write."""
        try:
            self._wait()
        finally:
            self._thread.shutdown()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, checkpoint: Checkpoint, best_step: Any) -> None:
        assert self._writer
        self._writer.save(checkpoint, best_step)


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _infinite(tensors: Tensors) -> Tensors:
    """Where each tensor that has infinite entries has them, such as an attention mask."""
    return {name: tensor.isinf() for name, tensor in tensors.items() if not _is_finite(tensor)}


def _check_finite(tensors: Tensors, infinite_at_start: Tensors, step: int) -> None:
    """A step's loss is computed before its update, so the log cannot vouch for the weights after it."""
    for name, tensor in tensors.items():
        if _is_finite(tensor):
            continue
        meant = infinite_at_start.get(MODEL + name.removeprefix(EMA) if name.startswith(EMA) else name)
        if meant is None or not (tensor.isfinite() | (tensor.isinf() & meant)).all():
            raise RunError(f"{name} is not finite after step {step}, so it was not saved. Try a lower optim.lr")
