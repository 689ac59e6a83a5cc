"""The base class of every task."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor, nn

from xbench.data.arrays import Array
from xbench.errors import UserError
from xbench.metrics import Metric

TensorBatch = Mapping[str, Tensor]
Gathered = Mapping[str, NDArray[Any]]


class Task:
    """What a batch holds, and how to judge a model's output for it. Only `losses` is required.

    Each method sees some part of the global batch, so it must treat each sample on its own. xbench does the
    weighting, padding and sums. `forward` and `losses` run on the device in training. In evaluation, `losses`,
    `scores` and `counts` run on the CPU, on real samples only.

    Attributes:
        metrics: Says of the names that `summarize` gives whether higher is better. The first picks the best
            checkpoint, unless `train.best_by` names another. With none, the validation loss does.
    """

    metrics: Sequence[Metric] = ()

    def arrays(self, size: int) -> Mapping[str, Array] | None:
        """One sample's arrays by name, for `data.image_size` in training and `data.eval_size` in evaluation.

        An array called `image` that is uint8 (height, width, 3) reaches the other methods normalised, with channels
        first. None keeps xbench's own images and augmentation: a batch then holds `image`, `label`, and `target`,
        which is mixed and smoothed in training.
        """
        return None

    def forward(self, model: nn.Module, batch: TensorBatch) -> Any:
        """The model's output: a tensor with samples on axis 0, or a tuple or dict of them."""
        return model(batch["image"])

    def losses(self, output: Any, batch: TensorBatch) -> Tensor:
        """One loss a sample, shaped (samples,). The floats in `output` are float32 in every precision."""
        raise UserError(f"{type(self).__name__} needs a method losses(output, batch) that gives one value a sample")

    def scores(self, output: Any, batch: TensorBatch) -> Mapping[str, Tensor]:
        """Values with samples on axis 0, which are kept for the whole validation set."""
        return {}

    def counts(self, output: Any, batch: TensorBatch) -> Mapping[str, Tensor]:
        """Totals over this batch, such as a confusion matrix, which are added up over the validation set."""
        return {}

    def summarize(self, scores: Gathered, counts: Gathered) -> Mapping[str, float]:
        """The metrics, from the whole validation set's scores and counts. By default, the mean of each score."""
        return {name: math.fsum(values.ravel()) / values.size for name, values in scores.items()}
