"""Telling by their names and contents whether folders are splits or classes, and advice where that is doubtful."""

import re
from collections.abc import Iterator
from pathlib import Path

from xbench.config.stored import METADATA
from xbench.data.decode import EXTENSIONS
from xbench.data.sources.listing import has_subfolders, subfolders_of
from xbench.data.tables.read import is_table
from xbench.data.tables.splits import SPLIT_WORDS
from xbench.words import first_few

_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(sets?|data(set)?|images|imgs?)?(?![a-z])")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")


def is_named_as_a_split(name: str) -> bool:
    """Such as `Testing`, `seg_train`, `valImages` and `trainset`."""
    return bool(_SPLIT_WORD.search(_WORD_START.sub(" ", name).lower()))


def metadata_in(folder: Path) -> list[Path]:
    return [folder / name for name in METADATA if (folder / name).is_file()]


def is_a_split(folder: Path) -> bool:
    """Its name is not enough, since `train` may be a vehicle: it must hold more than a class would."""
    return is_named_as_a_split(folder.name) and (has_subfolders(folder) or bool(metadata_in(folder)))


def table_hint(*folders: Path) -> str:
    tables = [str(path) for folder in folders for path in sorted(folder.glob("[!.]*")) if is_table(path)]
    return f" If a table such as {first_few(tables)} has the labels, give it as data.labels." if tables else ""


def doubts_about_classes(folder: Path, classes: tuple[str, ...]) -> Iterator[str]:
    """For a root whose own folders were taken as the classes."""
    inside = {name: subfolders_of(folder / name) for name in subfolders_of(folder)}
    first = next(iter(inside.values()))
    named = list(filter(is_named_as_a_split, inside))
    if tables := [path.name for path in sorted(folder.glob("[!.]*")) if is_table(path) and path.suffix != ".txt"]:
        yield f"the folders are taken as the classes; if {first_few(tables)} has the labels, give it as data.labels"
    if splits := [name for name in named if len(named) > 1 or is_a_split(folder / name)]:
        yield f"warning: {first_few(splits)} is taken as a class, but may be a split. If so, move it out of {folder}"
    elif len(classes) == 1 and first:
        yield f"if {classes[0]!r} is the data set and not a class, give {folder / classes[0]} as data.root"
    elif len(first) > 1 and all(names == first for names in inside.values()):
        yield (
            f"warning: {first_few(classes)} are taken as the classes, but each holds the folders {first_few(first)}. "
            "If those are the classes, name the others in data.train_split and data.val_split"
        )


def looks_like_a_class(folder: Path) -> bool:
    has_images = any(path.name.lower().endswith(EXTENSIONS) for path in folder.iterdir())
    return has_images and not is_named_as_a_split(folder.name)
