"""`xbench eval`."""

import argparse
import json
from pathlib import Path

from xbench.cli.options import add_json_argument, add_weights_arguments, weights_config
from xbench.config.schema import EVALUATED_PARTS
from xbench.metrics import describe_scores, without_nan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_arguments(parser)
    parser.add_argument("--per-class", type=Path, metavar="CSV", help="write each class's metrics")
    parser.add_argument("--predictions", type=Path, metavar="CSV", help="write each image's prediction")
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    config = weights_config(args, needed=EVALUATED_PARTS)

    from xbench.train.evaluate import evaluate  # imports torch

    result = evaluate(config, per_class=args.per_class, predictions=args.predictions)
    if result.is_main:
        text = f"{describe_scores(result.line, result.metrics)}  ({result.where})"
        print(json.dumps(without_nan(result.line)) if args.json else text)
    return 0
