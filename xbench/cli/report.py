"""`xbench report`: write one HTML page about some runs."""

import argparse
import json
from pathlib import Path

from xbench.cli.options import add_json_argument
from xbench.compare.groups import find_runs
from xbench.compare.report import render
from xbench.config.paths import expand_home
from xbench.errors import UserError
from xbench.files import write_atomically
from xbench.rundir.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="runs or folders of runs; the first is the baseline")
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: report.html")
    parser.add_argument("--title", default="xbench report", help="the page's heading")
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    output = expand_home(args.output, "--output")
    if output.suffix.lower() not in (".html", ".htm"):  # a slip must not overwrite a run's own files
        raise UserError(f"--output must name an .html file, not {args.output!r}")
    unique: dict[Path, Run] = {}
    for stored in (stored for path in args.runs for stored in find_runs(path)):
        unique.setdefault(stored.dir.resolve(), stored)
    runs = list(unique.values())
    page = render(runs, args.title).encode(errors="replace")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, page)
    except OSError as error:
        raise UserError(f"--output {output} cannot be written: {error.strerror}") from error
    result = {"output": str(output), "runs": [str(stored.dir) for stored in runs]}
    print(json.dumps(result) if args.json else f"wrote {output}")
    return 0
