"""The training loop: when to log, evaluate, save and stop."""

from collections.abc import Callable, Iterable

from xbench.data import Batch
from xbench.errors import UserError
from xbench.metrics import EMA_PREFIX
from xbench.rundir import run
from xbench.rundir.checkpoints import Checkpoint
from xbench.rundir.writer import RunWriter
from xbench.train.checkpointer import Checkpointer
from xbench.train.interrupt import StopRequest
from xbench.train.journal import Journal
from xbench.train.leaderboard import Leaderboard
from xbench.train.observers.audience import Audience
from xbench.train.trainer import Trainer
from xbench.words import counted


class Loop:
    def __init__(self, trainer: Trainer, writer: RunWriter | None, audience: Audience, say: Callable[[str], None]):
        self._trainer, self._audience = trainer, audience
        self._config, self._world = trainer.config, trainer.backend.world
        self._journal = Journal(trainer.plan, trainer.backend, writer, audience, say)
        self.leaderboard = Leaderboard(trainer.prepared.best_by)
        self.checkpointer = Checkpointer(trainer.step, self._journal, self.leaderboard, writer, audience)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.checkpointer.restore(checkpoint)
        if self._evaluates_at(checkpoint.step) and checkpoint.evaluated_step < checkpoint.step:
            self._evaluate(checkpoint.step)  # the last leg saved without it
            self.checkpointer.save(checkpoint.step)

    def run(self, batches: Iterable[Batch], steps: range, request: StopRequest) -> str | None:
        """Train through `steps`. Returns `signal` or `observer` if one of those ended it earlier."""
        if steps and self._observer_says_stop():
            return "observer"
        trainer, world, checkpointer = self._trainer, self._world, self.checkpointer
        vote: Callable[[], list[int]] | None = None
        for batch in self._journal.timed(batches):
            done, lr = batch.step + 1, trainer.schedule(batch.step)
            is_last = done == steps.stop
            self._audience.tell("before_step", done)
            self._journal.add(batch, lr, trainer.step(batch, lr))

            if world.size == 1 or self._evaluates_at(done):  # an evaluation would wait for the others anyway
                vote = world.vote(request.signal, checkpointer.is_overdue())
            signalled, overdue = vote() if vote else (0, 0)
            leaves = bool(signalled) and not is_last
            evaluates = self._evaluates_at(done) and not leaves  # a launcher does not wait long after its signal
            saves = bool(signalled or overdue) or is_last or _every(self._config.run.checkpoint_steps, done)
            if evaluates or saves or _every(self._config.run.log_every, done):
                observer_stops = self._take_stock(done, evaluates=evaluates, saves=saves)
                if leaves:
                    return "signal"
                if observer_stops and done < trainer.total_steps:
                    return "observer"
            if not is_last:  # counted during the next step, so that no process waits for another here
                vote = world.vote(request.signal, checkpointer.is_overdue())
        return None

    def _take_stock(self, done: int, *, evaluates: bool, saves: bool) -> bool:
        """Log, evaluate and save, in that order. Returns whether an observer has asked to stop."""
        self.checkpointer.raise_if_failed()
        self._journal.flush()
        unreadable, allowed = len(self._journal.unreadable), self._config.data.max_unreadable
        with self._journal.paused():
            is_best = evaluates and self._evaluate(done)
            saves = saves or is_best or unreadable > allowed
            if saves:
                self.checkpointer.save(done)
            stops = self._observer_says_stop()
            if stops and not saves:
                self.checkpointer.save(done)
        if unreadable > allowed:
            raise UserError(
                f"{counted(unreadable, 'training file is', 'training files are')} unreadable, more than "
                f"data.max_unreadable={allowed}; {run.UNREADABLE} names them. Repair the data, "
                "or raise the limit to resume with stand-ins"
            )
        return stops

    def _observer_says_stop(self) -> bool:
        (stops,) = self._world.maximum(self._audience.stopped_by is not None)
        return bool(stops)

    def _evaluates_at(self, done: int) -> bool:
        period = self._config.train.eval_every * self._trainer.schedule.steps_per_epoch
        return done == self._trainer.total_steps or _every(period, done)

    def _evaluate(self, done: int) -> bool:
        """Returns whether this is the best evaluation so far."""
        step, evaluator = self._trainer.step, self._trainer.evaluator
        try:
            raw, *averaged = (s.summary() for s in evaluator([step.model, *([step.ema.module] if step.ema else [])]))
            self.leaderboard.check(raw)
        except Exception:
            self.checkpointer.save(done, alone=True)  # the training so far is sound
            raise
        line = {"step": done, "epoch": done // self._trainer.schedule.steps_per_epoch, **raw}
        line |= {EMA_PREFIX + name: value for scores in averaged for name, value in scores.items() if name != "count"}
        self._journal.report_unreadable(done, evaluator.unreadable)
        self._journal.write(run.EVALS, [line])
        self._audience.tell("on_evaluation", line)
        return self.leaderboard.add(line)


def _every(period: int | None, step: int) -> bool:
    return bool(period and step % period == 0)
