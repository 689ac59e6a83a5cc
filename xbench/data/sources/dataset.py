"""A user's own map-style data set of images, each with a class or with numbers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

from xbench import keyed
from xbench.data.arrays import Array
from xbench.data.failures import describe, is_bad_file, patiently
from xbench.data.sources.base import Source, StoredImage, Target
from xbench.errors import ReadFailed, UserError

_ITEM = "(image, label), with a PIL image, a uint8 HWC array or encoded bytes, and an integer or numbers"


class UserSource(Source):
    """Reading it runs the user's code."""

    portable = False  # its class may exist only in a notebook or in the running script
    listed: NDArray[Any]

    @property
    def stored_labels(self) -> NDArray[np.integer]:
        return self.listed

    def name(self, index: int) -> str:
        return f"item {index}"

    def advice_if_lost(self, index: int, error: OSError) -> str:
        return (
            "If the item is lost for good, let the data set raise xbench.data.Unreadable for it. It then counts as "
            "a bad file, so the results will differ from those with it."
        )

    def reading(self) -> AbstractContextManager:
        from xbench.data.seeding import as_in_a_worker  # imports torch, which other sources' workers never load

        return as_in_a_worker()

    def read_keyed(self, index: int, key: int) -> Any:
        from xbench.data.seeding import seed_globals

        seed_globals(keyed.key(key, "item", index))
        return self.read(index)


class DatasetSource(UserSource):
    def __init__(
        self, dataset: Any, listed: NDArray[Any], classes: Sequence[str] | None, *, named: bool = True
    ) -> None:
        """`listed` is each item's label. Without `named`, the data set's own class names are passed over."""
        self.dataset, self.listed = dataset, listed
        names = class_names(dataset) if named else []
        count = self._count_classes(names)
        if not hasattr(dataset, "classes") and self.listed.ndim == 1:
            names = names[: int(self.listed.max()) + 1]  # a Subset may keep only the first few classes
        # A training set without names has bare numbers for classes. Those match by position.
        by_name = bool(names) and list(classes or names) != numbered(len(classes or names))
        super().__init__("The data set", names or numbered(count), classes, named=by_name)

    def _count_classes(self, names: list[str]) -> int:
        if self.listed.min() < 0:
            raise UserError(f"The data set needs one integer label, 0 or more, for each of its {len(self)} items.")
        count = int(self.listed.max()) + 1
        if names and count > len(names):
            raise UserError(f"The data set has labels up to {count - 1}, but its .classes has {len(names)} names.")
        return count

    def read(self, index: int) -> StoredImage:
        image, label = _item(self.dataset, index)
        if not self._agrees(label, self.listed[index]):
            raise UserError(
                f"Item {index} of the data set has label {label}, but had {self.listed[index]} when it was listed. "
                "Labels must be fixed, and agree with .targets."
            )
        if isinstance(image, bytes | Image.Image) or _is_pixels(image):
            return image
        kind = f"{type(image).__name__} {getattr(image, 'dtype', '')} {tuple(getattr(image, 'shape', ()))}"
        raise UserError(
            f"Item {index} of the data set holds a {kind}. Remove its transform, or give that to fit(transform=...): "
            f"items must be {_ITEM}."
        )

    def _agrees(self, label: Any, listed: Any) -> bool:
        return label == int(listed)


class NumbersSource(DatasetSource):
    """Each image has a row of numbers: 0 or 1 for each of several labels, or values to regress.

    The `classes` name the columns.
    """

    def __init__(
        self, dataset: Any, listed: NDArray[Any], classes: Sequence[str] | None, *, named: bool = True
    ) -> None:
        super().__init__(dataset, listed.astype(np.float32).reshape(len(listed), -1), classes, named=named)

    def use_classes(self, classes: Sequence[str]) -> None:
        super().use_classes(classes)
        if self.listed.shape[1] != len(self.classes):
            raise UserError(
                f"The data set has {self.listed.shape[1]} numbers for each image, but the run has {len(self.classes)}."
            )
        self._targets = self.listed[:, self._relabel.argsort()]
        self.target_array = Array((len(self.classes),))

    def _count_classes(self, names: list[str]) -> int:
        if len(bad := np.flatnonzero(~np.isfinite(self.listed).all(1))):
            raise UserError(f"Item {bad[0]} of the data set has a target that is not finite: {self.listed[bad[0]]}.")
        count = self.listed.shape[1]
        if names and count != len(names):
            raise UserError(
                f"The data set has {count} number(s) for each image, but its .classes has {len(names)} names. "
                "A class label must be an integer."
            )
        return count

    def target(self, index: int) -> Target:
        return self._targets[index]

    @property
    def targets(self) -> NDArray[np.float32]:
        return self._targets

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(ascii(self.classes).encode() + self._targets.astype("<f4").tobytes())

    def _agrees(self, label: Any, listed: Any) -> bool:
        return np.array_equal(np.asarray(label).astype(np.float32).ravel(), listed)


def from_dataset(dataset: Any, classes: Sequence[str] | None = None) -> Source:
    """Wrap a map-style data set.

    Args:
        dataset: Its items are (image, label). A label is an integer, a float or a row of numbers.
            Without `.targets`, every item is read once for its label. `.classes` names the classes or the columns.
        classes: The order to put them in, such as that of the training set.
    """
    listed = list_labels(dataset)
    return (DatasetSource if are_class_labels(listed) else NumbersSource)(dataset, listed, classes)


def are_class_labels(listed: NDArray[Any]) -> bool:
    return listed.ndim == 1 and listed.dtype.kind in "iu"


def numbered(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def class_names(dataset: Any) -> list[str]:
    """A Subset, such as `random_split` makes, has those of the data set that it is part of."""
    while not hasattr(dataset, "classes") and type(dataset).__name__ == "Subset":
        dataset = dataset.dataset
    return [str(name) for name in getattr(dataset, "classes", ())]


def check_map_style(dataset: Any) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or len(dataset) == 0:
        raise UserError("The data set must have a length above 0 and be indexable by position.")


def list_labels(dataset: Any, retry_seconds: float = 0) -> NDArray[Any]:
    check_map_style(dataset)
    problem = UserError(
        f"The data set needs one integer label, 0 or more, for each of its {len(dataset)} items; or for each the same "
        "count of numbers. Several labels are a row with 0 or 1 for every class."
    )
    labels = getattr(dataset, "targets", None)
    if labels is None:
        labels = [patiently(partial(_label, dataset, index), retry_seconds) for index in range(len(dataset))]
    try:
        listed = np.asarray(labels)
    except ValueError as error:  # rows of different lengths
        raise problem from error
    if listed.shape[:1] != (len(dataset),) or listed.ndim > 2 or listed.dtype.kind not in "biuf" or not listed.size:
        raise problem
    return listed


def _is_pixels(image: Any) -> bool:
    is_bytes = isinstance(image, np.ndarray) and image.dtype == np.uint8
    return is_bytes and image.ndim >= 2 and image.shape[2:] in ((), (1,), (3,), (4,))


def _item(dataset: Any, index: int) -> Sequence[Any]:
    item = dataset[index]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise UserError(f"Item {index} of the data set is a {type(item).__name__}. Items must be {_ITEM}.")
    return item


def _label(dataset: Any, index: int) -> Any:
    try:
        return _item(dataset, index)[1]
    except OSError as error:
        cause = f"Cannot read item {index} of the data set for its label: {describe(error)}."
        if is_bad_file(error):
            raise UserError(f"{cause} Give the data set .targets.") from error
        raise ReadFailed(cause, "With .targets, the data set's items are not read for their labels.") from error
