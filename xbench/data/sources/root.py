"""What `data.root` holds: its splits by name, in whichever form they are stored."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from xbench.config.paths import expand_home
from xbench.config.schema import DataConfig
from xbench.data.sources.cache import cache_folder
from xbench.data.sources.folder import FolderSource
from xbench.data.sources.index import IndexedSource
from xbench.data.sources.listing import LooseImages, has_subfolders, index_by_class, is_litter, subfolders_of
from xbench.data.sources.parquet import find_parquet
from xbench.data.sources.shards import open_shards
from xbench.data.sources.storage import Storage
from xbench.data.tables.columns import SPLIT_WORDS, NoLabelColumn
from xbench.data.tables.labelled import LabelledFolder
from xbench.data.tables.read import is_table, read_table
from xbench.data.tables.shipped import CUB_SPLITS, KAGGLE_IMAGES, cub_table, validation_table
from xbench.data.tables.table import Table
from xbench.errors import UserError
from xbench.words import first_few

VAL_NAMES = ("val", "validation", "valid")
#: As `data.labels`, it says that class folders give the labels, whatever table lies beside them.
BY_FOLDERS = "folders"
METADATA = ("metadata.csv", "metadata.jsonl")
_SPLIT_LIKE = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?![a-z])", re.IGNORECASE)
_USUAL_TRAIN = DataConfig.train_split


class Root:
    """Labels count through each source's own classes."""

    def __init__(self, data: DataConfig, task: str, *, relist: bool = False) -> None:
        """With `relist`, folders are listed anew, whatever the cache holds."""
        self._data, self.task, self._relist = data, task, relist
        self.notes: set[str] = set()
        self._opened: dict[str, IndexedSource | None] = {}
        self._table_path = None if data.labels in (None, BY_FOLDERS) else expand_home(str(data.labels))
        location = data.root or (self._table_path and str(self._table_path.parent))
        if not location:
            raise UserError("data.root is not set. Give the folder of your images: data.root=PATH.")
        self.storage = Storage(location, cache_folder(data))
        self.folder = Path(self.storage.path("")) if self.storage.is_local else None
        if self.folder and not self.folder.is_dir():
            fix = f" For a table, set data.labels={location}." if is_table(self.folder) else ""
            raise UserError(f"data.root: {location} is not a folder. Give the one that holds your images.{fix}")
        if self._table_path and not self.folder:
            raise UserError(f"data.labels needs a local data.root. Run `xbench pack`, and put the pack at {location}.")
        if self.folder and (self.folder / KAGGLE_IMAGES).is_dir() and not self._table_path:
            names = (data.train_split, data.val_split or VAL_NAMES[0])
            self.folder /= "" if any((self.folder / name).exists() for name in names) else KAGGLE_IMAGES

    def split(self, name: str) -> IndexedSource | None:
        if name not in self._opened:
            self._opened[name] = self._split(name)
        return self._opened[name]

    def _split(self, name: str) -> IndexedSource | None:
        if self.table:
            splits = self.table.splits
            spellings = [name.casefold(), *(["training"] if name == _USUAL_TRAIN else [])]
            if found := [spelling for spelling in spellings if spelling in splits]:
                return self.table.source(found[0])
            if None not in splits or name == self._data.train_split or not self._lies_outside_the_table(name):
                return None
        elif self._is_one_folder and name != self._data.val_split:
            return None
        return self._stored_split(name)

    @cached_property
    def unsplit(self) -> IndexedSource | None:
        """All the images, if the root has no splits."""
        if self.table:
            return self.table.source(None) if None in self.table.splits else None
        return self._in_folder(self.folder) if self.folder and self._is_one_folder else None

    def unused(self, used: Sequence[str]) -> list[str]:
        """The splits that the root seems to have beside the `used` ones."""
        taken = {name.casefold() for name in (*used, "training")}
        if self.table:
            others = {name: count for name, count in self.table.splits.items() if name not in (None, *taken)}
            return [f"{name!r} ({count:,})" for name, count in sorted(others.items())]
        names = subfolders_of(self.folder) if self.folder and not self._is_one_folder else []
        return [repr(name) for name in names if name.casefold() not in taken]

    def lacks(self, names: Sequence[str], key: str) -> str:
        """A message for a split that is not there."""
        root, wanted = self.storage.root, " or ".join(names[:2])
        if self.table:
            has = f"it has {', '.join(self.unused([]))}" if self.unused([]) else "it names no splits"
            return f"{self.table.path} has no split named {wanted}; {has}. Name this one in {key}."
        present = sorted(name for name in self.storage.names() if not is_litter(name))
        if not self.folder and set(names) & set(present):
            return f"data.root: a URL must hold shards, and {root} has none. See `xbench pack`."
        return (
            f"data.root: {root} has no split named {wanted}; it holds {', '.join(present[:6]) or 'nothing'}"
            f"{', ...' * (len(present) > 6)}. Give the folder above the splits, or name this one in {key}."
            + (" If its folders are the classes, set data.train_split=." if key == "data.train_split" else "")
            + (table_hint(self.folder) if self.folder else "")
        )

    @cached_property
    def table(self) -> LabelledFolder | None:
        """The one for the whole root: `data.labels`, CUB's lists, or metadata in a root without splits."""
        if not self.folder:
            return None
        if self._table_path:
            beside = self.folder / self._table_path
            path = beside if beside.exists() and not self._table_path.exists() else self._table_path
            return self._labelled(read_table(path), self.folder, self._data)
        if self._data.labels == BY_FOLDERS or not any(
            (self.folder / name).is_file() for name in (*METADATA, CUB_SPLITS)
        ):
            return None
        if self._has_stored_splits:
            return None
        if cub := cub_table(self.folder):
            return self._labelled(cub, self.folder / "images", self._without_columns)
        return self._metadata_of(self.folder, with_splits=True)

    @property
    def _without_columns(self) -> DataConfig:
        return replace(self._data, image_column=None, label_column=None, split_column=None, label_separator=None)

    @cached_property
    def _has_stored_splits(self) -> bool:
        """A folder with a split's name counts if it holds more than a class would: `train` may be a vehicle."""
        assert self.folder
        inside = subfolders_of(self.folder)
        if self._data.train_split != _USUAL_TRAIN or self._data.val_split in inside:
            return True
        if any(_holds_a_split(self.folder / name) for name in inside if _SPLIT_LIKE.search(name)):
            return True
        names = (_USUAL_TRAIN, *VAL_NAMES)
        return any(find_parquet(self.folder, name) or open_shards(self.storage, name, None) for name in names)

    @cached_property
    def _is_one_folder(self) -> bool:
        """Whether the root's own folders are the classes."""
        if not self.folder or self._data.train_split == ".":
            return bool(self.folder)
        may_be_classes = not all(_SPLIT_LIKE.search(name) for name in subfolders_of(self.folder))
        return may_be_classes and not self._has_stored_splits

    def _lies_outside_the_table(self, name: str) -> bool:
        assert self.table and self.folder
        return has_subfolders(self.folder / name) and not self.table.has_images_in(name)

    def _stored_split(self, name: str) -> IndexedSource | None:
        folder = self.folder and self.folder / name
        if folder and (has_subfolders(folder) or (_holds_a_split(folder) and not any(folder.glob("*.tar")))):
            return self._in_folder(folder)
        if (source := open_shards(self.storage, name, None)) is not None:
            return source
        if self.folder and find_parquet(self.folder, name):
            root = self.folder
            raise UserError(f"data.root: {root} holds Parquet files. Run `xbench pack {root} NEW` and train on NEW.")
        if folder and folder.is_symlink() and not folder.exists():
            raise UserError(f"{folder} is a broken link, so a split may be missing. Repair or remove it.")
        return self._in_folder(folder) if folder and folder.is_dir() else None

    def _in_folder(self, folder: Path) -> IndexedSource:
        if self._data.labels != BY_FOLDERS:
            if shipped := validation_table(folder):
                return self._labelled(shipped, folder, self._without_columns).source(None)
            if metadata := self._metadata_of(folder, with_splits=False):
                return metadata.source(None)
        try:
            source = FolderSource(folder, index_by_class(folder, self.storage.cache, relist=self._relist))
        except LooseImages as error:
            raise UserError(f"{error}{table_hint(folder) or table_hint(folder.parent)}") from None
        if len(source.classes) == 1 and (hint := table_hint(folder) or table_hint(folder.parent)):
            self.notes.add(f"{folder} was read as class folders.{hint}".removesuffix("."))
        return source

    def _metadata_of(self, folder: Path, *, with_splits: bool) -> LabelledFolder | None:
        """Class folders keep their labels beside metadata that has none, such as captions."""
        paths = [folder / name for name in METADATA if (folder / name).is_file()]
        if len(paths) > 1:
            raise UserError(f"{folder} has both {' and '.join(METADATA)}. Remove the one that is out of date.")
        if not paths:
            return None
        has_classes = len(subfolders_of(folder)) > 1 and self.task != "regress"
        try:
            return self._labelled(
                read_table(paths[0]), folder, self._data, by_header=has_classes, with_splits=with_splits
            )
        except NoLabelColumn:
            if has_classes:
                self.notes.add(f"the class folders give the labels; for {paths[0]} to, set data.label_column")
                return None
            raise
        except UserError as error:
            if has_classes:
                raise UserError(f"{error} To pass over this table, set data.labels={BY_FOLDERS}.") from error
            raise

    def _labelled(self, table: Table, folder: Path, data: DataConfig, **options: bool) -> LabelledFolder:
        return LabelledFolder(table, folder, data, self.task, relist=self._relist, **options)


def _holds_a_split(folder: Path) -> bool:
    return has_subfolders(folder) or any((folder / name).is_file() for name in METADATA)


def table_hint(folder: Path) -> str:
    tables = sorted(str(path) for path in folder.glob("[!.]*") if is_table(path))
    return f" If a table such as {first_few(tables)} has the labels, give it as data.labels." if tables else ""
