"""Finding a split under `data.root`, in whichever form it is stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from xbench.config.schema import DataConfig
from xbench.data.sources.base import Source
from xbench.data.sources.cache import cache_folder
from xbench.data.sources.class_map import read_class_map
from xbench.data.sources.demo import DemoSource
from xbench.data.sources.folder import FolderSource, has_subfolders, is_litter
from xbench.data.sources.parquet import find_parquet
from xbench.data.sources.shards import open_shards
from xbench.data.sources.storage import Storage
from xbench.errors import UserError

Split = Literal["train", "val"]
VAL_NAMES = ("val", "validation")


class MissingSplit(UserError):
    """The root exists, but has no such split."""


def open_split(data: DataConfig, split: Split, classes: Sequence[str] | None = None, *, relist: bool = False) -> Source:
    """Labels follow `classes`, or else `data.class_map`, or else the split's own classes.

    With `relist`, class folders are listed anew, whatever the cache holds.
    """
    if classes is None and data.class_map is not None:
        classes = read_class_map(Path(data.class_map).expanduser())
    return _open(data, split, classes, relist)


def _open(data: DataConfig, split: Split, classes: Sequence[str] | None, relist: bool) -> Source:
    if not data.root:
        raise UserError("data.root is not set. Give the folder that holds train/ and val/: data.root=PATH.")
    if data.root == "demo":
        return DemoSource(split, classes)
    storage = Storage(data.root, cache_folder(data))
    root = Path(storage.path("")) if storage.is_local else None
    if root and not root.is_dir():
        raise UserError(f"data.root: {data.root} is not a folder. Give the one that holds train/ and val/.")
    names = [data.train_split] if split == "train" else [data.val_split] if data.val_split else VAL_NAMES
    for name in names:
        if root and has_subfolders(root / name):
            return FolderSource(root / name, storage.cache, classes, relist=relist)
        if (source := open_shards(storage, name, classes)) is not None:
            return source
        if root and find_parquet(root, name):
            raise UserError(f"data.root: {root} holds Parquet files. Run `xbench pack {root} NEW` and train on NEW.")
        if root and (root / name).is_dir():
            return FolderSource(root / name, storage.cache, classes)  # which says what is wrong with it
    present = sorted(name for name in storage.names() if not is_litter(name))
    if not root and set(names) & set(present):
        raise MissingSplit(f"data.root: a URL must hold shards, and {data.root} has none. See `xbench pack`.")
    raise MissingSplit(
        f"data.root: {data.root} has no split named {' or '.join(names)}; it holds "
        f"{', '.join(present[:6]) or 'nothing'}{', ...' * (len(present) > 6)}. Give the folder above the splits, "
        f"or name this one in data.{split}_split."
    )
