"""Telling a model's head, which is made for the data's classes, from the backbone that it starts from."""

from contextlib import suppress
from typing import Any

import timm
import torch
from torch import nn

from xbench.config.schema import ModelConfig


def classifiers(module: Any) -> list[nn.Module]:
    """Empty if the model does not name any. A distilled model has two."""
    if not hasattr(module, "get_classifier"):
        return []
    # timm's record adds those that `get_classifier` leaves out, such as VOLO's auxiliary one.
    recorded = _as_list(getattr(module, "pretrained_cfg", {}).get("classifier"))
    layers = [layer for name, layer in module.named_modules() if name and name in recorded]
    return [layer for layer in (*_as_list(module.get_classifier()), *layers) if isinstance(layer, nn.Module)]


def added_by_arguments(module: nn.Module, settings: ModelConfig) -> list[nn.Parameter]:
    """What `model.args` adds to the published architecture, such as an attention pool. timm leaves it untrained."""
    if not (settings.pretrained and settings.args) or settings.checkpoint:
        return []
    published = _published_names(settings.name)
    return [parameter for name, parameter in module.named_parameters() if name not in published]


def _published_names(model: str) -> set[str]:
    with suppress(RuntimeError, TypeError), torch.device("meta"):  # some models read values as they are built
        return set(timm.create_model(model).state_dict())
    with torch.random.fork_rng(devices=[]):
        return set(timm.create_model(model).state_dict())


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]
