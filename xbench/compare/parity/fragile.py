"""Settings that stop working when weights and optimiser state are kept in bf16."""

from collections.abc import Iterator

from torch import Tensor

from xbench.config.scaling import short
from xbench.train.stepper import Stepper

_RESOLUTION = 2.0**-9  # a relative change below this always rounds away in bf16


def fragile_settings(stepper: Stepper, before: Tensor, after: Tensor, lr: float, grad_norm: float) -> Iterator[str]:
    """`before` and `after` are all weights around one real update, made at `lr`."""
    scaled, group = stepper.plan.scaled, stepper.optimizer.param_groups[-1]
    if stepper.backend.precision.name != "pure_bf16":
        at_peak = (after - before).abs() * (scaled.peak_lr / lr if lr else 0)
        moving = at_peak > 0
        peak, late = (((at_peak * k < _RESOLUTION * before.abs()) & moving).float().mean().item() for k in (1, 0.01))
        if late > 0.1:
            yield (
                f"updates are below the weights' resolution for {peak:.0%} of them at the peak LR, "
                f"and for {late:.0%} at a hundredth of it"
            )
    elif (stuck := (after == before).float().mean().item()) > 0.1:
        yield f"updates are below the weights' resolution: {stuck:.0%} of them did not move at an LR of {short(lr)}"
    if scaled.ema_decay and 1 - scaled.ema_decay < _RESOLUTION:
        yield f"train.ema_decay={scaled.ema_decay:g} makes EMA steps below the weights' resolution, so the EMA stalls"
    if "betas" in group and 1 - group["betas"][-1] < _RESOLUTION:
        yield f"a beta of {group['betas'][-1]:g} rounds to 1, so the optimiser's second moment never decays"
    typical = grad_norm / len(before) ** 0.5
    if isinstance(group.get("eps"), float) and group["eps"] < _RESOLUTION * typical:
        yield f"optim.eps={short(group['eps'])} vanishes when added to a typical gradient of {typical:.0e}"
