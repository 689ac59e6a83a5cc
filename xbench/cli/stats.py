"""`xbench stats`: summarise groups of runs, and judge a difference between two."""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from xbench.cli.options import add_json_argument
from xbench.compare.groups import Group, are_paired, check_disjoint, read_cells, read_group
from xbench.compare.stats import DEFAULT_LEVEL, DEFAULT_MARGIN, WELCH, Comparison, compare, summarise
from xbench.errors import UserError
from xbench.metrics import Metric


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("group", nargs="+", metavar="A", help="runs, folders of runs, numbers or files of numbers")
    parser.add_argument("--vs", nargs="+", action="extend", metavar="B", help="a second group, or one run, to compare")
    parser.add_argument(
        "--metric", metavar="NAME", help="for runs: a key of evals.jsonl (default: the task's main metric)"
    )
    parser.add_argument("--step", type=int, help="use the evaluation at this step, so that unfinished runs count")
    parser.add_argument(
        "--margin", type=float, help=f"the smallest difference that matters (default: {DEFAULT_MARGIN} points)"
    )
    parser.add_argument("--level", type=float, default=DEFAULT_LEVEL, help=f"confidence (default: {DEFAULT_LEVEL})")
    parser.add_argument("--paired", action="store_true", help="plain numbers are in the same order of seeds")
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    if not 0.5 < args.level < 1:
        raise UserError(f"--level must be between 0.5 and 1, such as 0.95, not {args.level:g}")
    if args.margin is not None and not 0 < args.margin < math.inf:
        raise UserError(f"--margin must be above 0, not {args.margin:g}")
    cells = read_cells(args.group[0], args.metric, args.step) if len(args.group) == 1 and not args.vs else []
    groups = cells or [read_group(items, args.metric, args.step) for items in (args.group, args.vs) if items]
    metric = _common_metric(groups)
    comparison = _compare(groups[0], groups[1], metric, args) if args.vs else None
    notes = [note for group in groups for note in group.notes]
    if comparison and comparison.interval and math.isclose(*comparison.interval) and comparison.difference:
        notes.append("these scores show no noise at all, which in a few runs can be chance")
    if comparison and comparison.method == WELCH and (set(groups[0].seeds) & set(groups[1].seeds)) - {None}:
        notes.append("the groups share only some seeds, so they are not paired; the same seeds give a sharper test")
    if args.json:
        result = {
            "metric": metric and metric.name,
            "level": args.level,
            "margin": args.margin or DEFAULT_MARGIN,
            "groups": [describe(group, args.level) for group in groups],
            "comparison": comparison and asdict(comparison),
            "notes": notes,
        }
        print(json.dumps(result, indent=2, allow_nan=False))
        return 0
    labels = ["A: ", "B: "] if comparison else None
    print(table(groups, args.level, labels))
    print(*_sentences(comparison, args.level), *(f"note: {note}\n" for note in notes), sep="", end="")
    return 0


def describe(group: Group, level: float = DEFAULT_LEVEL) -> dict[str, Any]:
    summary = asdict(summarise(group.values, level)) if group.values else {"n": 0}
    return {"name": group.name, "values": group.values, "seeds": group.seeds, **summary}


def _common_metric(groups: Sequence[Group]) -> Metric | None:
    metrics = {group.metric.name: group.metric for group in groups if group.metric}
    if len(metrics) > 1:
        raise UserError(f"these runs are judged by {' and '.join(metrics)}; name one that all have with --metric")
    return next(iter(metrics.values()), None)


def table(groups: Sequence[Group], level: float = DEFAULT_LEVEL, labels: list[str] | None = None) -> str:
    mean = " ".join(["mean", " / ".join(dict.fromkeys(group.metric.name for group in groups if group.metric))]).strip()
    rows = [("", "n", mean, "deviation", f"{level * 100:g}% interval of the mean")]
    for label, group in zip(labels or [""] * len(groups), groups, strict=True):
        summary = summarise(group.values, level) if group.values else None
        rows.append(
            (
                label + group.name,
                str(len(group.values)),
                f"{summary.mean:.5g}" if summary else "-",
                f"{summary.std:.3g}" if summary and summary.std is not None else "-",
                "{:.5g} to {:.5g}".format(*summary.interval) if summary and summary.interval else "-",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _compare(a: Group, b: Group, metric: Metric | None, args: argparse.Namespace) -> Comparison:
    check_disjoint(a, b)
    if args.paired and len(a.values) != len(b.values):
        raise UserError(f"--paired needs groups of one size, not {len(a.values)} and {len(b.values)}")
    if args.paired and (any(a.runs) or any(b.runs)) and not are_paired(a, b):
        raise UserError("--paired is for plain numbers; runs are paired when their seeds match, and these do not")
    in_percent = metric.percent if metric else "loss" not in (args.metric or "")
    fractions = not any(a.runs + b.runs) and max(map(abs, a.values + b.values)) <= 1
    if args.margin is None and min(len(a.values), len(b.values)) > 1 and (fractions or not in_percent):
        raise UserError(f"give --margin: the default of {DEFAULT_MARGIN} is meant for accuracy in percent")
    paired = args.paired or are_paired(a, b)
    return compare(a.values, b.values, paired=paired, margin=args.margin or DEFAULT_MARGIN, level=args.level)


def _sentences(comparison: Comparison | None, level: float) -> list[str]:
    if comparison is None:
        return []
    measured = f"B - A = {comparison.difference:+.3g}"
    if comparison.interval:
        low, high = comparison.interval
        measured += f", {level * 100:g}% interval {low:+.3g} to {high:+.3g}"
        measured += f" ({comparison.method}, p = {comparison.p_value:.2g})"
    return [f"\n{measured}\n", f"{comparison.verdict}: {comparison.text}\n"]
