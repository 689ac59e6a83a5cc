"""`xbench export`."""

import argparse
from pathlib import Path

from xbench.cli.options import add_weights_arguments, weights_config
from xbench.config import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_arguments(parser)
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="FOLDER", help="a new folder for the model")


def run(args: argparse.Namespace) -> int:
    config = resolve(weights_config(args, needed=("model",)))

    from xbench.model.export import export_model  # imports torch
    from xbench.model.trained import load_trained

    export_model(load_trained(config), args.out)
    print(f"wrote {args.out}; load it with timm.create_model({f'local-dir:{args.out}'!r}, pretrained=True)")
    return 0
