"""Writing class folders or Parquet files as indexed WebDataset shards, with the original bytes."""

import io
import json
import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from xbench.config.schema import RunConfig
from xbench.data.decode import EXTENSIONS
from xbench.data.failures import Unreadable, cause_of, patiently
from xbench.data.order import permute
from xbench.data.progress import track
from xbench.data.sources.folder import FolderSource, has_subfolders
from xbench.data.sources.index import Entry, Index, checksum_of, in_canonical_order
from xbench.data.sources.parquet import ParquetSplit, find_parquet
from xbench.data.sources.shards import INFO, PACK_PREFIX, PACK_VERSION, index_name
from xbench.data.sources.splits import VAL_NAMES
from xbench.data.stand_ins import cannot_read, load_sample
from xbench.errors import RunError, UserError
from xbench.files import atomic_folder, atomic_writer, is_taken, write_atomically

Sample = tuple[str, int, bytes]  # name, label, file


@dataclass(frozen=True)
class Unpacked:
    """One split, ready to be read once."""

    classes: Sequence[str]
    named: bool
    count: int
    samples: Iterable[Sample]


def find_splits(
    root: Path, names: Sequence[str], cache: Path, image_column: str | None = None, label_column: str | None = None
) -> dict[str, Unpacked]:
    """The named splits, or with no names the usual ones that are there."""
    splits = {}
    for name in names or ("train", *VAL_NAMES):
        if Path(name).name != name:
            raise UserError(f"--split {name}: give a name inside {root}, not a path.")
        if not has_subfolders(root / name) and (files := find_parquet(root, name)):
            table = patiently(partial(ParquetSplit, files, image_column, label_column), RunConfig.retry_seconds)
            splits[name] = Unpacked(table.classes, table.named, len(table), table)
        elif (root / name).is_dir():
            source = patiently(partial(FolderSource, root / name, cache, None, relist=True), RunConfig.retry_seconds)
            splits[name] = Unpacked(source.classes, True, len(source), _shuffled(source))
        elif names:
            raise UserError(f"{root} has no class folders or Parquet files of a split named {name}.")
    if not splits:
        raise UserError(f"{root} has no train, val or validation split. Give the folder above them, or use --split.")
    return splits


def _shuffled(source: FolderSource) -> Iterator[Sample]:
    """xbench ignores the order in storage, but programs that stream shards need the classes mixed."""
    for index in permute(np.arange(len(source)), len(source), seed=0, epoch=0).tolist():
        try:
            content = patiently(partial(load_sample, source, index, source.read, 0), RunConfig.retry_seconds)
        except Unreadable as error:
            raise UserError(f"{cannot_read(source, index, error)} Repair or remove it.") from error
        yield source.name(index), source.label(index), content


def write_pack(splits: dict[str, Unpacked], destination: Path, shard_bytes: int) -> dict[str, Any]:
    """Write the pack under a hidden name, and give it its own once it is whole. Returns its `_info.json`."""
    destination = destination.resolve()
    if is_taken(destination):
        raise UserError(f"{destination} already exists. Give a new folder for the pack.")
    if destination.is_mount():
        raise UserError(f"A pack cannot take the place of the mount point {destination}. Give a new folder inside it.")
    # Labels in the shards count through one list, so that other programs can read them without our index.
    classes = list(dict.fromkeys(chain.from_iterable(split.classes for split in splits.values())))
    try:
        with atomic_folder(destination) as draft:
            described = {name: _write_split(draft, name, split, classes, shard_bytes) for name, split in splits.items()}
            info = {"xbench": {"version": PACK_VERSION, "classes": classes}, "splits": described}
            write_atomically(draft / INFO, json.dumps(info, indent=1).encode())
    except OSError as error:
        raise RunError(f"Cannot write {destination}: {cause_of(error)}. Nothing was kept.") from error
    return info


def _write_split(folder: Path, name: str, split: Unpacked, classes: list[str], shard_bytes: int) -> dict[str, Any]:
    label_of = {class_name: label for label, class_name in enumerate(classes)}
    samples = track(split.samples, split.count, f"Packing {name}")
    entries: list[Entry] = []
    sizes: dict[str, int] = {}
    for first in samples:
        path = folder / f"{PACK_PREFIX}{name}-{len(sizes):05d}.tar"
        with atomic_writer(path) as file, tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            for image_name, label, content in chain([first], samples):
                offset = _add_sample(tar, f"{len(entries):09d}", image_name, label_of[split.classes[label]], content)
                entries.append(Entry(image_name, label, len(content), len(sizes), offset, checksum_of(content)))
                if tar.offset >= shard_bytes:
                    break
        sizes[path.name] = path.stat().st_size
    index = Index.build(in_canonical_order(entries), split.classes, sizes, named=split.named, checksums=True)
    write_atomically(folder / index_name(name), bytes(index.content))
    lengths = np.bincount(index.shards).tolist()
    return {"name": name, "num_samples": len(entries), "filenames": list(sizes), "shard_lengths": lengths}


def _add_sample(tar: tarfile.TarFile, key: str, name: str, label: int, content: bytes) -> int:
    """Returns where the image starts."""
    extension = os.path.splitext(name)[1].lower()
    if extension not in EXTENSIONS or extension == ".jpeg":
        extension = ".jpg"  # the field that timm reads; decoders go by the content
    offset = tar.offset + tarfile.BLOCKSIZE
    details = json.dumps({"label": label, "filename": name}).encode()
    for suffix, data in ((extension, content), (".cls", str(label).encode()), (".json", details)):
        member = tarfile.TarInfo(key + suffix)
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return offset
