"""Making sure that gradient checkpointing recomputes a block with the draws of its forward pass."""

from contextlib import ExitStack

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from xbench.model.generators import watching_draws
from xbench.model.keying import KeyedModel, leave_unkeyed
from xbench.model.masks import LAYER_DRAW
from xbench.model.probing import LayerCalls, TrialForward, leaving_no_trace

_ROWS = range(2)


class _Turns(LayerCalls):
    """For each call of a layer that draws: which draw is next, and a trace of its input."""

    def __init__(self, keyed: KeyedModel) -> None:
        super().__init__(keyed.module)
        self._sites = {site.layer: site for site in keyed.samples.sites}
        self.seen: set[tuple[str, int, str]] = set()

    def on_call(self, called: str, arguments: tuple) -> None:
        if called in self._sites:
            sums = [value.detach().sum().item() for value in tree_leaves(arguments) if isinstance(value, Tensor)]
            self.seen.add((called, self._sites[called].cursor, str(sums)))


def unkey_what_is_recomputed_wrongly(keyed: KeyedModel, forward: TrialForward) -> None:
    """Such draws go back to torch's generator, which checkpointing rewinds.

    They are those of a layer that several blocks share, and those of a block that is a function and not a layer.
    """
    module, samples = keyed.module, keyed.samples
    by_function = [draw for draw in samples.draws if draw.kind != LAYER_DRAW]
    if not by_function and all(len(site.draws) == 1 for site in samples.sites):
        return
    samples.begin(samples.draw(0, 0, _ROWS), None)
    with leaving_no_trace(module), torch.enable_grad(), ExitStack() as afterwards:
        afterwards.callback(module.zero_grad)
        afterwards.callback(keyed.end_trial_pass)
        with watching_draws() as forward_watch, _Turns(keyed) as first, keyed.functional:
            output = forward(_ROWS)
        results = [leaf.sum() for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
        with watching_draws() as backward_watch, _Turns(keyed) as again:
            torch.autograd.backward(results)
    out_of_turn = {layer for layer, _, _ in again.seen - first.seen}
    leave_unkeyed(keyed, [draw for draw in samples.draws if draw.site.layer in out_of_turn])
    if backward_watch.seen.keys() - forward_watch.seen.keys():
        leave_unkeyed(keyed, by_function)
