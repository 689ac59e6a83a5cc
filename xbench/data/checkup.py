"""Checking a data set before a run: its splits, its files, the loader's speed, and what a batch looks like."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from xbench.config.schema import Config
from xbench.data.loader import Batch, EvalLoader, TrainLoader
from xbench.data.progress import track
from xbench.data.sources.base import Source

_CHECK_BATCH = 64
_TIMED_BATCH = 256  # at most; a larger global batch is no faster per image, and slower to wait for
_SHEET_IMAGES, _SHEET_COLUMNS, _TILE, _CAPTION = 48, 8, 160, 28


@dataclass(frozen=True)
class SplitReport:
    images: int
    classes: int
    smallest_class: int  # among those with images
    largest_class: int
    empty_classes: list[str]
    fingerprint: str
    checked: int
    unreadable: list[str]
    left_out: dict[str, list[str]]  # by the reason


def check_split(config: Config, source: Source, name: str, limit: int | None, workers: int) -> SplitReport:
    """Count the classes, and decode up to `limit` images spread evenly over the split."""
    targets = source.targets
    if targets.ndim == 1:
        counts = np.bincount(targets, minlength=len(source.classes))
    else:
        counts = np.count_nonzero(np.isfinite(targets) if config.train.task == "regress" else targets, axis=0)
    indices = range(0, len(source), math.ceil(len(source) / (limit or len(source))))
    with EvalLoader(config, source, indices, _CHECK_BATCH, workers=workers, lists_failures=True) as loader:
        batches = track(loader, len(loader), f"Decoding batches of {name}")
        unreadable = [message for batch in batches for message in batch.unreadable]
    return SplitReport(
        images=len(source),
        classes=len(source.classes),
        smallest_class=int(counts[counts > 0].min(initial=counts.max())),
        largest_class=int(counts.max()),
        empty_classes=[source.classes[label] for label in np.flatnonzero(counts == 0)],
        fingerprint=source.fingerprint,
        checked=len(indices),
        unreadable=unreadable,
        left_out={reason: list(names) for reason, names in source.left_out.items()},
    )


def time_loader(config: Config, source: Source, workers: int, seconds: float) -> tuple[float, Batch]:
    """Images a second, and the run's first batch."""
    slots = range(min(config.train.global_batch, _TIMED_BATCH))
    with TrainLoader(config, source, range(2**40), slots, workers=workers) as loader:
        batches = iter(loader)
        first = next(batches)
        for _ in range(config.data.prefetch + workers):  # until every worker has started and none is ahead
            next(batches)
        start, images = time.perf_counter(), 0
        while not images or time.perf_counter() - start < seconds:
            images += len(next(batches).labels)
        return images / (time.perf_counter() - start), first


def save_contact_sheet(batch: Batch, classes: tuple[str, ...], path: Path) -> None:
    """The first samples as the model gets them, each above its labels and their weights."""
    count = min(len(batch.labels), _SHEET_IMAGES)
    columns = min(count, _SHEET_COLUMNS)
    sheet = Image.new("RGB", (columns * _TILE, math.ceil(count / columns) * (_TILE + _CAPTION)), "white")
    for row in range(count):
        left, top = row % columns * _TILE, row // columns * (_TILE + _CAPTION)
        tile = Image.new("RGB", (_TILE - 4, _TILE + _CAPTION), "white")  # its edge cuts long names short
        image = Image.fromarray(batch.images[row].numpy())
        resample = Image.Resampling.NEAREST if image.width < _TILE else Image.Resampling.BICUBIC
        tile.paste(image.resize((_TILE - 4, _TILE - 4), resample))
        lam = float(batch.lam[row])
        weighted = ((lam, batch.labels[row]), (1 - lam, batch.partner_labels[row]))
        caption = "\n".join(f"{weight:.2f} {_caption(label.numpy(), classes)}" for weight, label in weighted if weight)
        ImageDraw.Draw(tile).multiline_text((0, _TILE - 3), caption, "black", spacing=2)
        sheet.paste(tile, (left + 2, top + 2))
    sheet.save(path, "PNG")


def _caption(target: NDArray[Any], classes: tuple[str, ...]) -> str:
    if target.ndim == 0:
        return f"#{target} {classes[target]}"
    pairs = zip(classes, target.tolist(), strict=True)
    return ", ".join(name if value == 1 else f"{name} {value:g}" for name, value in pairs if value)
