"""The report's sections: results, curves, mistakes, differences and the record of each run."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from xbench.compare.diff import Diff, diff
from xbench.compare.groups import Group, are_paired, precision_of, score_runs
from xbench.compare.logs import read_evaluation
from xbench.compare.report.confusion import mistakes_section
from xbench.compare.report.markup import Markup, facts, join, table, tag
from xbench.compare.report.plots import line_style, plot_curves, plot_drift
from xbench.compare.report.series import Outline, Series, closest_pair, curve, sort_into_series
from xbench.compare.side import devices_of, in_turn
from xbench.compare.stats import DEFAULT_LEVEL, DIFFERENT, compare, summarise
from xbench.config import dump_config
from xbench.metrics import LOSS, Metric, describe_scores
from xbench.rundir.identity import parts_of
from xbench.rundir.run import EVALS, STEPS, TIMING, Run

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">"""
)

_CURVES = (
    ("Training loss", STEPS, "loss"),
    ("Learning rate", STEPS, "lr"),
    ("Evaluation loss", EVALS, "loss"),
    ("Gradient norm", STEPS, "grad_norm"),
    ("Images per second", TIMING, "images_per_s"),
)


def render(runs: Sequence[Run], title: str = "xbench report") -> str:
    """The page, with the first run's series as the baseline. It loads nothing and runs no script."""
    series = sort_into_series(runs)
    style = Markup(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))
    body = tag(
        "body",
        tag("h1", title),
        *_damage(series),
        _results(series),
        _curves(series),
        mistakes_section(series, _label),
        *(_difference(series, index) for index in range(1, len(series))),
        tag("h2", "Runs"),
        *(
            _run_section(run, outline, index)
            for index, each in enumerate(series)
            for run, outline in zip(each.runs, each.outlines, strict=True)
        ),
    )
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _label(index: int, name: object) -> Markup:
    colour, _, dashes = line_style(index)
    return join([tag("span", class_="swatch", style=f"border-top: 3px {dashes} {colour}"), name])


def _damage(series: Sequence[Series]) -> Iterator[Markup]:
    for each in series:
        for run, outline in zip(each.runs, each.outlines, strict=True):
            for name, damage in outline.damage.items():
                yield tag("p", tag("strong", f"{run.dir / name} is damaged"), f": {damage}. Its curves may be wrong.")


def _results(series: Sequence[Series]) -> Markup:
    groups = [score_runs(each.name, each.runs) for each in series]
    labels = list(dict.fromkeys(each.runs[0].metrics[0].label for each in series))
    rows = [
        [
            _label(index, each.name),
            ", ".join(str(run.config.seed) for run in each.runs),
            f"{in_turn(map(devices_of, each.runs[0].legs))}, {precision_of(each.runs[0])}",
            *_scores(group, named=len(labels) > 1),
            _against(groups[0], group) if index else "baseline",
        ]
        for index, (each, group) in enumerate(zip(series, groups, strict=True))
    ]
    final = f"Final {labels[0] if len(labels) == 1 else 'score'}"
    header = ("Runs", "Seeds", "Hardware", final, f"{DEFAULT_LEVEL:.0%} interval", "Against the baseline")
    return join([table(header, rows), *(tag("p", note, class_="note") for group in groups for note in group.notes)])


def _scores(group: Group, *, named: bool) -> tuple[str, str]:
    if not (group.values and group.metric):
        return "-", "-"
    summary, show = summarise(group.values), group.metric.format
    mean = f"{group.metric.label} {show(summary.mean)}" if named else show(summary.mean)
    if summary.interval is None:
        return mean, "-"
    return f"{mean} ± {show(summary.std)}", " to ".join(map(show, summary.interval))


def _against(baseline: Group, group: Group) -> object:
    metric = group.metric
    if not (baseline.values and group.values and metric and metric == baseline.metric):
        return "-"
    comparison = compare(baseline.values, group.values, paired=are_paired(baseline, group))
    verdict, text = comparison.verdict, comparison.text
    if not metric.percent and comparison.within_margin is not None:  # the default margin is in points of accuracy
        verdict = DIFFERENT if verdict == DIFFERENT else "no difference shown"
        text = f"p = {comparison.p_value:.2g}; `xbench stats --margin` can test for equivalence"
    return join([f"{metric.format(comparison.difference, '+')}, ", tag("strong", verdict), f": {text}"])


