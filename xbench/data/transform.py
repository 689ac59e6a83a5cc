"""Calling a user's transform on one sample, with every generator that it may use seeded from the sample's key."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map

from xbench import keyed
from xbench.config.schema import ResolvedConfig
from xbench.data.decoded.cache import DecodedCache, decode_through
from xbench.data.seeding import as_in_a_worker, sample_keys, seed_globals
from xbench.data.sources.base import StoredImage
from xbench.errors import UserError
from xbench.fingerprint.walk import is_albumentations, reachable


class KeyedTransform:
    def __init__(self, transform: Callable[..., Any]) -> None:
        self._transform, self._takes_generator = transform, _generator_argument(transform)
        # Albumentations draws from generators of its own, which a pipeline hands down to its steps.
        members = [member for member in reachable(transform) if is_albumentations(member)]
        steps = {id(step) for member in members for step in getattr(member, "transforms", ())}
        self._seedable = [member for member in members if id(member) not in steps]

    def on_image(self, image: Image.Image, key: int, size: int) -> NDArray[Any]:
        """uint8 (size, size, 3), or float32 (3, size, size) if the transform has normalised it."""
        if is_albumentations(self._transform):
            return _as_image(self._call({"image": np.array(image)}, key)["image"], size)
        return _as_image(self._call(image, key), size)

    def on_item(self, item: Any, key: int, names: Sequence[str]) -> Any:
        """`names` are those of a tuple's entries. The transform gets a copy, since the data set may keep its item."""
        item = _copied(item)
        if is_albumentations(self._transform):
            named = by_name(item, names)
            item = {name: np.array(part) if isinstance(part, Image.Image) else part for name, part in named.items()}
        try:
            return self._call(item, key)
        except Exception as error:
            generator = " and a NumPy generator" if self._takes_generator else ""
            error.add_note(f"A task's transform gets the whole item, here a {type(item).__name__}{generator}.")
            raise

    def _call(self, sample: Any, key: int) -> Any:
        seed_globals(key)
        for number, member in enumerate(self._seedable):
            member.set_random_seed(keyed.key(key, "albumentations", number))
        if is_albumentations(self._transform):
            return self._transform(**sample)
        if self._takes_generator is None:
            return self._transform(sample)
        generator = np.random.default_rng(key)
        if self._takes_generator == "by name":
            return self._transform(sample, rng=generator)
        return self._transform(sample, generator)


class TransformedViews:
    """`Views` that a user's transform makes."""

    def __init__(self, config: ResolvedConfig, transform: Callable[..., Any], cache: DecodedCache | None) -> None:
        self._config, self._transform, self._cache = config, KeyedTransform(transform), cache

    def scope(self) -> AbstractContextManager:
        return as_in_a_worker()

    def draw(self, step: int, slots: NDArray[np.int64]) -> list[int]:
        return sample_keys(self._config.seed, step, slots)

    def load(self, index: int, stored: StoredImage, draws: Sequence[int]) -> Image.Image:
        return decode_through(self._cache, index, stored, self._config.data)

    def make(self, loaded: Image.Image, draws: Sequence[int]) -> list[NDArray[Any]]:
        """Each call gets a copy, since a transform may draw on its image."""
        views = (self._transform.on_image(loaded.copy(), key, self._config.data.image_size) for key in draws)
        return [np.dstack([view, view[..., :1]]).copy() if view.dtype == np.uint8 else view for view in views]


def by_name(item: Any, names: Iterable[str]) -> Mapping[str, Any]:
    """An item's entries. Empty for one, such as a path, that only a transform turns into arrays."""
    if isinstance(item, tuple | list):
        return dict(zip(names, item, strict=False))
    return item if isinstance(item, Mapping) else {}


def _copied(item: Any) -> Any:
    """`deepcopy` would copy all of the tensor that an item is a slice of."""
    return tree_map(lambda part: part.clone() if isinstance(part, Tensor) else deepcopy(part), item)


def _generator_argument(transform: Callable[..., Any]) -> str | None:
    """How the transform takes a generator: by name, by position, or not at all."""
    parameters = inspect.signature(getattr(transform, "forward", transform)).parameters
    required = [p for p in parameters.values() if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return "by position" if len(required) == 2 else "by name" if "rng" in parameters else None


def _as_image(result: Any, size: int) -> NDArray[Any]:
    if isinstance(result, Image.Image):
        result = result.convert("RGB")
    if not hasattr(result, "__array_interface__") and not hasattr(result, "__array__"):
        raise UserError(f"the transform returned a {type(result).__name__}; it must return the image alone")
    values = np.asarray(result)
    channels_first = values.shape == (3, size, size) and (size != 3 or hasattr(result, "permute"))
    if not channels_first and values.shape != (size, size, 3):
        raise UserError(
            f"the transform returned an image shaped {values.shape}, but data.image_size={size} needs {size} x {size} "
            "pixels in 3 channels. End it with a crop or a resize to that size, or change data.image_size"
        )
    if values.dtype == np.uint8:
        return values.transpose(1, 2, 0) if channels_first else values
    if values.dtype.kind != "f":
        raise UserError(f"the transform returned {values.dtype} pixels; return uint8, or floats that are normalised")
    return (values if channels_first else values.transpose(2, 0, 1)).astype(np.float32)
