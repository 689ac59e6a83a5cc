"""Evaluation in which every image counts exactly once, whatever the layout."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xbench.config.batching import share
from xbench.config.schema import Config
from xbench.data import EvalLoader, Source
from xbench.device import Backend
from xbench.device.tracing import NotReplayable
from xbench.errors import UserError
from xbench.train.forward import Forward, eval_mode
from xbench.train.objective import Normalise
from xbench.train.stepper import pad_rows

_Logits = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Scores:
    """One entry for each image of the split, in its order. An unreadable image has label -1."""

    labels: NDArray[np.int64]
    predictions: NDArray[np.int64]
    confidences: NDArray[np.float64]
    ranks: NDArray[np.int64]  # how many classes come before the true one
    losses: NDArray[np.float64]

    def summary(self) -> dict[str, float]:
        read = self.labels >= 0
        count = int(read.sum())
        if not count:
            raise UserError("none of the evaluation images can be read; `xbench doctor` lists the causes")
        top1, top5 = (100 * int((self.ranks[read] < k).sum()) / count for k in (1, 5))
        return {"top1": top1, "top5": top5, "loss": math.fsum(self.losses[read]) / count, "count": count}


def describe_scores(line: dict[str, Any]) -> str:
    text = f"top-1 {line['top1']:.2f}  top-5 {line['top5']:.2f}  loss {line['loss']:.4f}  on {line['count']:,} images"
    return text + (f"  (EMA top-1 {line['ema_top1']:.2f})" if "ema_top1" in line else "")


def _score(logits: Tensor, labels: Tensor) -> Tensor:
    """On the host and in float64: devices break ties differently, and bf16 cannot count."""
    log_p = logits.double().log_softmax(1)
    true = log_p.gather(1, labels.clamp(min=0)[:, None])
    earlier = torch.arange(log_p.shape[1]) < labels[:, None]
    ranks = ((log_p > true) | ((log_p == true) & earlier)).sum(1)
    ranks[true[:, 0].isnan()] = 2**31
    best, predictions = log_p.max(1)
    return torch.stack([labels, predictions, best.exp(), ranks, -true[:, 0]], 1)


class Evaluator:
    def __init__(self, config: Config, source: Source, rows: int, backend: Backend, *, replay: bool) -> None:
        """`rows` is the most images that one process puts through the model at once."""
        world, local = backend.world, backend.hardware.devices // backend.world.size
        largest_share = math.ceil(len(source) / world.size)
        self._rows = math.ceil(min(rows, largest_share) / local) * local
        self._batches = math.ceil(largest_share / self._rows)
        self._backend, self._normalise, self._replay = backend, Normalise(config.data, backend), replay
        self._blank = torch.zeros(0, config.data.eval_size or 0, config.data.eval_size or 0, 3, dtype=torch.uint8)
        indices = share(len(source), world.size, world.rank)
        self._loader = EvalLoader(
            config, source, indices, self._rows, workers=backend.hardware.workers, pin_memory=backend.pin_memory
        )
        self.unreadable: list[str] = []

    def __call__(self, models: Sequence[nn.Module]) -> list[Scores]:
        """Score several models on one reading of the images. Each is left in the mode it was in."""
        with self._loader, eval_mode(*models):  # between evaluations, its workers would only hold memory
            own, unreadable = self._own_share([self._forward(model) for model in models])
        shares, messages = zip(*self._backend.world.gather((own.numpy(), unreadable)), strict=True)
        self.unreadable = [message for part in messages for message in part]
        return [
            Scores(labels.astype(np.int64), predictions.astype(np.int64), confidences, ranks.astype(np.int64), losses)
            for labels, predictions, confidences, ranks, losses in np.concatenate(shares, 1).transpose(0, 2, 1)
        ]

    def _forward(self, model: nn.Module) -> _Logits:
        """Each evaluation traces afresh, since the model's Python may have changed since the last."""
        forward = Forward(model, self._normalise, self._backend)
        if self._replay:
            with suppress(NotReplayable):
                return forward.replayed(self._send(self._blank))
        return forward

    def _own_share(self, forwards: Sequence[_Logits]) -> tuple[Tensor, list[str]]:
        scores, unreadable = [], list[str]()
        for batch in self._loader:
            scores.append(torch.stack([_score(own, batch.labels) for own in self._logits(forwards, batch.images)]))
            unreadable += batch.unreadable
        if self._backend.hardware.static_shapes:  # all hosts run one program, even one that is out of images
            for _ in range(self._batches - len(scores)):
                self._logits(forwards, self._blank)
        return torch.cat([torch.empty(len(forwards), 0, 5, dtype=torch.float64), *scores], 1), unreadable

    def _logits(self, forwards: Sequence[_Logits], images: Tensor) -> list[Tensor]:
        sent = self._send(images)
        return [self._backend.fetch_samples(forward(sent))[: len(images)] for forward in forwards]

    def _send(self, images: Tensor) -> Tensor:
        return self._backend.send(pad_rows(images, self._rows if self._backend.hardware.static_shapes else None))[0]
