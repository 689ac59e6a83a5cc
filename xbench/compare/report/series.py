"""Sorting runs into series, each the seeds of one experiment, and reducing their logs to curves."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbench.compare.groups import experiment_of, precision_of
from xbench.compare.side import devices_of, in_turn
from xbench.rundir.run import Run

MOST_POINTS = 300  # in a curve, so that the page stays small however long the run

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    runs: list[Run]

    @property
    def name(self) -> str:
        """The one run's folder, the folder that holds them all, or else the first's."""
        folders = [run.dir for run in self.runs]
        if len(folders) == 1:
            return str(folders[0])
        siblings = len({folder.parent for folder in folders}) == 1
        prefix = os.path.commonprefix(list(map(str, folders)))  # noqa: RUF071  (by character, to give seed-*)
        return f"{prefix}*" if siblings else f"{folders[0]} and {len(folders) - 1} more"


@dataclass(frozen=True)
class Curve:
    epochs: Values
    mean: Values
    low: Values
    high: Values


def sort_into_series(runs: Sequence[Run]) -> list[Series]:
    """Runs that differ only in their seed go together; a seed that comes again starts a new series."""
    series: list[Series] = []
    for run in runs:
        for candidate in series:
            is_new_seed = all(other.config.seed != run.config.seed for other in candidate.runs)
            if is_new_seed and _experiment(candidate.runs[0]) == _experiment(run):
                candidate.runs.append(run)
                break
        else:
            series.append(Series([run]))
    return series


def closest_pair(a: Series, b: Series) -> tuple[Run, Run]:
    """Runs with the same seed, if there are any, since only those can agree step by step."""
    twins = ((x, y) for x in a.runs for y in b.runs if x.config.seed == y.config.seed)
    return next(twins, (a.runs[0], b.runs[0]))


def curve(series: Series, log: str, field: str) -> Curve | None:
    """The mean and range over seeds of one field of `steps`, `evals` or `timing`, averaged over short spans."""
    points = [_points(getattr(run, log), field) for run in series.runs]
    steps = np.unique(np.concatenate([logged_steps for logged_steps, _ in points]))
    if not len(steps):
        return None
    span = -(-len(steps) // MOST_POINTS)
    spans = np.arange(len(steps)) // span
    table = np.array(
        [_means(spans[np.searchsorted(steps, logged_steps)], values, spans[-1] + 1) for logged_steps, values in points]
    )
    epochs = _means(spans, steps, spans[-1] + 1) / series.runs[0].legs[-1]["plan"]["steps_per_epoch"]
    return Curve(epochs, np.nanmean(table, axis=0), np.nanmin(table, axis=0), np.nanmax(table, axis=0))


def _experiment(run: Run) -> tuple[Any, ...]:
    hardware = in_turn(f"{devices_of(leg)} ({leg['plan']['backend']})" for leg in run.legs)
    return experiment_of(run), precision_of(run), hardware


def _points(lines: list[dict[str, Any]], field: str) -> tuple[Values, Values]:
    steps = np.array([line["step"] for line in lines], dtype=float)
    values = np.array([line.get(field) for line in lines], dtype=float)
    return steps[np.isfinite(values)], values[np.isfinite(values)]


def _means(spans: NDArray[np.int64], values: Values, count: int) -> Values:
    """NaN for a span that a run has not reached."""
    with np.errstate(invalid="ignore"):
        return np.bincount(spans, values, count) / np.bincount(spans, minlength=count)
