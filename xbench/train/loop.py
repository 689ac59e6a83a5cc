"""The training loop: when to log, evaluate, save and stop."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from xbench.data import Batch
from xbench.errors import RunError, UserError
from xbench.rundir import run
from xbench.rundir.checkpoints import Checkpoint
from xbench.rundir.writer import RunWriter
from xbench.train.evaluator import Evaluator, describe_scores
from xbench.train.interrupt import StopRequest
from xbench.train.journal import Journal
from xbench.train.progress import Display
from xbench.train.schedule import Schedule
from xbench.train.stepper import Stepper


@dataclass
class Loop:
    step: Stepper
    schedule: Schedule
    evaluator: Evaluator
    journal: Journal
    writer: RunWriter | None
    display: Display
    best: dict[str, Any] | None = None
    last_eval: run.Line | None = None
    saved_at: float = field(default_factory=time.monotonic)

    def run(self, batches: Iterable[Batch], last_step: int, request: StopRequest) -> bool:
        """Train up to `last_step`. Returns whether a signal stopped it earlier."""
        config, world = self.step.config, self.step.backend.world
        vote: Callable[[], list[int]] | None = None
        with ExitStack() as trace:
            for batch in self.journal.timed(batches):
                done, lr = batch.step + 1, self.schedule(batch.step)
                self._profile(done, trace)
                self.journal.add(batch, lr, self.step(batch, lr))

                if world.size == 1 or self._evaluates_at(done):  # an evaluation would wait for the others anyway
                    vote = world.vote(request.signal, self._overdue())
                stop, overdue = vote() if vote else (0, 0)
                leave = bool(stop) and done < last_step
                evaluate = self._evaluates_at(done) and not leave  # a launcher does not wait long after its signal
                save = bool(stop or overdue) or done == last_step or _every(config.run.checkpoint_steps, done)
                if evaluate or save or _every(config.run.log_every, done):
                    self.journal.flush()
                too_many = len(self.journal.unreadable) > config.data.max_unreadable
                with self.journal.paused():
                    if (evaluate and self._evaluate(done)) or save or too_many:
                        self._save(done)
                if too_many:
                    raise UserError(
                        f"{len(self.journal.unreadable)} training files are unreadable, more than data.max_unreadable="
                        f"{config.data.max_unreadable}; {run.UNREADABLE} names them. Repair the data, "
                        "or raise the limit to resume with stand-ins"
                    )
                if leave:
                    return True
                if done < last_step:  # counted during the next step, so that no process waits for another here
                    vote = world.vote(request.signal, self._overdue())
        return False

    def restore(self, checkpoint: Checkpoint) -> None:
        self.step.restore(checkpoint)
        self.best, self.last_eval = checkpoint.state["best"], checkpoint.state["last_eval"]
        self.journal.unreadable = checkpoint.state["unreadable"]
        if self._evaluates_at(checkpoint.step) and checkpoint.evaluated_step < checkpoint.step:
            self._evaluate(checkpoint.step)  # the last leg saved without it
            self._save(checkpoint.step)

    def _evaluates_at(self, done: int) -> bool:
        epochs = self.step.config.train.eval_every
        return done == self.step.plan.total_steps or _every(epochs * self.schedule.steps_per_epoch, done)

    def _evaluate(self, done: int) -> bool:
        """Returns whether this is the best evaluation so far."""
        ema = self.step.ema
        try:
            raw, *averaged = (s.summary() for s in self.evaluator([self.step.model, *([ema.module] if ema else [])]))
        except Exception:
            self._save(done, alone=True)  # the training so far is sound
            raise
        line = {"step": done, "epoch": done // self.schedule.steps_per_epoch, **raw}
        line |= {f"ema_{name}": scores[name] for scores in averaged for name in ("top1", "top5", "loss")}
        self.journal.report_unreadable(done, self.evaluator.unreadable)
        self.journal.write(run.EVALS, [line])
        self.display.say(f"epoch {line['epoch']}  {describe_scores(line)}")
        self.last_eval = line
        if self.best and line["top1"] <= self.best["top1"]:
            return False
        self.best = {"step": done, "top1": line["top1"]}
        return True

    def _overdue(self) -> bool:
        minutes = self.step.config.run.checkpoint_minutes
        return minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes

    def _save(self, done: int, *, alone: bool = False) -> None:
        """`alone` waits for no other process, since after a failure they may be anywhere."""
        tensors, state = self.step.snapshot()
        if alone:
            _check_finite(tensors, done)
        else:
            self.step.backend.world.from_main(lambda: _check_finite(tensors, done))
        state |= {"best": self.best, "last_eval": self.last_eval, "unreadable": list(self.journal.unreadable)}
        if self.writer:
            self.writer.save(Checkpoint(done, tensors, state), self.best["step"] if self.best else None)
        self.saved_at = time.monotonic()

    def _profile(self, step: int, trace: ExitStack) -> None:
        first, last = self.step.config.run.profile or (0, -1)
        if step == first and self.writer:
            folder = self.writer.dir / "profile"
            folder.mkdir(exist_ok=True)
            trace.enter_context(self.step.backend.profile(folder))
        elif step == last + 1:
            trace.close()


def _check_finite(tensors: dict[str, Tensor], done: int) -> None:
    """A step's loss is computed before its update, so the log cannot vouch for the weights after it."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
            raise RunError(f"{name} is not finite after step {done}, so it was not saved. Try a lower optim.lr")


def _every(period: int | None, step: int) -> bool:
    return bool(period and step % period == 0)