def _caption(metric: Metric) -> str:
    label = metric.label.capitalize() if metric.title.islower() else metric.label
    return f"{label} (%)" if metric.percent else label


def _figure(caption: str, svg: str) -> Markup:
    return tag("figure", tag("figcaption", caption), Markup(svg))


def _curves(series: Sequence[Series]) -> Markup:
    metrics = {metric.name: metric for each in series for metric in each.runs[0].metrics if metric.name != LOSS.name}
    averaged = [each.runs[0].metrics[0].of_ema() for each in series]
    scores = dict.fromkeys((_caption(metric), EVALS, metric.name) for metric in (*metrics.values(), *averaged))
    figures = []
    for caption, log, field in (*scores, *_CURVES):
        curves = [curve(each, log, field) for each in series]
        if any(curves):
            figures.append(_figure(caption, plot_curves(curves)))
    has_seeds = any(len(each.runs) > 1 for each in series)
    key = "A line is the mean over seeds, its band their range, and ± their standard deviation."
    return join([tag("div", *figures, class_="plots"), tag("p", key, class_="note") if has_seeds else ""])


def _difference(series: Sequence[Series], index: int) -> Markup:
    a, b = closest_pair(series[0], series[index])
    result = diff(a, b)
    rows = [(item.category, item.title, item.a, item.b, item.why) for item in result.findings]
    words = tag(
        "div",
        facts([("A", _label(0, a.dir)), ("B", _label(index, b.dir))]),
        tag("p", tag("strong", result.verdict)),
        tag("p", result.drift.text) if result.drift else "",
        table(("Kind", "Difference", "A", "B", "Why it matters"), rows) if rows else "",
    )
    heading = tag("h2", f"{series[index].name} against the baseline")
    return join([heading, tag("div", words, _drift(result, index), class_="difference")])


def _drift(result: Diff, index: int) -> str:
    drift = result.drift
    if drift is None or not len(drift.steps):
        return ""
    parted = drift.first_step if drift.cause else None  # rounding alone is not a parting
    return _figure("Drift", plot_drift(drift.steps, drift.loss_gap, drift.allowed, parted, index))


def _run_section(run: Run, outline: Outline, index: int) -> Markup:
    total = run.legs[-1]["plan"]["total_steps"]
    progress = f"{run.status} at step {outline.last_step:,} of {total:,}"
    last = read_evaluation(run).line
    score = f", {describe_scores(last, run.metrics)}" if last else ""
    return tag(
        "section",
        tag("h3", _label(index, run.dir)),
        facts(
            [
                ("Result", f"seed {run.config.seed}, {progress}{score}"),
                ("Own parts", _pairs(parts_of(run.legs)) or None),
                ("Training time", _duration(run.seconds)),
            ]
        ),
        *(_leg(leg, len(run.legs) > 1) for leg in run.legs),
        tag("details", tag("summary", "Config"), tag("pre", dump_config(run.config))),
    )


def _leg(leg: Mapping[str, Any], one_of_several: bool) -> Markup:
    plan, host = leg["plan"], leg["host"]
    span = f"{leg['start_step']:,} to {leg['end_step']:,}, in {_duration(leg['seconds'])}"
    # A page gets passed around, and where the interpreter was installed is of no use to its readers.
    command = [Path(word).name for word in leg["command"][:1]] + leg["command"][1:]
    layout = f"micro-batch {plan['micro_batch']}, accumulation {plan['accumulation']}"
    return facts(
        [
            ("Steps", span if one_of_several else None),
            ("Started", leg["started"]),
            ("Command", tag("code", shlex.join(command))),
            ("Hardware", f"{devices_of(leg)}, {plan['precision']}, {layout}; {_pairs(leg['device'] | host)}"),
            ("Versions", _pairs(leg["versions"] | {"commit": leg["git_commit"]})),
            ("Environment", _pairs(leg["environment"], "=")),
        ]
    )


def _pairs(values: Mapping[str, Any], between: str = " ") -> str:
    return ", ".join(f"{name}{between}{value}" for name, value in values.items() if value is not None)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
