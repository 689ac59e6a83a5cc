"""A table of labels joined with the images of a folder."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from xbench.config.paths import expand_home
from xbench.config.schema import DataConfig
from xbench.data.sources.cache import cache_folder
from xbench.data.sources.class_map import read_class_map
from xbench.data.sources.folder import FolderSource
from xbench.data.sources.index import Entry, Index, in_canonical_order, name_key, natural_key
from xbench.data.sources.listing import index_of_all, mapped_if_large, subfolders_of
from xbench.data.tables.columns import SPLIT_WORDS, label_columns, split_column
from xbench.data.tables.images import Finder, ambiguous, image_column
from xbench.data.tables.table import Row, Table
from xbench.data.tables.targets import Value, read_targets
from xbench.errors import UserError
from xbench.words import counted, first_few

MAX_TARGETS = 2**30  # images times classes, as rows of float32
_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,5}")


class _Image(NamedTuple):
    path: str
    split: str | None  # in lower case; None if the table has no splits
    value: Value


class LabelledFolder:
    """`left_out` names what does not count, by the reason. `notes` say that, and how the table was read."""

    def __init__(
        self,
        table: Table,
        folder: Path,
        data: DataConfig,
        task: str,
        *,
        relist: bool = False,
        by_header: bool = False,
        with_splits: bool = True,
    ) -> None:
        """With `by_header`, a label column must be named as one. Without `with_splits`, all rows are one split."""
        self.path, self._table, self._folder, self._task, self._data = table.path, table, folder, task, data
        listing = index_of_all(folder, cache_folder(data), relist=relist)
        self._sizes = {listing.name(index): size for index, size in enumerate(listing.sizes.tolist())}
        finder = Finder(folder, table.path, self._sizes)
        image = image_column(table, data.image_column, finder.matches, folder)
        matches = {row.line: finder.matches(row.cells[image]) for row in table.rows}
        split = split_column(self._rows_with(matches, image), data, image)
        path_of = self._one_path_each(image, split, matches)

        found = self._rows_with(path_of, image)
        columns = label_columns(found, data, task, [image, split], by_header=by_header)
        targets = read_targets(found, columns, task, data.label_separator, in_order=data.label_column is not None)
        rows = [(row, path_of[row.line], value) for row, value in zip(found.rows, targets.values, strict=True)]
        self._names, self._images = targets.names, self._merged(rows, split, with_splits)

        absent = [row for row in table.rows if row.line not in path_of]
        left_out = {
            "rows that name no image": [f"{table.row_word} {row.line}" for row in absent if not row.cells[image]],
            "missing files": [str(row.cells[image]) for row in absent if row.cells[image]],
            "images without a label": [path for _, path, value in rows if value is None],
            "unlisted images": sorted(self._sizes.keys() - set(path_of.values()), key=natural_key),
        }
        known = {None, *SPLIT_WORDS, data.train_split.casefold(), str(data.val_split).casefold()}
        left_out["images of an unknown split"] = [
            f"{i.path} in {i.split}" for i in self._images if i.split not in known
        ]
        self.left_out = {reason: names for reason, names in left_out.items() if names}
        read = f"{table.path} gives the images in {table.listing([image])} and the labels in {table.listing(columns)}"
        self.notes = [read + targets.how]
        if split is not None and with_splits:
            self.notes[0] += f", with the split in {table.listing([split])}"
        elif split is not None and len({str(row.cells[split]).casefold() for row in found.rows}) > 1:
            self.notes.append(
                f"warning: all of {folder} is one split, whatever the column {table.listing([split])} of {table.path} "
                "says. For it to count, give that table as data.labels"
            )
        for reason, names in self.left_out.items():
            self.notes.append(f"warning: {table.path}: {reason} are left out: {len(names):,} ({first_few(names)})")

    @property
    def splits(self) -> Counter[str | None]:
        """The count of images in each split; under None if the table has no splits."""
        return Counter(image.split for image in self._images)

    def source(self, split: str | None) -> FolderSource:
        images = [image for image in self._images if image.split == split]
        index = self._by_class(images) if self._task == "classify" else self._with_rows(images)
        location = f"{self._table.path.resolve()} {self._folder.resolve()} {split} {self._task} {index.classes}"
        where = f"The split {split} of {self._table.path}" if split else str(self._table.path)
        source = FolderSource(self._folder, mapped_if_large(index, cache_folder(self._data), location), where=where)
        source.notes, source.left_out = tuple(self.notes), self.left_out
        return source

    def has_images_in(self, subfolder: str) -> bool:
        return any(image.path.startswith(f"{subfolder}/") for image in self._images)

    def _rows_with(self, files: Mapping[int, Sized], image: int) -> Table:
        """Only these rows say what a column holds, so a row of units or totals changes nothing."""
        table = self._table
        if rows := [row for row in table.rows if files.get(row.line)]:
            return replace(table, rows=rows)
        raise UserError(
            f"The column {table.columns[image]!r} of {table.path} names no file in {self._folder}. "
            "Check data.image_column, and give the folder of the images as data.root."
        )

    def _one_path_each(self, image: int, split: int | None, matches: dict[int, list[str]]) -> dict[int, str]:
        """By line. If names repeat between folders, each is looked for only in the folder of its split or table."""
        if any(len(paths) > 1 for paths in matches.values()):
            folders = {name.casefold(): f"{name}/" for name in subfolders_of(self._folder)}
            for row in self._table.rows:
                hint = (self.path.stem if split is None else str(row.cells[split])).casefold()
                inside = folders.get(hint) or folders.get(f"{hint}_images") or ""
                matches[row.line] = [path for path in matches[row.line] if path.startswith(inside)]
                if len(matches[row.line]) > 1:
                    raise ambiguous(self._table.at(row), row.cells[image], matches[row.line])
        return {line: paths[0] for line, paths in matches.items() if paths}

    def _merged(self, rows: Sequence[tuple[Row, str, Value]], split: int | None, with_splits: bool) -> list[_Image]:
        """An image on several rows of a split is one image. For several labels, it has those of all its rows."""
        labelled = [(row, path, value) for row, path, value in rows if value is not None]
        if not labelled:
            raise UserError(f"No image of {self._table.path} has a label. Check data.label_column.")
        by_folder = split is None and self._lie_in_splits(path for _, path, _ in labelled)

        def split_of(row: Row, path: str) -> str | None:
            if not with_splits or (split is None and not by_folder):
                return None
            return (path.partition("/")[0] if split is None else str(row.cells[split])).casefold()

        merged: dict[tuple[str, str | None], tuple[Row, Value]] = {}
        for row, path, value in labelled:
            key = path, split_of(row, path)
            first, earlier = merged.get(key, (row, value))
            if isinstance(value, frozenset) and isinstance(earlier, frozenset):
                value |= earlier
            elif value != earlier:
                advice = " For several labels an image, set train.task=multilabel." * (self._task == "classify")
                raise UserError(
                    f"{self._table.at(row)} gives {path} the label {value!r}, but {self._table.row_word} {first.line} "
                    f"gives it {earlier!r}. Keep one.{advice}"
                )
            merged[key] = first, value
        return [_Image(path, name, value) for (path, name), (_, value) in merged.items()]

    def _lie_in_splits(self, paths: Iterable[str]) -> bool:
        tops = {path.partition("/")[0].casefold() for path in paths}
        names = {*SPLIT_WORDS, self._data.train_split.casefold(), str(self._data.val_split).casefold()}
        return len(tops) > 1 and tops <= names

    def _size(self, path: str) -> int:
        return self._sizes[path] if path in self._sizes else os.path.getsize(self._folder / path)

    def _by_class(self, images: list[_Image]) -> Index:
        classes = sorted({cast(str, image.value) for image in images}, key=natural_key)
        named = not self._are_lines_of_the_class_map(classes)
        classes = classes if named else [str(label) for label in range(int(classes[-1]) + 1)]
        label_of = {name: label for label, name in enumerate(classes)}
        entries = (Entry(image.path, label_of[cast(str, image.value)], self._size(image.path)) for image in images)
        return Index.build(in_canonical_order(entries), classes, {}, named=named)

    def _are_lines_of_the_class_map(self, labels: list[str]) -> bool:
        if self._data.class_map is None or not all(_WHOLE_NUMBER.fullmatch(label) for label in labels):
            return False
        return not set(labels) & set(read_class_map(expand_home(self._data.class_map)))

    def _with_rows(self, images: list[_Image]) -> Index:
        """The classes are those of the whole table, since a rare one may be in any split."""
        images = sorted(images, key=lambda image: name_key(image.path))
        if self._task == "regress":
            classes, rows = self._names, np.array([image.value for image in images], np.float32)
        else:
            sets = cast(list[frozenset[str]], [image.value for image in self._images])
            classes = self._names or sorted(frozenset().union(*sets), key=natural_key)
            rows = self._rows_of_flags(cast(list[frozenset[str]], [image.value for image in images]), classes)
        entries = (Entry(image.path, 0, self._size(image.path)) for image in images)
        return Index.build(entries, classes, {}, task=self._task, rows=rows)

    def _rows_of_flags(self, sets: list[frozenset[str]], classes: list[str]) -> NDArray[np.float32]:
        if not classes:
            raise UserError(f"No image of {self.path} has a label. Check data.label_column.")
        if len(sets) * len(classes) > MAX_TARGETS:
            raise UserError(
                f"{self._table.path} gives {counted(len(sets), 'image')} {counted(len(classes), 'label')}; images "
                f"times labels must be at most {MAX_TARGETS:,}. Check data.label_column and data.label_separator."
            )
        column_of = {name: column for column, name in enumerate(classes)}
        rows = np.zeros((len(sets), len(classes)), np.float32)
        for row, labels in zip(rows, sets, strict=True):
            row[[column_of[label] for label in labels]] = 1
        return rows
