"""A run's best evaluation: its step, and the metric that made it the best."""

from dataclasses import dataclass

from xbench.metrics import EMA_PREFIX, Metric
from xbench.rundir.run import EVALS, Run, read_lines


@dataclass(frozen=True)
class Best:
    step: int
    by_ema: bool
    score: str  # the metric with its value, for people


def best_of(run: Run) -> Best | None:
    """None before the first evaluation."""
    step = run.manifest.get("best_step")
    if not step:
        return None
    # train.best_by may change at a resume, and what counts is the one in force at that step.
    leg = next((leg for leg in reversed(run.legs) if leg["start_step"] < step), run.legs[-1])
    name = leg["plan"]["best_by"]
    known = {metric.name: metric for plain in run.metrics for metric in (plain, plain.of_ema())}
    metric = known.get(name, Metric(name))
    line = next((line for line in read_lines(run.dir / EVALS, skip_damaged=True) if line["step"] == step), {})
    is_logged = isinstance(line.get(name), int | float)
    score = f"{metric.label} {metric.format(line[name])}" if is_logged else metric.label
    return Best(step, name.startswith(EMA_PREFIX), score)
