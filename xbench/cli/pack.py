"""`xbench pack SOURCE DESTINATION`"""

import argparse
import json

from xbench.cli.options import add_json_argument
from xbench.config.paths import expand_home
from xbench.config.schema import DataConfig
from xbench.data.pack import find_splits, write_pack
from xbench.data.sources.cache import cache_folder
from xbench.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="the folder above the splits, which are class folders or Parquet files")
    parser.add_argument("destination", help="a new folder for the shards")
    parser.add_argument("--split", action="append", default=[], help="repeatable (default: train, val and validation)")
    parser.add_argument("--shard-mb", type=float, default=256, help="size of a shard (default: %(default)s)")
    parser.add_argument("--image-column", help="in Parquet files that have several")
    parser.add_argument("--label-column", help="in Parquet files that have several")
    add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    if "://" in args.source or "://" in args.destination:
        raise UserError("xbench pack works between local folders. Upload the pack afterwards.")
    if not 0 < args.shard_mb < float("inf"):
        raise UserError("--shard-mb must be above 0.")
    source, destination = expand_home(args.source), expand_home(args.destination)
    splits = find_splits(source, args.split, cache_folder(DataConfig()), args.image_column, args.label_column)
    info = write_pack(splits, destination, int(args.shard_mb * 1e6))
    summary = {
        name: {"images": split["num_samples"], "classes": len(splits[name].classes), "shards": len(split["filenames"])}
        for name, split in info["splits"].items()
    }
    if args.json:
        print(json.dumps({"root": str(destination), "splits": summary}))
        return 0
    for name, counts in summary.items():
        print("{}: {images:,} images of {classes:,} classes in {shards:,} shard(s)".format(name, **counts))
    print(f"Use it with data.root={destination}")
    return 0
