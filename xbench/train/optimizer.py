"""Building one of timm's optimisers, and storing its state by parameter name without pickle."""

import difflib
import inspect
import random
from typing import Any

import timm.optim
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xbench.config.scaling import scale
from xbench.config.schema import Config
from xbench.errors import UserError, did_you_mean

# How a step is computed, not what it computes: these follow the backend of the leg that loads.
EXECUTION_OPTIONS = ("params", "fused", "foreach", "capturable", "differentiable")
_LOOKAHEAD = "lookahead_"


def build_optimizer(config: Config, model: nn.Module, *, fused: bool = False) -> Optimizer:
    # torch 2.9's fused SGD on the CPU leaves bf16 weights unchanged, and garbles their momentum.
    narrow = any(parameter.dtype != torch.float32 for parameter in model.parameters())
    fused &= not (narrow and optimizer_class(config.optim.name) is torch.optim.SGD)
    fused &= not config.optim.name.lower().startswith(_LOOKAHEAD)  # it would hide the fused step from the loss scaler
    return optimizer_for(config, model, layer_decay=config.optim.layer_decay, fused=fused)


def optimizer_for(
    config: Config, weights: nn.Module | list[nn.Parameter], *, layer_decay: float | None, fused: bool = False
) -> Optimizer:
    settings, scaled = config.optim, scale(config)
    kind = optimizer_class(settings.name)
    options = {"betas": scaled.betas, "eps": scaled.eps}
    options = {name: value for name, value in options.items() if value is not None}
    if fused and kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) and not settings.args.get("foreach"):
        options["fused"] = kind is not torch.optim.SGD or not settings.args.get("dampening")
    try:
        optimizer = timm.optim.create_optimizer_v2(
            weights,
            settings.name,
            lr=scaled.peak_lr,
            weight_decay=settings.weight_decay,
            momentum=settings.momentum,
            layer_decay=layer_decay,
            **{**options, **settings.args},
        )
    except (TypeError, ValueError, ImportError, AssertionError) as error:
        raise UserError(f"optim.name={settings.name} rejects its settings (see optim.args): {error}") from error
    for group in optimizer.param_groups:
        if settings.decay_all:
            group["weight_decay"] = settings.weight_decay
        if kind is torch.optim.SGD and group["momentum"] and not group["dampening"]:
            # The same first step, but fused SGD would leave this uninitialised if fp16 skipped that step.
            _inner(optimizer).state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in group["params"]})
    return optimizer


def _inner(optimizer: Optimizer) -> Optimizer:
    """Lookahead keeps all state, its own too, in the optimiser that it wraps."""
    return optimizer._base_optimizer if isinstance(optimizer, timm.optim.Lookahead) else optimizer


def optimizer_class(name: str) -> Any:
    """For `lookahead_adam` and the like, that of the optimiser inside."""
    known, inner = timm.optim.list_optimizers(), name.lower().removeprefix(_LOOKAHEAD)
    if inner not in known:
        close = difflib.get_close_matches(inner, map(str, known), 2)
        hint = did_you_mean(close, "timm.optim.list_optimizers() lists them")
        raise UserError(f"optim.name: timm has no optimiser {name!r}; {hint}")
    info = timm.optim.get_optimizer_info(inner)
    if info.second_order:
        raise UserError(f"optim.name={name} needs second derivatives, which xbench does not compute")
    return info.opt_class if inspect.isclass(info.opt_class) else None


def seed_own_generators(optimizer: Optimizer, key: int) -> None:
    """Kron, for one, keeps a generator. Seeded for each step, it is no state that a checkpoint would need."""
    for value in vars(_inner(optimizer)).values():
        if isinstance(value, random.Random):
            value.seed(key)
        elif isinstance(value, torch.Generator):
            value.manual_seed(key)


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1.0)


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and JSON that refers to them."""
    names: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
    tensors: dict[str, Tensor] = {}
    state = {names.get(key, key): value for key, value in _inner(optimizer).state.items()}
    groups = {
        names[group["params"][0]]: {key: value for key, value in group.items() if key not in EXECUTION_OPTIONS}
        for group in optimizer.param_groups
    }
    tree = {"state": _encode(state, "optimizer", tensors), "groups": _encode(groups, "optimizer/groups", tensors)}
    return tensors, tree


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, tensors: dict[str, Tensor], tree: Any) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    order = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    index, saved_groups = {name: position for position, name in enumerate(order)}, _decode(tree["groups"], tensors)
    groups = [{**group, **saved_groups[order[group["params"][0]]]} for group in optimizer.state_dict()["param_groups"]]
    state = {index.get(name, name): value for name, value in _decode(tree["state"], tensors).items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    for parameter in names:
        slots = _inner(optimizer).state.get(parameter, {}) if not parameter.is_contiguous() else {}
        for key, value in slots.items():  # a fused kernel needs the state in a channels-last parameter's layout
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                slots[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Adds the value's tensors to `tensors`."""
    if isinstance(value, Tensor):
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, f"{path}/{key}", tensors) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
    return {"dtype": str(value).removeprefix("torch.")} if isinstance(value, torch.dtype) else value


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {key: _decode(item, tensors) for key, item in value["dict"].items()}
    return tensors[value["tensor"]] if "tensor" in value else getattr(torch, value["dtype"])
