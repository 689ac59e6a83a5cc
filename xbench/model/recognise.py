"""Finding out whether a script's own module is just one of timm's, so that `eval` and `export` can rebuild it."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import timm
import torch
from torch import nn

from xbench.config.schema import ModelConfig, ResolvedConfig
from xbench.errors import UserError
from xbench.model.build import create_timm_model
from xbench.rundir.manifest import TimmModel


def as_timm_model(module: Any, config: ResolvedConfig) -> TimmModel | None:
    """The name and arguments with which timm builds a model that computes the same, or None."""
    if not type(module).__module__.startswith("timm.") or not hasattr(module, "pretrained_cfg"):
        return None
    for name, args in _guesses(module, config):
        candidate = replace(config, model=ModelConfig(name, args))
        with torch.random.fork_rng(devices=[]), suppress(UserError, RuntimeError, AssertionError, ValueError):
            with torch.device("meta"):  # most wrong guesses show in the shapes, which cost nothing
                shapes = _shapes(create_timm_model(candidate, module.num_classes, pretrained=False))
            if shapes == _shapes(module) and _computes_the_same(module, candidate):
                return {"name": name, "args": args}
    return None


def _guesses(module: Any, config: ResolvedConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    name = module.pretrained_cfg.get("architecture", "")
    yield name, {}
    yield config.model.name, config.model.args
    if isinstance(module, timm.models.VisionTransformer) and hasattr(module.patch_embed, "patch_size"):
        block: Any = module.blocks[0]
        sizes = {"depth": len(module.blocks), "embed_dim": module.embed_dim, "num_heads": block.attn.num_heads}
        yield name, {"patch_size": module.patch_embed.patch_size[0], **sizes}


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


@torch.no_grad()
def _computes_the_same(module: Any, candidate: ResolvedConfig) -> bool:
    own, rebuilt = deepcopy(module).eval(), create_timm_model(candidate, module.num_classes, pretrained=False).eval()
    for parameter in own.parameters():  # a layer that starts at zero would hide all before it
        parameter.add_(torch.randn_like(parameter), alpha=0.02)
    rebuilt.load_state_dict(own.state_dict())
    images = torch.randn(1, 3, candidate.data.eval_size, candidate.data.eval_size)
    ours, theirs = own(images), rebuilt(images)
    return isinstance(ours, torch.Tensor) and torch.equal(ours, theirs)
