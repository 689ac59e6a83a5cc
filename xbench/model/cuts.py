"""Trying a keyed model on a small batch, whole and in two passes, to find a layer that depends on the cut."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.utils._pytree import tree_leaves

from xbench import keyed as keys
from xbench.model.generators import seeded
from xbench.model.keying import PROBE_ROWS, KeyedModel
from xbench.model.probing import (
    OUTSIDE,
    LayerCalls,
    TrialForward,
    buffer_values,
    describe_layer,
    keeping_buffers,
    leaving_no_trace,
)

_WHOLE = range(4)
_HALVES = range(2), range(2, 4)
_BN_GROUP = 2
_TOLERANCE = 1e-4
_NEAR_ZERO = 1e-3
_JITTER = 2.0**-22  # two units in the last place of a float32
_MARGIN = 20  # a gap counts if it is this much wider than what the jitter makes


@dataclass(frozen=True)
class CutTrial:
    layer: str | None  # the first whose result depends on the cut
    cause: str | None  # of any such dependence, as a clause that names the layer
    moving_buffers: list[str]
    counters: list[str]  # numbers among the layers' attributes that change from pass to pass
    repeats: bool  # given the same seed, weights and stored buffers


@dataclass(frozen=True)
class _Value:
    """A tensor that a layer's code has made, as little of it as tells it from another."""

    layer: str
    shape: tuple[int, ...]
    energies: list[Tensor]  # for each axis, the sums of squares over the others
    whole: Tensor | None = None  # only of the model's output


class _Pass(LayerCalls):
    def __init__(self, keyed: KeyedModel, forward: TrialForward, rows: Sequence[int], *, jitter: bool = False) -> None:
        super().__init__(keyed.module)
        self.values, self._jitter = list[_Value](), jitter
        self._last: Tensor | None = None
        self._last_version = 0
        keyed.samples.begin(keyed.samples.draw(0, 0, rows), _BN_GROUP)
        try:
            with torch.enable_grad(), seeded(0), self, keyed.functional:
                output = forward(rows)
        finally:
            keyed.end_trial_pass()
        self._keep(output, whole=True)
        self._last = None  # it holds the whole graph
        self.buffers, self.numbers = buffer_values(keyed.module), dict(_numbers(keyed.module))

    def on_call(self, called: str, arguments: tuple) -> None:
        self._keep(arguments)

    def on_return(self, output: Any) -> Tensor | None:
        if not self.layer:  # of the model's outputs, only those count that the trial's forward hands on
            return None
        count = len(self.values)
        self._keep(output)
        if not (
            self._jitter and len(self.values) > count and isinstance(output, Tensor) and output.is_floating_point()
        ):
            return None
        signs = (
            output.detach() * 2**20
        ).frac().abs().round().nan_to_num() * 2 - 1  # as good as random, and it draws nothing
        self._last = output * (1 + signs * _JITTER)
        self._last_version = self._last._version
        return self._last

    def _keep(self, values: Any, *, whole: bool = False) -> None:
        with DisableTorchFunction(), torch.no_grad():
            for value in [values] if isinstance(values, Tensor) else tree_leaves(values):
                if not _is_comparable(value):
                    continue
                only_handed_on = value._version == self._last_version and value is self._last
                if whole or not only_handed_on:
                    self._last, self._last_version = value, value._version
                    real = torch.atleast_1d(value.abs() if value.is_complex() else value.float())
                    kept = real.nan_to_num(0, 0, 0) if whole else None
                    self.values.append(_Value(self.layer, tuple(real.shape), _energies(real), kept))


def _is_comparable(value: Any) -> bool:
    if not isinstance(value, Tensor) or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return False
    return value.layout == torch.strided and value.numel() > 0 and not value.is_inference()


def _numbers(model: nn.Module) -> Iterator[tuple[str, str]]:
    for path, layer in model.named_modules():
        for name, value in vars(layer).items():
            is_one_number = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
            if is_one_number or type(value) in (int, float):
                yield f"{path}.{name}".lstrip("."), repr(float(value))


def _energies(value: Tensor) -> list[Tensor]:
    rest, energies = value.square().nan_to_num_(0, 0), []
    for length in value.shape:
        by_index = rest.reshape(length, -1)
        energies.append(by_index.sum(1))
        rest = by_index.sum(0)
    return energies


def _distance(ours: Tensor, theirs: Tensor) -> float:
    scale = torch.maximum(ours.abs().max(), theirs.abs().max())
    return ((ours - theirs).abs().max() / scale).nan_to_num().item()


def _gap(whole: _Value, parts: Sequence[_Value]) -> float:
    """How far the passes' values, put together, are from that of the whole batch."""
    if all(part.shape == whole.shape for part in parts):  # every sample shares it
        pairs = [(torch.cat(whole.energies), torch.cat(part.energies)) for part in parts]
        pairs += [(whole.whole, part.whole) for part in parts if whole.whole is not None and part.whole is not None]
        return max(_distance(*pair) for pair in pairs)
    for axis, length in enumerate(whole.shape):
        others = whole.shape[:axis], whole.shape[axis + 1 :]
        if not all(part.shape == (*others[0], length / len(parts), *others[1]) for part in parts):
            continue
        if whole.whole is not None:
            return _distance(whole.whole, torch.cat([part.whole for part in parts if part.whole is not None], axis))
        joined = torch.cat([part.energies[axis] for part in parts])
        return _distance(whole.energies[axis].sort().values, joined.sort().values)  # it may interleave the samples
    return 0.0  # nothing to compare; if it matters, a later value shows it


