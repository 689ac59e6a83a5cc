"""Making a model's draws and BatchNorm layers independent of the layout, and finding the draws that this misses."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from timm.layers import DropBlock2d
from torch import Tensor, nn

from xbench.errors import UserError
from xbench.model.batchnorm import GroupedBatchNorm, can_group
from xbench.model.draws import FUNCTIONAL_DROPOUT, DrawingForward, KeyedDraws
from xbench.model.generators import HOST_GENERATORS, host_random_state, watching_draws
from xbench.model.masks import LAYER_DRAW, KeyedDrop, SamplewiseDropBlock, is_drop_layer
from xbench.model.probing import OUTSIDE, LayerCalls, TrialForward, ValueReads, keeping_buffers, leaving_no_trace
from xbench.model.python_state import PythonState
from xbench.model.samples import Draw, Samples, Site

PROBE_ROWS = 3
_RECORDING_KEY = 245  # a single uniform draw is then 0.99, so a block that is skipped by chance is run
_FEWER_ROWS = 2  # whatever shrinks with the rows is an axis of samples


@dataclass
class KeyedModel:
    module: nn.Module
    samples: Samples
    functional: AbstractContextManager  # enclose the task's forward in it, for the draws outside any layer
    batch_norms: list[GroupedBatchNorm]  # none if no BatchNorm layer trains
    unkeyed: dict[str, str] = field(default_factory=dict)  # each source of randomness that is left, and its layer
    shares_host_draws: bool = False  # it draws as much from Python and NumPy for any number of samples
    may_branch_by_chance: bool = False  # so the trial may not have run all its layers
    python_changes: str | None = None

    def end_trial_pass(self) -> None:
        self.samples.end()
        for norm in self.batch_norms:
            norm.statistics = None

    @property
    def varies(self) -> str | None:
        """Why two forward passes may differ, whatever their inputs."""
        draws = self.unkeyed or self.shares_host_draws
        return "the model draws random numbers that xbench does not key" if draws else self.python_changes


def key_model(
    module: nn.Module, forward: TrialForward, *, traced: bool = False, watch_python: bool = False
) -> tuple[KeyedModel, Any]:
    """Change `module`, which is on the CPU, in place. Returns also what `forward` gave for PROBE_ROWS samples.

    Only the `forward` of some layers is replaced, so they keep their types, hooks and state.
    """
    samples, batch_norms = Samples(), list[GroupedBatchNorm]()
    drop_sites = _replace_forwards(module, samples, traced, batch_norms)
    module.train()
    before = PythonState.of(module) if watch_python else None
    with keeping_buffers(module), torch.enable_grad(), ValueReads() as reads:
        first = _Recording(module, samples, {})
        output = first.run(forward, PROBE_ROWS)
    by_chance = HOST_GENERATORS in first.unkeyed or (reads.seen and _draws_numbers(first))
    trains_batch_norm = any(n.statistics is not None or (by_chance and n.layer.training) for n in batch_norms)
    keyed = KeyedModel(module, samples, nullcontext(), batch_norms if trains_batch_norm else [], first.unkeyed)
    keyed.may_branch_by_chance = by_chance
    keyed.python_changes = before.describe_change(PythonState.of(module)) if before else None

    if first.draws or HOST_GENERATORS in first.unkeyed:
        second = _Recording(module, samples, first.sites)
        with leaving_no_trace(module), torch.enable_grad(), suppress(UserError):  # the draws it misses stay unkeyed
            second.run(forward, _FEWER_ROWS)
        _assign_columns(samples, first.draws, drop_sites)
        _find_sample_axes(keyed, second.draws)
        if HOST_GENERATORS in first.unkeyed and first.host_state == second.host_state:
            del keyed.unkeyed[HOST_GENERATORS]
            keyed.shares_host_draws = True
        _serve_draws(keyed, [site for site in samples.sites if site not in drop_sites])
    keyed.end_trial_pass()
    return keyed, output


def _replace_forwards(
    module: nn.Module, samples: Samples, traced: bool, batch_norms: list[GroupedBatchNorm]
) -> list[Site]:
    """Returns the sites of the dropout layers."""
    sites = []
    for name, layer in cast(Any, module.named_modules()):
        if is_drop_layer(layer):
            sites.append(Site(name))
            layer.forward = KeyedDrop(layer, samples, sites[-1])
        elif can_group(layer):
            batch_norms.append(GroupedBatchNorm(layer, samples, traced))
            layer.forward = batch_norms[-1]
        elif type(layer) is DropBlock2d:
            layer.forward = SamplewiseDropBlock(layer)  # type: ignore[method-assign]
        if is_drop_layer(getattr(layer, "attn_drop", None)) and hasattr(layer, "fused_attn"):
            layer.fused_attn = False  # so that the mask is that layer's
    return sites


class _Recording(LayerCalls):
    """A pass that lists the draws in their order, each under the layer whose code makes it."""

    def __init__(self, module: nn.Module, samples: Samples, sites: dict[str, Site]) -> None:
        super().__init__(module)
        self._samples, self.sites, self.draws = samples, sites, list[Draw]()
        self.host_state = b""

    def run(self, forward: TrialForward, rows: int) -> Any:
        self._samples.begin(torch.full((rows, 1), _RECORDING_KEY, dtype=torch.int32), None)
        self._samples.recording, self._mode = self.draws, KeyedDraws(self._samples, self._site(OUTSIDE))
        try:
            with watching_draws(lambda: self.layer) as self._watch, self, self._mode:
                output = forward(range(rows))
                self.host_state = host_random_state()
        finally:
            self._samples.recording = None
            self._samples.end()
        self.unkeyed = self._watch.seen
        del self._watch  # it refers back, and the cycle would keep the model in memory
        return output

    def on_call(self, called: str, arguments: tuple) -> None:
        self._watch.look_at_the_host()
        self._mode.site = self._site(called)

    def on_return(self, output: Any) -> None:
        self._watch.look_at_the_host()
        self._mode.site = self._site(self.caller)

    def _site(self, layer: str) -> Site:
        return self.sites.setdefault(layer, Site(layer))


def _draws_numbers(recording: _Recording) -> bool:
    return bool(recording.unkeyed) or any(draw.kind not in (LAYER_DRAW, FUNCTIONAL_DROPOUT) for draw in recording.draws)


def _assign_columns(samples: Samples, draws: list[Draw], drop_sites: list[Site]) -> None:
    """Stored runs depend on this order: the dropout layers as the model lists them, then F.dropout, then the rest."""
    for draw in draws:
        draw.site.draws.append(draw)
    samples.sites = list(dict.fromkeys(draw.site for draw in draws))
    samples.draws = [
        *(draw for site in drop_sites for draw in site.draws),
        *(draw for draw in draws if draw.kind == FUNCTIONAL_DROPOUT),
        *(draw for draw in draws if draw.kind not in (LAYER_DRAW, FUNCTIONAL_DROPOUT)),
    ]
    for column, draw in enumerate(samples.draws):
        draw.column = column


def _find_sample_axes(keyed: KeyedModel, with_fewer_rows: list[Draw]) -> None:
    for site in keyed.samples.sites:
        others = [draw for draw in with_fewer_rows if draw.site is site]
        if [(d.kind, len(d.shape)) for d in site.draws] != [(d.kind, len(d.shape)) for d in others]:
            leave_unkeyed(keyed, site.draws)  # such as one draw for each sample, in a loop
            continue
        for draw, other in zip(site.draws, others, strict=True):
            sizes = enumerate(zip(draw.shape, other.shape, strict=True))
            draw.axis = next((axis for axis, (more, fewer) in sizes if more * _FEWER_ROWS == fewer * PROBE_ROWS), None)
            if draw.axis is None and draw.shape != other.shape:
                leave_unkeyed(keyed, [draw])


def leave_unkeyed(keyed: KeyedModel, draws: list[Draw]) -> None:
    for draw in draws:
        draw.is_keyed, draw.axis = False, None
        keyed.unkeyed.setdefault(draw.kind, draw.site.layer)


def _serve_draws(keyed: KeyedModel, sites: list[Site]) -> None:
    for site in sites:
        draws = KeyedDraws(keyed.samples, site)
        if site.layer == OUTSIDE:
            keyed.functional = draws
        else:
            layer: Any = keyed.module.get_submodule(site.layer)
            layer.forward = DrawingForward(layer.forward, draws)


def trainable_leaves(results: list[Tensor]) -> set[Tensor]:
    """The tensors that a backward pass from `results` would give a gradient."""
    seen, waiting = set(), [result.grad_fn for result in results]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(child for child, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}
