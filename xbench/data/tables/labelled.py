"""A table of labels joined with the images of a folder."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path

from xbench.config.schema import DataConfig
from xbench.data.sources.cache import cache_folder
from xbench.data.sources.folder import FolderSource
from xbench.data.sources.index import natural_key
from xbench.data.sources.listing import index_of_all, mapped_if_large, subfolders_of
from xbench.data.tables.columns import label_columns
from xbench.data.tables.images import Finder, ambiguous, image_column
from xbench.data.tables.indexing import Labelled, index_of_classes, index_of_rows
from xbench.data.tables.splits import is_known, split_column, splits_by_line
from xbench.data.tables.table import Row, Table
from xbench.data.tables.targets import Value, read_targets
from xbench.errors import UserError
from xbench.words import first_few

SplitName = str | None  # None if the table has no splits


class LabelledFolder:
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
        """With `by_header`, a column of classes must be named as one. Without `with_splits`, all rows are one split."""
        self.path, self._table, self._folder, self._task, self._data = table.path, table, folder, task, data
        listing = index_of_all(folder, cache_folder(data), relist=relist)
        self._sizes = {listing.name(index): size for index, size in enumerate(listing.sizes.tolist())}
        finder = Finder(folder, table.path, self._sizes)
        self._image = image_column(table, data.image_column, finder.matches, folder)
        matches = {row.line: finder.matches(row.cells[self._image]) for row in table.rows}
        self._split = split_column(self._rows_with(matches), data, self._image)
        self._path_of = self._one_path_each(matches)

        found = self._rows_with(self._path_of)
        self._columns = label_columns(found, data, task, [self._image, self._split], by_header=by_header)
        self._targets = read_targets(found, self._columns, task, data)
        split_of = splits_by_line(found, self._split, self._path_of, data)
        self._ignores_splits = not with_splits and len(set(split_of.values())) > 1
        self._values = self._merged(found.rows, split_of if with_splits else {})
        #: Those that some table lists; another table of the same folder may add its own.
        self.listed = set(self._path_of.values())

    @property
    def splits(self) -> Counter[SplitName]:
        """The count of images in each."""
        return Counter(split for _, split in self._values)

    def has_images_in(self, subfolder: str) -> bool:
        return any(path.startswith(f"{subfolder}/") for path, _ in self._values)

    def source(self, split: SplitName) -> FolderSource:
        values = self._values.items()
        images = [Labelled(path, self._size(path), value) for (path, its), value in values if its == split]
        if self._task == "classify":
            index = index_of_classes(images, self._data.class_map)
        else:
            index = index_of_rows(images, self._targets.names, self._task)
        location = f"{self.path.resolve()} {self._folder.resolve()} {split} {self._task} {index.classes}"
        where = f"The split {split} of {self.path}" if split else str(self.path)
        source = FolderSource(self._folder, mapped_if_large(index, cache_folder(self._data), location), where=where)
        source.left_out = self._left_out()
        source.notes = tuple(self._notes(source.left_out))
        return source

    def _size(self, path: str) -> int:
        return self._sizes[path] if path in self._sizes else os.path.getsize(self._folder / path)

    def _rows_with(self, files: Mapping[int, Sized]) -> Table:
        """Only these rows say what a column holds, so a row of units or totals changes nothing."""
        if rows := [row for row in self._table.rows if files.get(row.line)]:
            return replace(self._table, rows=rows)
        raise UserError(
            f"The column {self._table.listing([self._image])} of {self.path} names no file in {self._folder}. "
            "Check data.image_column, and give the folder of the images as data.root."
        )

    def _one_path_each(self, matches: Mapping[int, list[str]]) -> dict[int, str]:
        """By line. If names repeat between folders, each is looked for only in the folder of its split or table."""
        names_repeat = any(len(paths) > 1 for paths in matches.values())
        folders = {name.casefold(): f"{name}/" for name in subfolders_of(self._folder)} if names_repeat else {}
        path_of = {}
        for row in self._table.rows:
            hint = (self.path.stem if self._split is None else str(row.cells[self._split])).casefold()
            inside = folders.get(hint) or folders.get(f"{hint}_images") or ""
            paths = [path for path in matches[row.line] if path.startswith(inside)]
            if len(paths) > 1:
                raise ambiguous(self._table.at(row), row.cells[self._image], paths)
            if paths:
                path_of[row.line] = paths[0]
        return path_of

    def _merged(self, rows: list[Row], split_of: Mapping[int, str]) -> dict[tuple[str, SplitName], Value]:
        """An image on several rows of a split is one image. For several labels, it has those of all its rows."""
        values: dict[tuple[str, SplitName], Value] = {}
        first_lines: dict[tuple[str, SplitName], int] = {}
        for row, value in zip(rows, self._targets.values, strict=True):
            if value is None:
                continue
            key = self._path_of[row.line], split_of.get(row.line)
            earlier, first_line = values.get(key, value), first_lines.setdefault(key, row.line)
            if isinstance(value, frozenset) and isinstance(earlier, frozenset):
                value |= earlier
            elif value != earlier:
                advice = " For several labels an image, set train.task=multilabel." * (self._task == "classify")
                raise UserError(
                    f"{self._table.at(row)} gives {key[0]} the label {value!r}, but {self._table.row_word} "
                    f"{first_line} gives it {earlier!r}. Keep one.{advice}"
                )
            values[key] = value
        if not values or not (self._targets.names or self._task == "classify"):
            raise UserError(f"No image of {self.path} has a label. Check data.label_column.")
        return values

    def _left_out(self) -> dict[str, list[str]]:
        absent = {row.line: row.cells[self._image] for row in self._table.rows if row.line not in self._path_of}
        labelled = {path for path, _ in self._values}
        unknown = {split for split in self.splits if not is_known(split, self._data)}
        left_out = {
            "rows that name no image": [f"{self._table.row_word} {line}" for line, name in absent.items() if not name],
            "missing files": [str(name) for name in absent.values() if name],
            "images without a label": [path for path in self._path_of.values() if path not in labelled],
            "unlisted images": sorted(self._sizes.keys() - self.listed, key=natural_key),
            "images of an unknown split": [f"{path} in {split}" for path, split in self._values if split in unknown],
        }
        return {reason: names for reason, names in left_out.items() if names}

    def _notes(self, left_out: Mapping[str, Sequence[str]]) -> Iterator[str]:
        listing, used = self._table.listing, [self._image, self._split, *self._columns]
        unused = [column for column in self._table.named_columns if column not in used]
        yield (
            f"{self.path} gives the images in {listing([self._image])} and the labels in {listing(self._columns)}"
            + self._targets.how
            + ("" if self._split is None or self._ignores_splits else f", with the split in {listing([self._split])}")
            + (f"; not used: {listing(unused)}" if unused else "")
        )
        if self._ignores_splits:
            yield (
                f"warning: all of {self._folder} is one split, although {self.path} parts it into several. "
                "For those to count, give that table as data.labels"
            )
        for reason, names in left_out.items():
            yield f"warning: {self.path}: {reason} are left out: {len(names):,} ({first_few(names)})"
