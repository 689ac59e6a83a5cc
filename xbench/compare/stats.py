"""Whether a difference is more than seed noise. Scores are taken to be independent and normal."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtr, stdtrit  # Student's t and its inverse, without the cost of scipy.stats

DIFFERENT = "different"
EQUIVALENT = "equivalent within the margin"
NOT_ENOUGH = "not enough runs"
WITHIN_NOISE = "within noise"
OUTSIDE_NOISE = "outside noise"

WELCH = "Welch's t-test"

DEFAULT_LEVEL = 0.95
DEFAULT_MARGIN = 0.3  # points of accuracy
POWER = 0.8  # the chance of a verdict that `runs_needed` aims for
MOST_RUNS = 10_000

Interval = tuple[float, float]


@dataclass(frozen=True)
class Summary:
    n: int
    mean: float
    std: float | None  # None for a single run
    interval: Interval | None  # of the mean


@dataclass(frozen=True)
class Comparison:
    """`b` against `a`; `difference` and `interval` are of b - a."""

    verdict: str
    method: str
    difference: float
    text: str
    interval: Interval | None = None
    p_value: float | None = None
    within_margin: bool | None = None
    runs_needed: int | None = None  # in each group, those already run included


def summarise(values: Sequence[float], level: float = DEFAULT_LEVEL) -> Summary:
    n, mean = len(values), statistics.mean(values)
    if n == 1:
        return Summary(n, mean, None, None)
    std = statistics.stdev(values)
    return Summary(n, mean, std, _interval(mean, std / math.sqrt(n), n - 1, level))


def compare(
    a: Sequence[float],
    b: Sequence[float],
    *,
    paired: bool = False,
    margin: float = DEFAULT_MARGIN,
    level: float = DEFAULT_LEVEL,
) -> Comparison:
    """Two groups, or one run against a group. With `paired`, `a[i]` and `b[i]` share a seed."""
    difference = statistics.mean(b) - statistics.mean(a)
    if len(a) == len(b) == 1:
        text = "one run against one cannot tell a difference from seed noise; run at least 3 seeds on one side"
        return Comparison(NOT_ENOUGH, "none", difference, text)
    if len(a) == 1 or len(b) == 1:
        return _one_against_group(difference, max(a, b, key=len), level)
    if paired:
        variance = statistics.variance([y - x for x, y in zip(a, b, strict=True)])
        noise = _Noise("paired t-test", math.sqrt(variance / len(a)), len(a) - 1, variance, groups=1)
    else:
        noise = _welch(a, b)
    return _two_groups(difference, noise, min(len(a), len(b)), margin, level)


@dataclass(frozen=True)
class _Noise:
    method: str
    error: float  # standard error of the difference
    freedom: float
    variance: float  # of the difference between one run of each group
    groups: int  # that each lend n - 1 degrees of freedom


def _welch(a: Sequence[float], b: Sequence[float]) -> _Noise:
    var_a, var_b = statistics.variance(a), statistics.variance(b)
    total = var_a / len(a) + var_b / len(b)
    share = var_a / len(a) / total if total else 0.5
    freedom = 1 / (share**2 / (len(a) - 1) + (1 - share) ** 2 / (len(b) - 1))
    return _Noise(WELCH, math.sqrt(total), freedom, var_a + var_b, groups=2)


def _two_groups(difference: float, noise: _Noise, runs: int, margin: float, level: float) -> Comparison:
    interval = _interval(difference, noise.error, noise.freedom, level)
    p_value = _p_value(difference, noise.error, noise.freedom)
    # Two one-sided tests: each edge of the margin must be ruled out at the level.
    within = abs(difference) + _quantile(level, noise.freedom) * noise.error < margin
    needed = None
    if p_value < 1 - level:
        verdict = DIFFERENT
        text = "more than seed noise explains" + (f", though within the margin of {margin:g}" if within else "")
    elif within:
        verdict, text = EQUIVALENT, f"a difference of {margin:g} or more is ruled out"
    else:
        needed = _runs_needed(difference, noise, runs, margin, level)
        count = f"about {needed}" if needed else f"over {MOST_RUNS:,}"
        verdict = NOT_ENOUGH
        text = (
            f"the true difference could be 0, or as large as {margin:g}; telling which needs {count} runs in each group"
        )
    return Comparison(verdict, noise.method, difference, text, interval, p_value, within, needed)


def _runs_needed(difference: float, noise: _Noise, runs: int, margin: float, level: float) -> int | None:
    """The fewest runs that give either verdict with chance POWER, if the truth is as now estimated."""

    def enough(n: int) -> bool:
        error, freedom = math.sqrt(noise.variance / n), noise.groups * (n - 1)
        to_differ = _quantile((1 + level) / 2, freedom) + _quantile(POWER, freedom)
        to_agree = _quantile(level, freedom) + _quantile((1 + POWER) / 2, freedom)
        return to_differ * error <= abs(difference) or to_agree * error <= margin - abs(difference)

    counts = range(runs + 1, MOST_RUNS + 1)
    index = bisect_left(counts, True, key=enough)
    return counts[index] if index < len(counts) else None


def _one_against_group(difference: float, group: Sequence[float], level: float) -> Comparison:
    """A prediction interval: the lone run's own noise counts as well as that of the group's mean."""
    n, mean = len(group), statistics.mean(group)
    error = statistics.stdev(group) * math.sqrt(1 + 1 / n)
    p_value = _p_value(difference, error, n - 1)
    low, high = _interval(mean, error, n - 1, level)
    text = f"{level * 100:g}% of reruns are expected between {low:.5g} and {high:.5g}, judging by the group of {n}"
    verdict = OUTSIDE_NOISE if p_value < 1 - level else WITHIN_NOISE
    interval = _interval(difference, error, n - 1, level)
    return Comparison(verdict, "prediction interval", difference, text, interval, p_value)


def _quantile(probability: float, freedom: float) -> float:
    return float(stdtrit(freedom, probability))


def _interval(centre: float, error: float, freedom: float, level: float) -> Interval:
    reach = _quantile((1 + level) / 2, freedom) * error
    return centre - reach, centre + reach


def _p_value(difference: float, error: float, freedom: float) -> float:
    if not error:
        return 0.0 if difference else 1.0
    return 2 * float(stdtr(freedom, -abs(difference) / error))
