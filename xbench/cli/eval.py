"""`xbench eval`."""

import argparse
import json
from pathlib import Path

from xbench.cli.options import add_json_argument, add_weights_arguments, weights_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_arguments(parser)
    parser.add_argument("--per-class", type=Path, metavar="CSV", help="write each class's accuracy")
    parser.add_argument("--predictions", type=Path, metavar="CSV", help="write each image's prediction")
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    config = weights_config(args)

    from xbench.train.evaluate import assess  # imports torch
    from xbench.train.evaluator import describe_scores

    result = assess(config, per_class=args.per_class, predictions=args.predictions)
    if result.is_main:
        print(json.dumps(result.line) if args.json else f"{describe_scores(result.line)}  ({result.where})")
    return 0