def _gaps(whole: _Pass, parts: Sequence[_Pass]) -> list[tuple[str, float]]:
    """For each value, in the order in which they are made. Only the outputs if the passes call other layers."""
    passes = [whole, *parts]
    same_calls = len({tuple(value.layer for value in each.values) for each in passes}) == 1
    lists = [[value for value in each.values if same_calls or value.whole is not None] for each in passes]
    return [(first.layer, _gap(first, others)) for first, *others in zip(*lists, strict=False)]


class _Cuts:
    def __init__(self, keyed: KeyedModel, forward: TrialForward) -> None:
        self._keyed, self._forward = keyed, forward
        with leaving_no_trace(keyed.module):
            self.whole = _Pass(keyed, forward, _WHOLE)
        with leaving_no_trace(keyed.module):
            self.halves = [_Pass(keyed, forward, rows) for rows in _HALVES]

    def first_differing_layer(self) -> str | None:
        gaps = _gaps(self.whole, self.halves)
        if all(gap <= _TOLERANCE for _, gap in gaps):
            return None
        # Some networks blow rounding up, above all with BatchNorm over two samples. This shows by how much.
        with leaving_no_trace(self._keyed.module):
            jittered = _Pass(self._keyed, self._forward, _WHOLE, jitter=True)
        floors = [gap for _, gap in _gaps(self.whole, [jittered])][-len(gaps) :]
        floors = floors if self.repeats() and len(floors) == len(gaps) else [0.0] * len(gaps)
        limits = (max(_TOLERANCE, _MARGIN * floor) for floor in floors)
        return next((layer for (layer, gap), limit in zip(gaps, limits, strict=True) if gap > limit), None)

    def first_differing_buffer(self) -> str | None:
        """After one half, as on two processes; or after both, as with micro-batches."""
        for name, value in self.whole.buffers.items():
            for other in (half.buffers.get(name) for half in self.halves):
                if other is None or other.shape != value.shape or not _close(value, other):
                    return name
        return None

    def repeats(self) -> bool:
        with leaving_no_trace(self._keyed.module):
            with keeping_buffers(self._keyed.module):
                _Pass(self._keyed, self._forward, _WHOLE)
            again = _Pass(self._keyed, self._forward, _WHOLE)
        return not any(gap for _, gap in _gaps(self.whole, [again]))


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return torch.allclose(ours, theirs, rtol=_TOLERANCE, atol=1e-7, equal_nan=True)


def try_two_cuts(keyed: KeyedModel, forward: TrialForward) -> CutTrial:
    """It also finds out which draws interleave their samples, and marks them."""
    with _as_if_trained(keyed.module):
        return _try_two_cuts(keyed, forward)


@contextmanager
def _as_if_trained(model: nn.Module) -> Iterator[None]:
    """A weight that starts at or near zero would hide the branch that it scales, so for now it holds noise."""
    floats = (weight for weight in model.parameters() if weight.is_floating_point() and weight.numel())
    hiding = {weight: weight.data for weight in floats if weight.abs().max() <= _NEAR_ZERO}
    try:
        for number, weight in enumerate(hiding):
            noise = torch.from_numpy(keys.uniform(0, "trial weights", number, 0, weight.numel()) - 0.5)
            inputs = weight[0].numel() if weight.ndim > 1 and len(weight) > 1 else 1
            weight.data = noise.view(weight.shape).to(weight) / inputs**0.5
        yield
    finally:
        for weight, data in hiding.items():
            weight.data = data


def _try_two_cuts(keyed: KeyedModel, forward: TrialForward) -> CutTrial:
    module, before = keyed.module, buffer_values(keyed.module)
    cuts = _Cuts(keyed, forward)
    layer = cuts.first_differing_layer()
    while layer is not None and _interleave(keyed, layer):
        cuts = _Cuts(keyed, forward)
        layer = cuts.first_differing_layer()
    buffer, after = cuts.first_differing_buffer(), cuts.halves[-1].buffers
    moving = [name for name, value in before.items() if not (name in after and _same_bits(value, after[name]))]
    first, second = (half.numbers for half in cuts.halves)
    counters = [name for name in first if first[name] != second.get(name)]
    is_suspect = layer is not None or keyed.unkeyed
    repeats = {*moving} <= module.state_dict().keys() and (not is_suspect or cuts.repeats())
    owner, _, attribute = (buffer or "").rpartition(".")
    cause = None
    if buffer and (layer is None or layer == owner):
        cause = f"{describe_layer(module, owner)} changes its buffer {attribute} in every pass"
    elif layer is not None:
        outermost = f"the forward of {type(module).__name__}, or of the task,"
        culprit = outermost if layer == OUTSIDE else describe_layer(module, layer)
        cause = f"{culprit} gives a sample another result when the batch is cut differently"
    return CutTrial(layer, cause, moving, counters, repeats)


def _same_bits(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True)


def _interleave(keyed: KeyedModel, layer: str) -> bool:
    """Try the other order for the layer's next draw on a merged axis, and for the later draws of that shape."""
    order = [draw for site in keyed.samples.sites for draw in site.draws]
    for position, draw in enumerate(order):
        merged = draw.axis is not None and draw.shape[draw.axis] > PROBE_ROWS
        if draw.site.layer == layer and merged and draw.is_keyed and not draw.interleaved:
            for later in order[position:]:
                later.interleaved |= (later.kind, later.shape) == (draw.kind, draw.shape)
            return True
    return False
