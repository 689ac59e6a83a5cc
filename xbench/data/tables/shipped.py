"""The label files that ImageNet, Tiny ImageNet and CUB come with, as tables."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from xbench.data.sources.listing import subfolders_of
from xbench.data.tables.read import read_table
from xbench.data.tables.table import Row, Table, tidy
from xbench.errors import UserError

_KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
_KAGGLE_LABELS = "LOC_val_solution.csv"
_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
_TINY_LABELS = "val_annotations.txt"
CUB_SPLITS = "train_test_split.txt"


def validation_table(folder: Path) -> Table | None:
    """For a validation folder whose images have not been moved into class folders."""
    inside = subfolders_of(folder)
    if inside == ["images"] and (folder / _TINY_LABELS).is_file() and not subfolders_of(folder / "images"):
        table = read_table(folder / _TINY_LABELS)
        return _table(table.path, [Row(row.line, row.cells[:2]) for row in table.rows])
    if inside or not _is_imagenets(folder):
        return None
    labels = imagenet_labels(folder)
    if labels is None:
        raise UserError(
            f"{folder} is ImageNet's validation folder, whose labels come separately. "
            f"Put {_DEVKIT}.tar.gz or Kaggle's {_KAGGLE_LABELS} in {folder.absolute().parent}."
        )
    return _from_kaggle(labels) if labels.name == _KAGGLE_LABELS else _from_devkit(labels)


def imagenet_labels(folder: Path) -> Path | None:
    """Their file, if this is ImageNet's validation folder."""
    above = folder.absolute().parent
    homes = [folder, above, *([above.parents[2]] if above.match(_KAGGLE_IMAGES) else [])]
    files = (home / name for home in homes for name in (_KAGGLE_LABELS, _DEVKIT, f"{_DEVKIT}.tar.gz"))
    return next((file for file in files if file.exists()), None) if _is_imagenets(folder) else None


def _is_imagenets(folder: Path) -> bool:
    return any(folder.glob("ILSVRC2012_val_*"))


def home_of_splits(root: Path, names: Sequence[str]) -> Path:
    """Kaggle's ImageNet has them three folders down."""
    is_kaggles = (root / _KAGGLE_IMAGES).is_dir() and not any((root / name).exists() for name in names)
    return root / _KAGGLE_IMAGES if is_kaggles else root


def _from_kaggle(path: Path) -> Table:
    """A cell lists boxes as `synset x y x y`, all of one synset."""
    table = read_table(path)
    image, boxes = (table.column(name, "data.root") for name in ("ImageId", "PredictionString"))
    return _table(path, [Row(r.line, [r.cells[image], str(r.cells[boxes]).partition(" ")[0]]) for r in table.rows])


def _from_devkit(devkit: Path) -> Table:
    """Line n has the id of image n. The ids are not in the synsets' order; meta.mat pairs them."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with _understood(devkit, tarfile.TarError, EOFError, MatReadError, TypeError, OSError):
        meta, truth = _devkit_files(devkit)
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True, variable_names=["synsets"])["synsets"]
        synset_of = dict(zip(map(int, synsets["ILSVRC2012_ID"]), map(str, synsets["WNID"]), strict=True))
        ids = enumerate(map(int, truth.split()), 1)
        return _table(devkit, [Row(line, [f"ILSVRC2012_val_{line:08d}", synset_of[number]]) for line, number in ids])


def _devkit_files(devkit: Path) -> list[bytes]:
    if devkit.is_dir():
        return [(devkit / name).read_bytes() for name in _DEVKIT_FILES]
    with tarfile.open(devkit) as tar:
        return [(tar.extractfile(f"{_DEVKIT}/{name}") or io.BytesIO()).read() for name in _DEVKIT_FILES]


def cub_table(root: Path) -> Table | None:
    """Its test images are the validation split, and the folders under images/ the classes."""
    splits, names = root / CUB_SPLITS, root / "images.txt"
    if not (splits.is_file() and (root / "images").is_dir()):
        return None
    if not names.is_file():
        raise UserError(
            f"{splits} gives CUB's split by image number, but images.txt, which numbers the images, is not beside it. "
            f"Restore that file, or train on a hold-out with data.root={root / 'images'} data.val_fraction=0.1."
        )
    with _understood(splits):
        side_of = {number: {"1": "train", "0": "val"}[side] for number, side in _pairs(splits)}
        images = enumerate(_pairs(names), 1)
        rows = [Row(line, [path, path.partition("/")[0], side_of[number]]) for line, (number, path) in images]
    return Table(names, ["image", "label", "split"], rows)


def _pairs(path: Path) -> list[list[str]]:
    return [tidy(line).split(None, 1) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _table(path: Path, rows: list[Row]) -> Table:
    if any(len(row.cells) < 2 for row in rows):
        raise UserError(f"{path} is not as its makers ship it: it has no labels. Download it again.")
    return Table(path, ["image", "label"], rows)


@contextmanager
def _understood(path: Path, *errors: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (KeyError, ValueError, IndexError, *errors)
    try:
        yield
    except expected as error:
        raise UserError(f"{path} is not as its makers ship it ({error!r}). Download it again.") from error
