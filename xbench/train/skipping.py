"""Leaving out an update whose fp16 gradients overflowed, without asking the device whether they did."""

import torch
from torch import Tensor, nn

from xbench.train.rules import Rule
from xbench.train.state import MODEL, module_tensors, slot_name, split_slot_name


class SkippingUpdate:
    """torch's fused optimisers skip by themselves. For the others, its loss scaler would read a flag every step."""

    def __init__(self, rule: Rule, model: nn.Module, device: torch.device) -> None:
        self._rule, self._weights, self._device = rule, module_tensors(model, MODEL), device
        self.reload()

    def reload(self) -> None:
        """Take up the optimiser's count, after a checkpoint has replaced it."""
        # Only the device knows which updates were made, so it does the counting.
        self._count = torch.full((), self._rule.load_count(), dtype=torch.float64, device=self._device)

    def store_count(self) -> None:
        self._rule.store_count(int(self._count))

    @torch.no_grad()
    def __call__(self, finite: Tensor) -> None:
        """Update from the weights' `.grad`, or change nothing where `finite` is false."""
        rule, slots = self._rule, self._rule.optimizer.state
        gradients = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        state = {name: self._weights[name] for name in gradients}
        for name in gradients:
            state |= {slot_name(name, key): value for key, value in slots.get(state[name], {}).items()}
        scalars = [{name: _narrow(value) for name, value in group.items()} for group in rule.scalars(self._count + 1)]
        for name, value in rule.update(state, gradients, scalars).items():
            if name not in state:
                weight, slot = split_slot_name(name)
                state[name] = slots[state[weight]][slot] = torch.zeros_like(value)
            torch.where(finite, value, state[name], out=state[name])
        self._count += finite


def _narrow(value: Tensor | float) -> Tensor | float:
    """A `foreach` kernel takes a tensor only in the list's own type."""
    return value.float() if isinstance(value, Tensor) else value
