"""Putting models into evaluation mode for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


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
