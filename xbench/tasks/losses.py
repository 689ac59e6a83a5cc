"""Targets and losses, one value per sample, so that any cut of the batch adds up to the same mean."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from xbench.config.schema import DistillConfig, TrainConfig


def one_hot(labels: Tensor, classes: int) -> Tensor:
    # torch's own checks the range of the labels, which waits for the device.
    return (labels[:, None] == torch.arange(classes, dtype=labels.dtype, device=labels.device)).float()


def as_rows(labels: Tensor, classes: int) -> Tensor:
    """Class labels become one-hot, and rows of numbers stay as they are."""
    return one_hot(labels, classes) if labels.ndim == 1 else labels


def mixed_targets(
    labels: Tensor, partner_labels: Tensor, lam: Tensor, classes: int, smoothing: float, answers: int | None = None
) -> Tensor:
    """`smoothing` is spread over the possible `answers`: by default the classes, and for a yes or no, two."""
    lam = lam[:, None]
    mixed = as_rows(labels, classes) * lam + as_rows(partner_labels, classes) * (1 - lam)
    return mixed * (1 - smoothing) + smoothing / (answers or classes)


def label_loss(
    logits: Tensor,
    targets: Tensor,
    settings: TrainConfig,
    class_weights: Tensor | None = None,
    pos_weight: Tensor | None = None,
) -> Tensor:
    if settings.loss == "ce":
        weighted = targets if class_weights is None else targets * class_weights
        return -(weighted * logits.log_softmax(1)).sum(1)
    if settings.bce_threshold is not None:
        targets = (targets > settings.bce_threshold).float()
    per_class = binary_cross_entropy_with_logits(
        logits, targets, class_weights, reduction="none", pos_weight=pos_weight
    )
    return per_class.sum(1) if settings.bce_sum else per_class.mean(1)


def distillation_loss(logits: Tensor, teacher_logits: Tensor, settings: DistillConfig) -> Tensor:
    if settings.kind == "hard":
        return -(one_hot(teacher_logits.argmax(1), logits.shape[1]) * logits.log_softmax(1)).sum(1)
    student, teacher = ((each / settings.tau).log_softmax(1) for each in (logits, teacher_logits))
    # DeiT's published alpha is tuned for a divergence that is averaged over the classes too.
    return (teacher.exp() * (teacher - student)).mean(1) * settings.tau**2
