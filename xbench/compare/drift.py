"""Where two runs' step logs part, and whether rounding explains it. docs/comparing.md derives the limits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from xbench.compare.side import Side
from xbench.config.scaling import short
from xbench.rundir.run import Line

# The largest relative error of one rounding to each precision's narrowest type.
UNIT_ROUNDOFF = {
    "fp32": 2.0**-24,
    "amp_fp16": 2.0**-11,
    "bf16_matmul": 2.0**-8,
    "amp_bf16": 2.0**-8,
    "pure_bf16": 2.0**-8,
}

JUDGED_STEPS = 50  # later, rounding has had time to grow into a gap of any size
_SUDDEN = 1000  # but it grows gradually: this factor in one step is something else


@dataclass(frozen=True)
class Drift:
    text: str
    cause: str | None = None  # initial weights, data, LR or arithmetic; None if rounding explains everything
    first_step: int | None = None  # where they part, by rounding or otherwise
    steps: list[int] = field(default_factory=list)
    loss_gap: list[float] = field(default_factory=list)
    allowed: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class _Limits:
    roundoff: float
    amplifies: bool  # BatchNorm and ReLU amplify rounding within a few steps

    def loss(self, step: int, loss: float) -> float:
        """At most the loss itself, beyond which the limit would say nothing."""
        start = 4 * self.roundoff + 128 * UNIT_ROUNDOFF["fp32"]
        decades = (step - 1) * (2 if self.amplifies else 1 / JUDGED_STEPS)
        return max(1.0, abs(loss)) * min(1.0, start * 10 ** min(decades, 9))

    @property
    def first_norm(self) -> float:
        """Relative. Rounding flips a share u of the ReLUs, which moves the gradient by sqrt(u)."""
        smooth = 16 * self.roundoff + 4096 * UNIT_ROUNDOFF["fp32"]
        return max(smooth, 16 * math.sqrt(self.roundoff) * self.amplifies)


def roundoff(precisions: Iterable[str]) -> float:
    return max(UNIT_ROUNDOFF[name] for name in precisions)


def drift(a: Side, b: Side) -> Drift | None:
    """None unless both have logged steps."""
    pairs = list(zip(a.steps, b.steps, strict=False))
    if not pairs:
        return None
    amplifies = a.has_batch_norm or b.has_batch_norm
    limits = _Limits(roundoff(a.planned("precision") + b.planned("precision")), amplifies)
    steps = [x["step"] for x, _ in pairs]
    gaps = [_gap(x["loss"], y["loss"]) for x, y in pairs]
    allowed = [limits.loss(x["step"], x["loss"] or 0.0) for x, _ in pairs]
    if a.initial_weights != b.initial_weights:
        return Drift("They start from different initial weights.", "initial weights", 1, steps, gaps, allowed)

    widest_gap = 0.0
    for (x, y), step, gap, limit in zip(pairs, steps, gaps, allowed, strict=True):
        if step > JUDGED_STEPS:
            limit = max(limit, _SUDDEN * widest_gap) if limit < max(1.0, abs(x["loss"] or 0.0)) else math.inf
        if parting := _parting(x, y, gap, limit, limits):
            cause, detail = parting
            return Drift(f"They part at step {step}, in the {cause}: {detail}.", cause, step, steps, gaps, allowed)
        widest_gap = max(widest_gap, gap)

    first = next((x["step"] for x, y in pairs if (x["loss"], x["grad_norm"]) != (y["loss"], y["grad_norm"])), None)
    text = "The one common step has" if len(pairs) == 1 else f"All {len(pairs):,} common steps have"
    text += " the same data and LR, "
    if first is None:
        return Drift(text + "and identical losses.", None, None, steps, gaps, allowed)
    early = min(len(gaps), JUDGED_STEPS)
    text += f"and the arithmetic differs from step {first} by no more than rounding explains: "
    text += f"losses are within {max(gaps[:early]):.1e} up to step {early}"
    text += f", and {widest_gap:.1e} in all. Rounding grows by itself." if len(gaps) > early else "."
    return Drift(text, None, first, steps, gaps, allowed)


def _gap(a: float | None, b: float | None) -> float:
    """A non-finite loss is logged as null."""
    return abs(a - b) if a is not None and b is not None else 0.0 if a == b else math.inf


def _parting(x: Line, y: Line, gap: float, limit: float, limits: _Limits) -> tuple[str, str] | None:
    if x["batch_hash"] != y["batch_hash"]:
        return "data", "the pixels or targets fed to the model differ"
    if not math.isclose(x["lr"], y["lr"], rel_tol=1e-9):
        return "LR", f"{short(x['lr'])} against {short(y['lr'])}"
    if gap == math.inf:
        return "arithmetic", "one loss is not finite"
    if gap > limit:
        return "arithmetic", f"the losses differ by {gap:.1e}, more than the {limit:.1e} that rounding explains"
    norm_a, norm_b = x["grad_norm"], y["grad_norm"]
    # Only at step 1 are the weights the same, so only there must the gradients be.
    if x["step"] == 1 and norm_a and norm_b and not math.isclose(norm_a, norm_b, rel_tol=min(0.4, limits.first_norm)):
        detail = f"the gradient norms are {norm_a:.6g} and {norm_b:.6g}, further apart than rounding explains"
        return "arithmetic", detail + whole_factor_hint(norm_b / norm_a)
    return None


def whole_factor_hint(ratio: float) -> str:
    factor = max(ratio, 1 / ratio)
    if round(factor) < 2 or abs(factor / round(factor) - 1) > 0.02:
        return ""
    return f"; a factor of {round(factor)} suggests a gradient summed instead of averaged over devices or passes"
