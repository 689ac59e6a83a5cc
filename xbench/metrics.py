"""What a run reports at each evaluation, and how to show it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xbench.words import counted

EMA_PREFIX = "ema_"


@dataclass(frozen=True)
class Metric:
    """One number of an evaluation.

    Attributes:
        name: Its key in `evals.jsonl`, `train.best_by` and `xbench stats --metric`.
        higher_is_better: None if that is not known. Such a metric cannot pick the best checkpoint.
        title: What to call it in progress lines and reports, if not `name`.
        percent: Whether it runs from 0 to 100.
    """

    name: str
    higher_is_better: bool | None = True
    title: str = ""
    percent: bool = False

    @property
    def label(self) -> str:
        return self.title or self.name

    def format(self, value: float | None, sign: str = "") -> str:
        """A log holds None for a value that was not finite."""
        return "nan" if value is None else f"{value:{sign}.{2 if self.percent else 4}f}"

    def of_ema(self) -> "Metric":
        return replace(self, name=EMA_PREFIX + self.name, title=f"EMA {self.label}")


LOSS = Metric("loss", higher_is_better=False)


def accuracy_metrics(classes: int) -> list[Metric]:
    """Among five classes or fewer, top-5 would always be 100."""
    return [Metric(f"top{k}", title=f"top-{k}", percent=True) for k in ((1, 5) if classes > 5 else (1,))]


def without_nan(line: Mapping[str, Any]) -> dict[str, Any]:
    """Strict JSON has no NaN or infinity, so they become None."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in line.items()
    }


def describe_scores(line: Mapping[str, Any], metrics: Sequence[Metric]) -> str:
    """A line of evals.jsonl, for people."""
    shown = [f"{metric.label} {metric.format(line[metric.name])}" for metric in metrics if metric.name in line]
    text = "  ".join([*shown, f"on {counted(line['count'], 'image')}"])
    averaged = metrics[0].of_ema()
    return f"{text}  ({averaged.label} {averaged.format(line[averaged.name])})" if averaged.name in line else text
