"""BatchNorm over several runs of rows, or over the rows of several processes, with an eager device's fused kernel.

With a momentum of 1, that kernel also hands back the statistics.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import batch_norm

from xbench.device.team import Team


def normalise_groups(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, statistics_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The output; and for each group, its means and then its unbiased variances."""
    # The kernel writes into a given output correctly only in these layouts.
    usual_layout = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    # Exact mode keeps the rounding of autograd's backward pass, on which its stored runs depend.
    if groups > 1 and usual_layout and not torch.are_deterministic_algorithms_enabled():
        return _WithoutCopies.apply(x, weight, bias, groups, eps)
    measured = x.new_zeros(groups, 2, x.shape[1], dtype=statistics_dtype)
    parts = [
        batch_norm(rows, mean, var, weight, bias, True, 1.0, eps)
        for rows, (mean, var) in zip(x.chunk(groups) if groups > 1 else [x], measured, strict=True)
    ]
    return torch.cat(parts) if groups > 1 else parts[0], measured


class _WithoutCopies(torch.autograd.Function):
    """Autograd would split the batch and join the results, and do the same to their gradients."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(x.dtype, torch.float32)
        scale, shift = (None if tensor is None else tensor.to(wide) for tensor in (weight, bias))
        y = torch.empty_like(x)
        measured, saved = (x.new_zeros(groups, 2, x.shape[1], dtype=wide) for _ in range(2))
        for rows, out, (mean, var), (centre, spread) in zip(
            x.chunk(groups), y.chunk(groups), measured, saved, strict=True
        ):
            torch.native_batch_norm(rows, scale, shift, mean, var, True, 1.0, eps, out=(out, centre, spread))
        context.save_for_backward(x, scale, saved)
        context.eps = eps
        context.mark_non_differentiable(measured)
        return y, measured

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(context, gradient), None, None


@torch.compiler.disable
def normalise_across(
    team: Team, share: float, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`normalise_groups` for one group, of which `x` is this `share` and the team's other processes hold the rest."""
    return _AcrossProcesses.apply(x, weight, bias, team, share, eps)


class _AcrossProcesses(torch.autograd.Function):
    """One small all-reduce in each direction."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, team: Team, share: float, eps: float
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(x.dtype, torch.float32)
        scale, shift = (None if tensor is None else tensor.to(wide) for tensor in (weight, bias))
        # Each process fills its own row. Adding up squares would lose a small variance beside a large mean.
        table = x.new_zeros(3, len(team.ranks), x.shape[1], dtype=wide)
        variances, means, shares = table
        variances[team.position], means[team.position] = torch.var_mean(
            x.to(wide), (0, *range(2, x.ndim)), correction=0
        )
        shares[team.position] = share
        team.add_up(table)
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean).square())).sum(0)

        count = x.numel() / x.shape[1] / share
        measured = torch.stack([mean, var * (count / (count - 1))])
        context.save_for_backward(x, scale, torch.stack([mean, (var + eps).rsqrt()])[None])
        context.eps, context.team, context.share = eps, team, share
        context.mark_non_differentiable(measured)
        return batch_norm(x, mean, var, scale, shift, False, 0.0, eps), measured

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(context, gradient, context.team, context.share), None, None, None


def _gradients(
    context: Any, gradient: Tensor, team: Team | None = None, share: float = 1
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Of the input, the scale and the shift. The last two are over this process's rows, like any weight's."""
    # The kernel cannot write into a slice, so it does only the sums.
    x, scale, saved = context.saved_tensors
    groups, (mean, inverse_deviation) = len(saved), saved.unbind(1)
    any_scale = torch.ones_like(mean[0]) if scale is None else scale
    sums = [
        torch.ops.aten.native_batch_norm_backward(
            part, rows, any_scale, None, None, *statistics, True, context.eps, [False, True, True]
        )[1:]
        for part, rows, statistics in zip(gradient.chunk(groups), x.chunk(groups), saved, strict=True)
    ]
    of_scale, of_shift = (torch.stack(parts) for parts in zip(*sums, strict=True))
    group_sums = torch.stack([of_scale, of_shift])
    if team:
        team.add_up(group_sums)

    count = x.numel() // mean.numel() / share
    per_gradient = any_scale * inverse_deviation
    per_x = per_gradient * inverse_deviation * group_sums[0] / -count
    constant = per_gradient * group_sums[1] / -count - per_x * mean

    shape = (groups, 1, -1, *[1] * (x.ndim - 2))
    of_x = torch.empty_like(x)
    result, x, gradient = (tensor.unflatten(0, (groups, -1)) for tensor in (of_x, x, gradient))
    torch.addcmul(constant.view(shape), x, per_x.view(shape), out=result)
    result.addcmul_(gradient, per_gradient.view(shape))
    _, for_scale, for_shift, *_ = context.needs_input_grad
    return of_x, of_scale.sum(0) if for_scale else None, of_shift.sum(0) if for_shift else None
