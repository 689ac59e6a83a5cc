"""Evaluating a trained model outside a run, with per-class and per-image tables."""

import csv
import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xbench.config import resolve
from xbench.config.schema import Config
from xbench.data import Source, open_split, split_classes
from xbench.device import open_backend
from xbench.errors import UserError
from xbench.files import write_atomically
from xbench.model.trained import Trained, load_trained
from xbench.train.evaluator import Evaluator, Scores

_DEFAULT_BATCH = 64


@dataclass(frozen=True)
class Assessment:
    line: dict[str, Any]  # the fields of an evals.jsonl line
    scores: Scores
    where: str
    is_main: bool


def assess(config: Config, *, per_class: Path | None = None, predictions: Path | None = None) -> Assessment:
    """Evaluate `model.checkpoint` or `model.pretrained` on the evaluation split of `data.root`."""
    config = resolve(config)
    for path in filter(None, (per_class, predictions)):
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"cannot write {path}: give a file name in a folder that exists")
    with open_backend(config) as backend:
        for warning in backend.hardware.warnings if backend.world.is_main else ():
            print(f"warning: {warning}", file=sys.stderr)
        found = split_classes(config.data, "val")
        trained = load_trained(config)
        source = _open(config, trained, found)
        rows = (config.train.micro_batch or _DEFAULT_BATCH) * backend.hardware.devices // backend.world.size
        evaluator = Evaluator(config, source, rows, backend, replay=backend.tracer is not None)
        (scores,) = evaluator([backend.place(trained.module)])
    hardware, is_main = backend.hardware, backend.world.is_main
    if is_main:
        for message in evaluator.unreadable:
            print(f"warning: {message}", file=sys.stderr)
        if per_class:
            _write_csv(per_class, _class_rows(scores, source.classes))
        if predictions:
            _write_csv(predictions, _image_rows(scores, source))
    where = f"{hardware.devices} x {hardware.name}, {hardware.precision} {hardware.precision_note}".strip()
    return Assessment({"step": trained.step, "epoch": trained.epoch, **scores.summary()}, scores, where, is_main)


def _open(config: Config, trained: Trained, found: Sequence[str]) -> Source:
    if not config.data.class_map:
        return open_split(config.data, "val", trained.classes_for(found))
    source = open_split(config.data, "val")
    if len(source.classes) > trained.outputs:
        raise UserError(f"data.class_map has {len(source.classes)} classes, and the model {trained.outputs} outputs")
    return source


def _class_rows(scores: Scores, classes: Sequence[str]) -> Iterator[tuple]:
    yield "class", "label", "count", "top1", "top5"
    for label in np.unique(scores.labels[scores.labels >= 0]):
        ranks = scores.ranks[scores.labels == label]
        yield classes[label], label, len(ranks), *(round(100 * (ranks < k).mean(), 4) for k in (1, 5))


def _image_rows(scores: Scores, source: Source) -> Iterator[tuple]:
    yield "image", "class", "prediction", "predicted_label", "confidence", "correct"
    names = dict(enumerate(source.classes))
    for index in np.flatnonzero(scores.labels >= 0):
        label, predicted = int(scores.labels[index]), int(scores.predictions[index])
        confidence = round(scores.confidences[index], 6)
        yield (
            source.name(int(index)),
            names[label],
            names.get(predicted, ""),
            predicted,
            confidence,
            int(label == predicted),
        )


def _write_csv(path: Path, rows: Iterable[tuple]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    try:
        write_atomically(path, text.getvalue().encode(errors="surrogateescape"))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a file or class name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
