"""Scoring a model's output on the host, and putting together the scores of a validation set's parts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xbench.data.arrays import Arrays
from xbench.device.tracing import Tensors
from xbench.errors import UserError
from xbench.metrics import EMA_PREFIX
from xbench.tasks import BuiltInTask, Task

_TAKEN_NAMES = ("step", "epoch", "count", "loss")


class Scored(NamedTuple):
    """Some samples' losses and scores, in order, and their counts."""

    losses: NDArray[np.float64]
    scores: Arrays
    counts: Arrays


@torch.no_grad()
def score_batch(task: Task, output: Any, batch: Tensors) -> Scored:
    rows = len(next(iter(batch.values())))
    scores, counts = (_arrays(name, getattr(task, name)(output, batch)) for name in ("scores", "counts"))
    for name, values in scores.items():
        if values.shape[:1] != (rows,):
            raise UserError(
                f"the task's score {name!r} is shaped {values.shape} for {rows} samples. "
                "A score has one entry a sample; a total over the batch belongs in counts()"
            )
    losses = scores["losses"] if isinstance(task, BuiltInTask) else task.losses(output, batch).double().numpy()
    wide = {
        name: values.astype(np.float64 if values.dtype.kind == "f" else np.int64) for name, values in counts.items()
    }
    return Scored(losses, scores, wide)


def joined(parts: Sequence[Scored]) -> Scored:
    first = parts[0]
    forms = [
        ({name: v.shape[1:] for name, v in part.scores.items()}, {name: v.shape for name, v in part.counts.items()})
        for part in parts
    ]
    if other := next((form for form in forms if form != forms[0]), None):
        raise UserError(
            f"the task's scores and counts must have the same names and shapes in every batch, but were {forms[0]} "
            f"and then {other}. With bincount, give minlength"
        )
    scores = {name: np.concatenate([part.scores[name] for part in parts]) for name in first.scores}
    counts = {name: np.asarray(sum(part.counts[name] for part in parts)) for name in first.counts}
    return Scored(np.concatenate([part.losses for part in parts]), scores, counts)


@dataclass(frozen=True)
class Scores:
    """A validation set's results.

    Each of the task's scores is an attribute, with one entry for each image in the set's order. For classification
    these are `labels`, `predictions`, `confidences`, `ranks` and `losses`. An unreadable image has -1 or NaN.
    """

    task: Task
    readable: NDArray[np.bool_]
    scored: Scored  # of the readable images

    def __getattr__(self, name: str) -> NDArray[Any]:
        scored = vars(self).get("scored")
        by_name = {"losses": scored.losses, **scored.scores} if scored else {}
        if name not in by_name:
            raise AttributeError(f"there is no score {name!r}; the task has {', '.join(by_name)}")
        values = by_name[name]
        missing = {"f": np.nan, "i": -1}.get(values.dtype.kind, 0)
        every_image = np.full((len(self.readable), *values.shape[1:]), missing, values.dtype)
        every_image[self.readable] = values
        return every_image

    def summary(self) -> dict[str, float]:
        """The task's metrics, the mean loss, and the count of images."""
        losses, scores, counts = self.scored
        with np.errstate(divide="ignore", invalid="ignore"):  # a class that is absent gives NaN, which is shown
            metrics = self.task.summarize(scores, counts)
        return {**_checked_metrics(metrics), "loss": _mean(losses), "count": len(losses)}


def _mean(values: NDArray[np.float64]) -> float:
    return math.fsum(values) / len(values) if np.isfinite(values).all() else float(values.mean())


def _arrays(method: str, values: Any) -> Arrays:
    if not isinstance(values, Mapping):
        raise UserError(f"the task's {method}() must return a mapping from names to tensors")
    return {name: np.array(v.detach().numpy() if isinstance(v, Tensor) else v) for name, v in values.items()}


def _checked_metrics(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping) or any(np.size(np.asarray(value)) != 1 for value in metrics.values()):
        raise UserError("the task's summarize() must return a mapping from names to single numbers")
    if taken := [name for name in metrics if name in _TAKEN_NAMES or name.startswith(EMA_PREFIX)]:
        raise UserError(f"the task has a metric called {taken[0]!r}, but evals.jsonl has its own; rename it")
    return {name: float(np.asarray(value).item()) for name, value in metrics.items()}
