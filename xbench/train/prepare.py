"""Everything before the first step: the data, the model and the plan."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xbench.config import resolve
from xbench.config.batching import bn_group, cut_batch, steps_per_epoch
from xbench.config.plan import Hardware, Plan
from xbench.config.preprocessing import published_config
from xbench.config.scaling import scale
from xbench.config.schema import SETTINGS, Config, flatten
from xbench.data import Source, check_policy, from_dataset, open_split
from xbench.device import Backend, World, preview
from xbench.device.precision import PURE_BF16_WARNING
from xbench.errors import UserError
from xbench.model.build import Built, build_keyed, build_model
from xbench.model.keying import KeyedModel, key_model
from xbench.model.trained import load_teacher
from xbench.rundir.identity import differences, identity
from xbench.rundir.tensors import digest
from xbench.rundir.trackers import check_trackers
from xbench.train.forward import eval_mode
from xbench.train.objective import Teacher
from xbench.train.optimizer import build_optimizer, optimizer_class
from xbench.train.schedule import Schedule
from xbench.train.stepper import Stepper

OwnModel = nn.Module | Callable[[], nn.Module]


@dataclass(frozen=True)
class Splits:
    train: Source
    val: Source

    def describe(self) -> dict[str, Any]:
        """The manifest's `data`."""
        sources = {"train": self.train, "val": self.val}
        sizes = {name: {"images": len(source), "fingerprint": source.fingerprint} for name, source in sources.items()}
        return {"classes": list(self.train.classes), **sizes}


def checked(config: Config) -> Config:
    """The resolved config, after the checks that need neither data nor devices."""
    check_policy(config.augment)
    check_trackers(config)
    optimizer_class(config.optim.name)
    scale(config)
    return resolve(config)


def open_splits(config: Config, train_set: Any = None, val_set: Any = None) -> Splits:
    if (train_set is None) != (val_set is None):
        raise UserError("give both train_set and val_set, or neither")
    train = open_split(config.data, "train") if train_set is None else from_dataset(train_set)
    val = open_split(config.data, "val", train.classes) if val_set is None else from_dataset(val_set, train.classes)
    return Splits(train, val)


def check_ranks_agree(config: Config, splits: Splits, backend: Backend) -> None:
    settings = {key: value for key, value in flatten(config).items() if not SETTINGS[key].per_node}
    own = {**settings, **identity(config, splits.describe()), "the precision": backend.precision.name}
    first, *others = backend.world.gather(own)
    for rank, other in enumerate(others, 1):
        if changes := differences(first, other):
            raise UserError(f"rank 0 and rank {rank} differ; give all the same command and data:{changes}")


def plan_run(
    config: Config, hardware: Hardware, train: Source | None, own: OwnModel | None = None, *, load: bool = True
) -> tuple[Plan, KeyedModel]:
    """Build the model on the CPU, and work out the plan. Without `load`, no weights are read."""
    built = _build(config, train, own, load)
    if config.distill.kind != "none" and hasattr(built.module, "set_distilled_training"):
        built.module.set_distilled_training(True)  # type: ignore[operator]
    traced = hardware.static_shapes or config.device.compile
    model = key_model(built.module, config.data.image_size or 0, traced=traced, watch_python=hardware.static_shapes)
    if config.data.eval_size != config.data.image_size:
        _check_eval_size(model.module, config.data.eval_size or 0)
    if train and model.outputs < len(train.classes):
        raise UserError(f"the model has {model.outputs} outputs, but the data has {len(train.classes)} classes")
    if config.train.grad_checkpointing:
        _checkpoint_gradients(model.module)
    group = bn_group(config) if model.batch_norms else None
    if group == 1:
        raise UserError("BatchNorm needs groups of 2 or more samples; raise train.global_batch or model.bn_group")
    cut = cut_batch(config, hardware.processes, hardware.devices, static=hardware.static_shapes, group=group or 1)
    images, classes = (len(train), len(train.classes)) if train else (None, None)
    notes = (*built.notes, *model.notes, *_cautions(config, hardware, images))
    parameters = sum(parameter.numel() for parameter in model.module.parameters())
    plan = Plan(config, hardware, cut, parameters, group, images, classes, notes)
    if hardware.static_shapes:
        reason = model.varies if config.device.replay else "device.replay=false"
        plan = replace(plan, why_not_replayed=reason)
    return plan, model


def dry_run(config: Config, devices: int | None = None) -> Plan:
    """The plan, without the devices; and without the data, unless that is at hand."""
    config, root = checked(config), config.data.root
    at_hand = root == "demo" or (root is not None and Path(root).expanduser().is_dir())
    train = open_split(config.data, "train") if at_hand else None
    hardware = preview(config, devices)
    try:
        with torch.device("meta"):  # shapes alone
            plan, model = plan_run(config, hardware, train, load=False)
    except (UserError, RuntimeError, TypeError):  # some models read values as they are built or run
        plan, model = plan_run(config, hardware, train, load=False)
    build_optimizer(config, model.module)
    return plan


def share_weights(module: nn.Module, world: World) -> str:
    """Give every rank the weights of rank 0 (a user's own module may differ), and return their hash."""
    hashes = world.gather(digest(module.state_dict()))
    if len(set(hashes)) > 1:
        module.load_state_dict(world.from_main(module.state_dict))
    return hashes[0]


def make_step(plan: Plan, model: KeyedModel, splits: Splits, backend: Backend) -> Stepper:
    teacher = None
    if plan.config.distill.kind != "none":
        teacher = Teacher(load_teacher(plan.config), splits.train.classes, model.outputs, backend)
    return Stepper(plan, model, teacher, backend)


def _build(config: Config, train: Source | None, own: OwnModel | None, load: bool) -> Built:
    if own is None:
        return build_model(config, train.classes if train else None, load=load)
    if isinstance(own, nn.Module):
        return Built(deepcopy(own).cpu().float(), [])
    return build_keyed(own, config.seed)


def _check_eval_size(module: nn.Module, size: int) -> None:
    try:
        with torch.no_grad(), eval_mode(module):
            module(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"the model fails on images of data.eval_size={size}: {error}") from error


def _checkpoint_gradients(module: Any) -> None:
    try:
        module.set_grad_checkpointing(True)
    except (AttributeError, AssertionError) as error:
        raise UserError(f"train.grad_checkpointing: {type(module).__name__} does not support it") from error


def _cautions(config: Config, hardware: Hardware, images: int | None) -> Iterator[str]:
    train, decay = config.train, scale(config).ema_decay
    if hardware.precision == "pure_bf16":
        yield f"warning: {PURE_BF16_WARNING}"
    if config.model.pretrained:
        own_size = published_config(config.model.name)["input_size"][-1]
        if own_size != config.data.image_size:
            yield f"the weights were trained at {own_size} px; data.image_size=null uses that"
    if not images:
        return
    per_epoch = steps_per_epoch(images, train.global_batch)
    steps = per_epoch * train.epochs
    if images < train.global_batch:
        yield f"train.global_batch is larger than the {images} training images, so a batch repeats some"
    if Schedule(config, per_epoch).warmup_steps >= steps:
        yield "the run ends within the warm-up, so the LR never reaches its peak"
    if decay and not train.ema_warmup and decay**steps > 0.01:
        yield (
            f"warning: after {steps:,} steps the EMA is still {decay**steps:.0%} the initial weights; "
            "lower train.ema_decay, or set train.ema_warmup=true"
        )
