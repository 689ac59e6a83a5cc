"""A model's forward pass for evaluation: from uint8 pixels on the device to logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from xbench.device import Backend
from xbench.device.tracing import NotReplayable, Tensors
from xbench.train.objective import Normalise
from xbench.train.replay import refusing_python_changes
from xbench.train.state import holding, module_tensors


@contextmanager
def eval_mode(*models: nn.Module) -> Iterator[None]:
    """Afterwards each layer is back in its own mode, which `train()` alone would not do for a frozen one."""
    modes = {module: module.training for model in models for module in model.modules()}
    for model in models:
        model.train()  # a model may cache what it derives from its weights until then, and the EMA never trains
        model.eval()
    try:
        yield
    finally:
        for model in models:
            model.train(modes[model])  # a LoRA layer, for one, undoes here what `eval()` did to its weights
        for module, mode in modes.items():
            module.training = mode


class Forward:
    def __init__(self, model: nn.Module, normalise: Normalise, backend: Backend) -> None:
        self._model, self._normalise, self._backend = model, normalise, backend

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        precision, x = self._backend.precision, self._normalise(images)
        with precision.arithmetic(), precision.autocast():
            output = self._model(x)
        return output if isinstance(output, Tensor) else output[0]

    def replayed(self, blank: Tensor) -> Callable[[Tensor], Tensor]:
        """The same for images shaped like `blank`, traced once. Raises NotReplayable."""
        assert self._backend.tracer
        tensors = module_tensors(self._model)

        def logits(state: Tensors, images: Tensor) -> tuple[Tensors, Tensor]:
            with holding(tensors, state):
                result = self(images)
                return {name: tensor.detach() for name, tensor in tensors.items()}, result

        graph = self._backend.tracer.graph(logits, result_by_sample=True)
        with refusing_python_changes(self._model):
            changed = graph.check(tensors, blank)
        if changed:
            raise NotReplayable(f"the model changes {next(iter(changed))} as it runs")
        return lambda images: graph(tensors, images)[1]
