"""A user's own map-style data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from xbench.data.sources.base import Source, StoredImage
from xbench.errors import UserError

_ITEM = "(image, label), with a PIL image, a uint8 HWC array or encoded bytes, and an integer"


class DatasetSource(Source):
    portable = False  # its class may exist only in a notebook or in the running script

    def __init__(self, dataset: Any, classes: Sequence[str] | None) -> None:
        self._dataset = dataset
        self._labels = _labels_of(dataset)
        count = int(self._labels.max()) + 1
        names = [str(name) for name in getattr(dataset, "classes", ())]
        if names and count > len(names):
            raise UserError(f"The data set has labels up to {count - 1}, but its .classes has {len(names)} names.")
        # A training set without names, such as a Subset, has bare numbers for classes. Those match by position.
        by_name = bool(names) and list(classes or names) != [str(label) for label in range(len(classes or names))]
        super().__init__("The data set", names or [str(label) for label in range(count)], classes, named=by_name)

    @property
    def stored_labels(self) -> NDArray[np.integer]:
        return self._labels

    def name(self, index: int) -> str:
        return f"item {index}"

    def read(self, index: int) -> StoredImage:
        image, label = _item(self._dataset, index)
        if label != int(self._labels[index]):
            raise UserError(
                f"Item {index} of the data set has label {label}, but had {self._labels[index]} when it was listed. "
                "Labels must be fixed, and agree with .targets."
            )
        if isinstance(image, bytes | Image.Image) or _is_pixels(image):
            return image
        kind = f"{type(image).__name__} {getattr(image, 'dtype', '')} {tuple(getattr(image, 'shape', ()))}"
        raise UserError(f"Item {index} of the data set holds a {kind}. Remove its transform: items must be {_ITEM}.")


def from_dataset(dataset: Any, classes: Sequence[str] | None = None) -> Source:
    """Wrap a data set of (image, label) items. Without `.targets`, every item is read once for its label."""
    return DatasetSource(dataset, classes)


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
        raise UserError(
            f"Cannot read item {index} of the data set for its label: {error}. Give it .targets."
        ) from error


def _labels_of(dataset: Any) -> NDArray[np.int64]:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or len(dataset) == 0:
        raise UserError("The data set must have a length above 0 and be indexable by position.")
    targets = getattr(dataset, "targets", None)
    labels = np.asarray([_label(dataset, i) for i in range(len(dataset))] if targets is None else targets)
    if labels.shape != (len(dataset),) or labels.dtype.kind not in "iu" or labels.min() < 0:
        raise UserError(f"The data set needs one integer label, 0 or more, for each of its {len(dataset)} items.")
    return labels.astype(np.int64)
