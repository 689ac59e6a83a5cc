"""The base class of whatever watches a run."""

from dataclasses import dataclass
from pathlib import Path

from xbench.config.schema import Config
from xbench.metrics import Metric
from xbench.rundir.run import Line


@dataclass(frozen=True)
class Start:
    """What an observer is told when a run starts or resumes.

    Attributes:
        steps: Those that are about to run, counted from 0.
        metrics: The task's, with the main one first.
        best_by: The metric that picks the best checkpoint.
        evals: The evaluations before a resume, so that an observer needs no saved state.
    """

    dir: Path
    config: Config
    steps: range
    metrics: list[Metric]
    best_by: Metric
    evals: list[Line]


class Observer:
    """Sees a run's reduced values, on rank 0, and never changes a step. Override what you need.

    `on_start`, `on_log`, `on_evaluation` and `on_save` may return True to have all processes save and stop.
    An error in `on_start` stops the run before its first step. A later one is shown, and training goes on
    without that observer.
    """

    def on_start(self, start: Start) -> bool | None:
        """Before the first step of each start or resume."""

    def before_step(self, step: int) -> None:
        """Before each step, counted from 1. Nothing is known of it yet."""

    def on_log(self, steps: list[Line], speed: Line) -> bool | None:
        """At each logging point, with the new lines of steps.jsonl and the one of timing.jsonl."""

    def on_evaluation(self, line: Line) -> bool | None:
        """After each evaluation, with its line of evals.jsonl."""

    def on_save(self, step: int, path: Path) -> bool | None:
        """Once a checkpoint is whole on the disk. Training waits for the write if an observer overrides this."""

    def on_end(self, status: str) -> None:
        """After the last save, with `finished`, `stopped`, `interrupted` or `failed`."""
