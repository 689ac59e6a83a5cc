"""From uint8 pixels to the loss, as one module: what DDP wraps and torch.compile traces."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xbench.config.plan import Plan
from xbench.config.schema import DataConfig
from xbench.device import Backend
from xbench.errors import UserError
from xbench.model.batchnorm import SpanningGroups, weighted_statistics
from xbench.model.keying import KeyedModel
from xbench.model.trained import Trained
from xbench.train.losses import distillation_loss, label_loss, mixed_targets


class Inputs(NamedTuple):
    """One pass's samples. `weights` is 1 / global batch, and 0 for padding."""

    images: Tensor
    labels: Tensor
    partner_labels: Tensor
    lam: Tensor
    weights: Tensor
    keys: Tensor


class Normalise:
    """The only thing that the device does to the pixels: NHWC uint8 to NCHW floats."""

    def __init__(self, data: DataConfig, backend: Backend) -> None:
        self.mean, self.std = (
            (torch.tensor(values).view(1, 3, 1, 1) * 255).to(backend.device) for values in (data.mean, data.std)
        )
        self.dtype, self.channels_last = backend.precision.dtype, backend.channels_last

    def __call__(self, images: Tensor) -> Tensor:
        x = images.permute(0, 3, 1, 2)
        x = x if self.channels_last else x.contiguous()
        return ((x.float() - self.mean) / self.std).to(self.dtype)


class Teacher:
    """Not a module, so that DDP and the optimiser never see its weights."""

    def __init__(self, trained: Trained, classes: Sequence[str], outputs: int, backend: Backend) -> None:
        self.module, self.normalise = backend.place(trained.module), Normalise(trained.config.data, backend)
        index = {name: label for label, name in enumerate(trained.classes_for(classes))}
        columns = [index[name] for name in classes]
        if len(columns) != outputs:
            raise UserError(f"distillation needs a head of the data's {len(classes)} classes; unset model.num_classes")
        self.columns = torch.tensor(columns).to(backend.device)

    def __call__(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self.module(self.normalise(images)).index_select(1, self.columns)


class Objective(nn.Module):
    def __init__(self, plan: Plan, model: KeyedModel, teacher: Teacher | None, backend: Backend) -> None:
        super().__init__()
        self.model, self.functional = model.module, model.functional
        self.samples, self.batch_norms, self.bn_group = model.samples, model.batch_norms, plan.bn_group
        self.config, self.teacher = plan.config, teacher
        self.normalise, self.precision = Normalise(plan.config.data, backend), backend.precision

    def begin(self, inputs: Inputs, groups: SpanningGroups | None = None) -> None:
        """Tell the keyed layers of the next pass."""
        self.samples.begin(inputs.keys, self.bn_group, groups)

    def totals(self, loss: Tensor, inputs: Inputs) -> Tensor:
        """After a pass: its share of the step's loss, then of the BatchNorm statistics."""
        statistics = [weighted_statistics(self.batch_norms, inputs.weights)] if self.batch_norms else []
        return torch.cat([loss.detach()[None], *statistics])

    def forward(self, inputs: Inputs) -> Tensor:
        """This pass's share of the global batch's mean loss."""
        config, x = self.config, self.normalise(inputs.images)
        with self.precision.autocast():
            with self.functional:
                output = self.model(x)
            taught = self.teacher(inputs.images) if self.teacher else None
        # A distilled DeiT has a second head for the teacher; any other model uses its one head twice.
        heads = (output,) if isinstance(output, Tensor) else output
        logits = heads[0].float()
        targets = mixed_targets(
            inputs.labels, inputs.partner_labels, inputs.lam, logits.shape[1], config.augment.label_smoothing
        )
        losses = label_loss(logits, targets, config.train)
        if taught is not None:
            alpha = config.distill.alpha
            losses = losses * (1 - alpha) + distillation_loss(heads[-1].float(), taught.float(), config.distill) * alpha
        return (losses * inputs.weights).sum()
