"""Trying a user's transform, or a task's items, before the first step."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from xbench.config.schema import ResolvedConfig, ResolvedData
from xbench.data.loader import Batch, TrainLoader
from xbench.data.sources.base import Source
from xbench.data.sources.items import ItemSource
from xbench.data.transform import KeyedTransform, by_name
from xbench.errors import UserError
from xbench.fingerprint.walk import reachable

_TRIED_SAMPLES = 24  # a transform whose only draw is a coin toss passes by chance once in 2**24 runs


def try_samples(
    config: ResolvedConfig, source: Source, transform: Callable[..., Any] | None
) -> tuple[Batch, list[str]]:
    """The run's first few samples, and notes for the plan. Raises unless making them again gives the same bytes."""
    rows = min(config.train.global_batch, _TRIED_SAMPLES)
    steps = range(-(-_TRIED_SAMPLES // rows))
    with TrainLoader(config, source, steps, range(rows), workers=0, transform=transform) as loader:
        first, second = list(loader), list(loader)
    if [batch.hash for batch in first] != [batch.hash for batch in second]:
        raise UserError(
            f"{'the transform or the data set' if transform else 'the data set'} gives another result when it is run "
            "again on the same sample with the same key, so the batches would change with the workers and on resume. "
            "It has a generator or other state of its own. Draw from the global generators of Python, NumPy or "
            "torch, or from the `rng` that transform(sample, rng) is handed"
        )
    if transform is None:
        return first[0], []
    if isinstance(source, ItemSource):
        return first[0], list(_check_items(config, source, transform))
    return first[0], list(_check_floats(config, transform, first[0])) if first[0].images.is_floating_point() else []


def _check_items(config: ResolvedConfig, source: ItemSource, transform: Callable[..., Any]) -> Iterator[str]:
    """A library's pipeline passes over what it does not recognise, such as a box in a plain array."""
    declared, keyed_transform = source.declare(config.data.image_size), KeyedTransform(transform)
    untouched = [name for name, array in declared.items() if array.shape]
    with source.reading():
        for key in range(_TRIED_SAMPLES):
            with suppress(OSError):
                item = source.read_keyed(key % len(source), key)
                pair = item, keyed_transform.on_item(item, key, list(declared))
                before, after = (by_name(each, declared) for each in pair)
                untouched = [n for n in untouched if n in before and np.array_equal(before[n], after[n])]
    if untouched:
        yield (
            f"the transform left {', '.join(untouched)} unchanged in {_TRIED_SAMPLES} samples. If that is not meant: "
            "torchvision moves only tensors, PIL images and tv_tensors, and Albumentations only the keys that it knows"
        )
    if _normalising_steps(transform):
        yield "the transform has a Normalize, which the validation items do not pass through"


def _normalising_steps(transform: Callable[..., Any]) -> list[Any]:
    return [member for member in reachable(transform) if type(member).__name__ == "Normalize"]


def _check_floats(config: ResolvedConfig, transform: Any, batch: Batch) -> Iterator[str]:
    """Floats go to the model as they are, so they must be on the scale that evaluation uses."""
    data = config.data
    if config.distill.kind != "none":
        raise UserError("the teacher normalises pixels in its own way, so the transform must return uint8, not floats")
    ours = f"evaluation normalises with data.mean={data.mean} and data.std={data.std}"
    steps = _normalising_steps(transform)
    if len(steps) == 1:
        mean, std = (np.broadcast_to(np.asarray(values, float), 3).round(6) for values in (steps[0].mean, steps[0].std))
        if not _normalises_as(data, mean, std):
            theirs = f"data.mean={mean.tolist()} data.std={std.tolist()}".replace(", ", ",")
            raise UserError(f"{ours}, but the transform's Normalize has other values. Set {theirs}")
    elif not _normalises_as(data, 0, 1):
        low, high = float(batch.images.min()), float(batch.images.max())
        if low >= 0 and (high <= 1 or high > 2 / min(data.std)):
            raise UserError(
                f"the transform returns floats from {low:.3g} to {high:.3g}, which go to the model as they are, but "
                f"{ours}. Add that Normalize to the transform, or let it return uint8 pixels"
            )
        yield f"the transform's floats go to the model as they are; {ours}"


def _normalises_as(data: ResolvedData, mean: Any, std: Any) -> bool:
    return np.allclose(data.mean, mean, atol=1e-3) and np.allclose(data.std, std, atol=1e-3)
