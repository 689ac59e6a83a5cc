"""Normalisation layers in a form that XLA's partitioner keeps on the device that holds the samples.

torch_xla lowers LayerNorm, GroupNorm, InstanceNorm and BatchNorm through one operation, `native_batch_norm`,
to HLO that the partitioner runs whole on every device, after gathering the batch. Means and products it splits.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def local_norms() -> Iterator[None]:
    """Inside, the replacement holds for every XLA tensor: in any model, and in a recomputed forward pass too."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel, if another backend is open
        library.impl("native_batch_norm", _batch_norm, "AutogradXLA", allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    wide, axes, per_channel = x.float(), (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    if training:
        mean = wide.mean(axes)
        centred = wide - mean.view(per_channel)
        var = (centred * centred).mean(axes)
        if running_mean is not None and running_var is not None:
            count = x.numel() // x.shape[1]
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((var * (count / (count - 1))).to(running_var.dtype), momentum)
    else:
        assert running_mean is not None and running_var is not None
        mean, var = running_mean.float(), running_var.float()
        centred = wide - mean.view(per_channel)
    inverse_deviation = (var + eps).rsqrt()
    y = centred * (inverse_deviation if weight is None else inverse_deviation * weight).view(per_channel)
    if bias is not None:
        y = y + bias.view(per_channel)
    return y.to(x.dtype), mean.detach(), inverse_deviation.detach()
