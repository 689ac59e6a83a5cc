"""What the user sees: a progress bar on a terminal, plain lines elsewhere."""

from datetime import timedelta
from importlib.util import find_spec
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from xbench.metrics import describe_scores
from xbench.rundir.run import Line
from xbench.train.observers.observer import Observer, Start


class Display(Observer):
    def __init__(self, silent: bool) -> None:
        self._console = Console(quiet=silent, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None

    def say(self, text: str) -> None:
        self._console.print(text)

    def on_start(self, start: Start) -> None:
        self._start, console = start, self._console
        can_redraw = find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
        if can_redraw and not console.quiet:
            columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=console, refresh_per_second=4, transient=True)
            self._bar.add_task("starting", total=start.steps.stop, completed=start.steps.start)
            self._bar.start()

    def before_step(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step - 1)

    def on_log(self, steps: list[Line], speed: Line) -> None:
        step, last, rate = speed["step"], self._start.steps.stop, speed["images_per_s"]
        left = timedelta(seconds=round((last - step) * self._start.config.train.global_batch / max(rate, 0.01)))
        loss, lr = fmean(line["loss"] for line in steps), steps[-1]["lr"]
        text = (
            f"mean loss {loss:.4f}  lr {lr:.2e}  {rate:,.0f} images/s  data wait {speed['data_wait']:.0%}  {left} left"
        )
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=text, completed=step)
        else:
            self.say(f"step {step}/{last}  {text}")

    def on_evaluation(self, line: Line) -> None:
        self.say(f"epoch {line['epoch']}  {describe_scores(line, self._start.metrics)}")

    def on_end(self, status: str) -> None:
        if self._bar:
            self._bar.stop()
