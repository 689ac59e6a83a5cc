"""Any other optimiser's own `step`, tried as a function of tensors."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from xbench.device.tracing import NotReplayable, Tensors
from xbench.model.python_state import PythonState
from xbench.train.rules import Number, Rule
from xbench.train.state import MODEL, OPTIMIZER, holding, module_tensors, slot_name, split_slot_name


class TracedRule(Rule):
    """Gives the optimiser its LR as a tensor. That works if all it changes is tensors on the device."""

    starts_from_zeros = False

    def __init__(self, optimizer: Optimizer, model: nn.Module, twin: Optimizer) -> None:
        """`twin` is built like `optimizer`. It does the stepping, so a failed try leaves no mark on the other.

        Raises NotReplayable.
        """
        super().__init__(optimizer, model)
        self._twin, self._weights = twin, module_tensors(model, MODEL)
        self._slots()  # some optimisers, such as Adagrad, have a state from the start

    def update(self, state: Tensors, gradients: Tensors, scalars: list[dict[str, Number]]) -> Tensors:
        twin, weights = self._twin, {name: self._weights[name] for name in gradients}
        twin.state = defaultdict(dict)
        for name in (name for name in state if name.startswith(OPTIMIZER)):
            owner, slot = split_slot_name(name)
            twin.state[self._weights[owner]][slot] = state[name].clone()
        for group, numbers in zip(twin.param_groups, scalars, strict=True):
            group["lr"] = numbers["lr"]
        try:
            with holding(weights, state):
                for name, weight in weights.items():
                    weight.grad = gradients[name].clone()
                self._step()
                return {name: weight.detach() for name, weight in weights.items()} | self._slots()
        finally:
            twin.state.clear()
            for group in twin.param_groups:
                group["lr"] = None

    def _step(self) -> None:
        before = self._python_state()
        try:
            self._twin.step()
        except NotReplayable as reason:
            raise NotReplayable(f"in {self._name}'s step, {reason}") from reason
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise NotReplayable(f"{self._name} fails when its LR is a tensor") from error
        if changed := before.first_change(self._python_state()):
            raise NotReplayable(f"{self._name} changes its `{changed}` on the host")

    def _slots(self) -> Tensors:
        names: dict[Any, str] = {weight: name for name, weight in self._weights.items()}
        slots = {}
        for weight, entries in self._twin.state.items():
            if weight not in names:
                raise NotReplayable(f"{self._name} keeps its `{weight}` on the host")
            for slot, value in entries.items():
                if not isinstance(value, Tensor) or value.device != weight.device:
                    raise NotReplayable(f"{self._name} keeps its `{slot}` on the host")
                slots[slot_name(names[weight], slot)] = value
        return slots

    def _python_state(self) -> PythonState:
        groups = self._twin.param_groups
        values: dict[str, Any] = {key: [group.get(key) for group in groups] for group in groups for key in group}
        values |= {"code": type(self._twin), **vars(self._twin)}
        return PythonState(values, [self._twin.state, *self._weights.values()])

    @property
    def _name(self) -> str:
        return type(self._twin).__name__
