"""Listing the images under a folder, and keeping a long list for the next run."""

import errno
import os
import shlex
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from xbench.data.decode import EXTENSIONS
from xbench.data.failures import describe
from xbench.data.sources.cache import find_index, keep_index
from xbench.data.sources.index import Entry, Index, in_canonical_order, natural_key
from xbench.errors import ReadFailed, UserError

CACHE_FROM = 10_000  # a smaller split is listed on every run, which is quick and misses no change
_SPOT_CHECKS = 1_000
_LITTER = {"__MACOSX", "__pycache__", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


class LooseImages(UserError):
    """A folder has images outside its class folders."""


def is_litter(name: str) -> bool:
    """Whether an operating system or a program, not the user, left this file or folder."""
    return name.startswith(".") or name in _LITTER


def subfolders_of(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as items:
            return sorted(item.name for item in items if item.is_dir() and not is_litter(item.name))
    except OSError:
        return []


def has_subfolders(folder: Path) -> bool:
    return bool(subfolders_of(folder))


def index_by_class(folder: Path, cache: Path, *, relist: bool = False) -> Index:
    """Each folder inside is a class. With `relist`, whatever the cache holds is passed over."""
    real = str(folder.resolve())
    return _index_of(real, real, _scan_classes, cache, relist)


def index_of_all(folder: Path, cache: Path, *, relist: bool = False) -> Index:
    """All images at any depth, without labels."""
    real = str(folder.resolve())
    return _index_of(real, f"all of {real}", _scan_all, cache, relist)


def images_under(folder: Path) -> Iterator[str]:
    return _walk(str(folder.resolve()), "", {}, ())


def mapped_if_large(index: Index, cache: Path, location: str) -> Index:
    """All processes share one copy of an index that is mapped from the cache."""
    if len(index) < CACHE_FROM:
        return index
    return find_index(cache, location, lambda kept: kept.digest == index.digest) or keep_index(cache, location, index)


def _index_of(folder: str, location: str, scan: Callable[[str], Index], cache: Path, relist: bool) -> Index:
    if not relist and (index := find_index(cache, location, lambda index: _is_current(folder, index))) is not None:
        return index
    try:
        index = scan(folder)
    except PermissionError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from error
    except OSError as error:  # a list of what could be seen would be another data set
        raise ReadFailed(f"Cannot list the images of {folder}: {describe(error)}.") from error
    return keep_index(cache, location, index) if len(index) >= CACHE_FROM else index


def _is_current(folder: str, index: Index) -> bool:
    """Adding, removing or renaming a file changes its folder's time. Rewriting one does not, so sample sizes too."""
    sample = range(0, len(index), max(1, len(index) // _SPOT_CHECKS))
    return all(_folder_stamp(f"{folder}/{name}") == stamp for name, stamp in index.stamp.items()) and all(
        _size(f"{folder}/{index.name(i)}") == index.sizes[i] for i in sample
    )


def _folder_stamp(path: str) -> list[int]:
    """Empty for a broken link, which may be a folder that is away."""
    if os.path.islink(path) and not os.path.exists(path):
        return []
    status = os.stat(path)
    return [status.st_mtime_ns, status.st_ctime_ns]  # copying programs restore the first, never the second


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP) or not os.path.islink(path):
            raise
        quoted = shlex.quote(path)
        raise UserError(
            f"{path} is a broken link. Restore the file that it points to. If that is lost for good, "
            f"`rm {quoted} && touch {quoted}` puts an empty one there, which counts as a bad file. "
            "A run that was started with the link already broken then resumes as it was"
        ) from error


def _scan_all(folder: str) -> Index:
    stamps: dict[str, list[int]] = {}
    paths = sorted(_walk(folder, "", stamps, ()))
    if not paths:
        raise UserError(f"{folder} holds no images, such as .jpg or .png files. Give their folder as data.root.")
    return Index.build((Entry(path, 0, _size(f"{folder}/{path}")) for path in paths), [""], stamps)


def _scan_classes(folder: str) -> Index:
    stamps: dict[str, list[int]] = {}
    loose, subfolders = _list(folder, "", stamps)
    if loose:
        raise LooseImages(
            f"{folder} has {len(loose)} image(s) outside any class folder, such as {min(loose)}. "
            f"Put each in a folder named after its class: {os.path.join(folder, 'CLASS', min(loose))}."
        )
    # macOS stores accents decomposed; the same name must be the same class everywhere.
    class_of = {name: unicodedata.normalize("NFC", name) for name in subfolders}
    files = {name: list(_walk(folder, name, stamps, (folder,))) for name in sorted(subfolders)}
    classes = sorted({class_of[name] for name in subfolders if files[name]}, key=natural_key)
    if not classes:
        raise UserError(f"{folder} holds no images. It needs a folder for each class, with files such as .jpg or .png.")
    members: dict[str, list[str]] = {name: [] for name in class_of.values()}
    for name, paths in files.items():
        members[class_of[name]] += paths
    entries = (
        entry
        for label, name in enumerate(classes)
        for entry in in_canonical_order(Entry(path, label, _size(f"{folder}/{path}")) for path in members[name])
    )
    return Index.build(entries, classes, stamps)


def _list(folder: str, inside: str, stamps: dict[str, list[int]]) -> tuple[list[str], list[str]]:
    """The images and the subfolders of one folder, as paths from the split's top."""
    stamps[inside] = _folder_stamp(f"{folder}/{inside}")
    prefix = inside and f"{inside}/"
    images, subfolders = [], []
    with os.scandir(f"{folder}/{inside}") as items:
        for item in items:
            if is_litter(item.name):
                continue
            if item.is_dir():
                subfolders.append(prefix + item.name)
            elif item.name.lower().endswith(EXTENSIONS):
                images.append(prefix + item.name)
            elif item.is_symlink() and not os.path.exists(item.path):
                if not inside:
                    raise UserError(f"{item.path} is a broken link, so a class may be missing. Repair or remove it.")
                stamps[prefix + item.name] = []
    return images, sorted(subfolders)


def _walk(folder: str, inside: str, stamps: dict[str, list[int]], ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(f"{folder}/{inside}")
    if real in ancestors:  # a link that leads back up
        return
    images, subfolders = _list(folder, inside, stamps)
    yield from images
    for subfolder in subfolders:
        yield from _walk(folder, subfolder, stamps, (*ancestors, real))
