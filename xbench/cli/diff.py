"""`xbench diff`."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from xbench.cli.options import add_json_argument
from xbench.compare.diff import CATEGORIES, Diff, diff


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a run directory, a YAML file or a shipped recipe")
    parser.add_argument("b", metavar="B")
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    result = diff(args.a, args.b)
    print(json.dumps(_as_json(result)) if args.json else f"A: {args.a}\nB: {args.b}\n\n{_as_text(result)}")
    return 0 if result.agree else 1


def _as_json(result: Diff) -> dict[str, Any]:
    drift = result.drift and {name: getattr(result.drift, name) for name in ("first_step", "cause", "text")}
    findings = [asdict(finding) for finding in result.findings]
    return {
        "agree": result.agree,
        "verdict": result.verdict,
        "findings": findings,
        "derived": result.derived,
        "drift": drift,
    }


def _as_text(result: Diff) -> str:
    blocks = [[result.verdict, *([result.drift.text] if result.drift else [])]]
    for category, heading in CATEGORIES.items():
        findings = [finding for finding in result.findings if finding.category == category]
        if findings:
            blocks.append([heading, *(f"  {f.title}: {f.a} against {f.b}\n      {f.why}" for f in findings)])
    width = max(len(a) for a, _ in result.derived.values())
    indent = max(map(len, result.derived))
    rows = (f"  {name:<{indent}}  {a:<{width}}   {b}" for name, (a, b) in result.derived.items())
    blocks.append(["Derived values", *rows])
    return "\n\n".join("\n".join(block) for block in blocks)
