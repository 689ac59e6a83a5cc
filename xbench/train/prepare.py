"""Building the model and the task on the CPU, trying them, and working out the plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from xbench.config.batching import bn_group, cut_batch
from xbench.config.plan import Hardware, Plan
from xbench.config.schema import ResolvedConfig
from xbench.data import EvalLoader, Source
from xbench.data.arrays import Array, Declaration, image_array
from xbench.data.sources.items import ItemSource
from xbench.data.transform_checks import try_samples
from xbench.data.workloads import TrainWorkload
from xbench.device.tracing import Tensors
from xbench.errors import UserError
from xbench.metrics import LOSS, Metric
from xbench.model.build import Built
from xbench.model.keying import PROBE_ROWS, KeyedModel, key_model
from xbench.model.modes import eval_mode
from xbench.tasks import BUILT_IN_TASKS, Task
from xbench.train import trial
from xbench.train.cautions import cautions
from xbench.train.feed import Feed, blank_arrays
from xbench.train.parts import Parts, name_of
from xbench.words import counted


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    model: KeyedModel
    task: Task
    feed: Feed  # for the host
    declaration: Declaration  # of a training batch
    outputs: int | None  # the width of a built-in task's logits
    unused: list[str]  # parameters that the loss does not depend on
    metrics: list[Metric]
    best_by: Metric


@dataclass
class _Tried:
    """What the trial of a model and a task has found."""

    model: KeyedModel
    task: Task
    feed: Feed
    outputs: int | None
    unused: list[str]
    metrics: list[Metric]
    notes: list[str] = field(default_factory=list)
    layout_notes: list[str] = field(default_factory=list)


def prepare(
    config: ResolvedConfig, hardware: Hardware, built: Built, parts: Parts, train: Source | None, val: Source | None
) -> Prepared:
    """A dry run may lack the data, and then has none of a script's parts."""
    declaration, samples, sample_notes = _first_samples(config, parts, train)
    if parts.task is None:
        tried = _try_built_in_task(config, hardware, built.module, parts, train, samples)
    else:
        assert train and val
        tried = _try_own_task(config, hardware, built.module, parts.task, train, val, samples)
    model, metrics = tried.model, with_loss(tried.metrics)
    if config.train.grad_checkpointing:
        _checkpoint_gradients(model.module)
    group = bn_group(config) if model.batch_norms else None
    if group == 1:
        raise UserError("BatchNorm needs groups of 2 or more samples; raise train.global_batch or model.bn_group")
    best_by = _best_by(config, metrics)
    plan = Plan(
        config,
        hardware,
        cut_batch(config, hardware.processes, hardware.devices, static=hardware.static_shapes, group=group or 1),
        parameters=sum(parameter.numel() for parameter in model.module.parameters()),
        bn_group=group,
        train_images=len(train) if train else None,
        classes=len(train.classes) if train else None,
        notes=(*built.notes, *sample_notes, *tried.notes, *cautions(config, hardware, train)),
        own_parts={part: name_of(built.module if part == "model" else getattr(parts, part)) for part in parts.given},
        layout_notes=(*model.notes, *tried.layout_notes),
        best_by=best_by.name,
        crops_for_evaluation=not isinstance(train, ItemSource),
    )
    if hardware.static_shapes:
        plan = replace(plan, why_not_replayed=model.varies if config.device.replay else "device.replay=false")
    return Prepared(plan, model, tried.task, tried.feed, declaration, tried.outputs, tried.unused, metrics, best_by)


def feed_for_own_task(config: ResolvedConfig, source: Source) -> Feed:
    if not isinstance(source, ItemSource):
        labels = ("label", "partner_label") if source.target_array.dtype == "int64" else ()
        return Feed(config, None, len(source.classes), labels)
    declared = source.declare(config.data.image_size)
    return Feed(config, None, None, tuple(name for name, array in declared.items() if array.dtype == "int64"))


def with_loss(metrics: Sequence[Metric]) -> list[Metric]:
    """The first is the run's main metric, so one whose direction is unknown comes after the loss."""
    directed = [metric for metric in metrics if metric.higher_is_better is not None]
    loss = [] if LOSS.name in {metric.name for metric in metrics} else [LOSS]
    return [*directed, *loss, *(metric for metric in metrics if metric not in directed)]


def check_outputs(config: ResolvedConfig, outputs: int, classes: int) -> None:
    """Only a classifier may have more outputs than the data has classes."""
    if outputs < classes or (outputs > classes and config.train.task != "classify"):
        numbers = f"{counted(classes, 'number')} for each image"
        wanted = numbers if config.train.task == "regress" else counted(classes, "class", "classes")
        raise UserError(f"the model has {counted(outputs, 'output')}, but the data has {wanted}")


def _first_samples(
    config: ResolvedConfig, parts: Parts, train: Source | None
) -> tuple[Declaration, Tensors, list[str]]:
    """Real samples if a script's code makes or reads them, and otherwise blank ones."""
    if train is None:
        label = Array((), "int64")
        declaration = {"image": image_array(config.data.image_size), "label": label, "partner_label": label}
        declaration["lam"] = Array(())
    else:
        declaration = TrainWorkload(config, train, parts.transform).declaration
    if train is None or all(part is None for part in (parts.loss, parts.task, parts.transform)):
        return declaration, blank_arrays(declaration, PROBE_ROWS), []
    batch, notes = try_samples(config, train, parts.transform)
    return declaration, _probe_rows(batch.arrays), notes


def _probe_rows(arrays: Tensors) -> Tensors:
    return {name: array[torch.arange(PROBE_ROWS) % len(array)] for name, array in arrays.items()}


def _key(config: ResolvedConfig, hardware: Hardware, module: nn.Module, task: Task, batch: Tensors) -> Any:
    inputs = f"images of data.image_size={config.data.image_size}"
    return key_model(
        module,
        lambda: trial.try_forward(task, module, batch, inputs),
        traced=hardware.static_shapes or config.device.compile,
        watch_python=hardware.static_shapes,
    )


def _try_evaluation(config: ResolvedConfig, module: nn.Module, task: Task, batch: Tensors) -> Any:
    with torch.no_grad(), eval_mode(module):
        return trial.try_forward(task, module, batch, f"images of data.eval_size={config.data.eval_size}")


def try_blank_evaluation(config: ResolvedConfig, module: nn.Module) -> Any:
    size = config.data.eval_size
    return _try_evaluation(config, module, Task(), {"image": torch.zeros(1, 3, size, size)})


def _try_built_in_task(
    config: ResolvedConfig, hardware: Hardware, module: nn.Module, parts: Parts, train: Source | None, samples: Tensors
) -> _Tried:
    distilling = config.distill.kind != "none"
    if distilling and hasattr(module, "set_distilled_training"):
        module.set_distilled_training(True)  # type: ignore[operator]
    model, output = _key(config, hardware, module, Task(), Feed(config, None, None)(samples))
    heads = trial.logit_heads(output, distilling=distilling)
    if config.data.eval_size != config.data.image_size:
        try_blank_evaluation(config, module)
    outputs = heads[0].shape[1]
    if train:
        check_outputs(config, outputs, len(train.classes))
    task = BUILT_IN_TASKS[config.train.task](config.train, outputs, train.targets if train else None, parts.loss)
    tried = _Tried(model, task, Feed(config, None, outputs), outputs, [], list(task.metrics))
    if parts.loss is not None:
        batch = tried.feed(samples)
        heads[0], logits = trial.checked_losses(task, heads[0], batch), heads[0]
        tried.layout_notes += trial.loss_layout_notes(task, logits, batch)
    tried.unused = trial.unused_parameters(module, heads)
    if isinstance(output, tuple | list) and len(output) > len(heads):
        tried.notes.append(f"the loss leaves out some of the model's {len(output)} outputs; a task can train them all")
    return tried


def _try_own_task(
    config: ResolvedConfig,
    hardware: Hardware,
    module: nn.Module,
    task: Task,
    train: Source,
    val: Source,
    samples: Tensors,
) -> _Tried:
    if config.distill.kind != "none":
        raise UserError(
            "distillation is for the built-in classification, not a task of your own; set distill.kind=none"
        )
    feed = feed_for_own_task(config, train)
    batch = feed(samples)
    model, output = _key(config, hardware, module, task, batch)
    trial.check_rows(output, PROBE_ROWS)
    unused = trial.unused_parameters(module, [trial.checked_losses(task, output, batch)])
    layout_notes = list(trial.loss_layout_notes(task, output, batch))

    with EvalLoader(config, val, range(min(len(val), PROBE_ROWS)), PROBE_ROWS, workers=0) as loader:
        batch = feed(_probe_rows(next(iter(loader)).arrays))
    output = _try_evaluation(config, module, task, batch)
    trial.check_rows(output, PROBE_ROWS)
    metrics, notes = trial.own_metrics(task, output, batch)
    return _Tried(model, task, feed, None, unused, metrics, notes, layout_notes)


def _best_by(config: ResolvedConfig, metrics: list[Metric]) -> Metric:
    name = config.train.best_by or metrics[0].name
    known = {metric.name: metric for metric in (*metrics, *(m.of_ema() for m in metrics if config.train.ema_decay))}
    if name not in known:
        ema = "; those of the EMA need train.ema_decay" if name.startswith("ema_") else ""
        raise UserError(f"train.best_by={name} is not among this run's metrics, which are {', '.join(known)}{ema}")
    if known[name].higher_is_better is None:
        raise UserError(
            f"train.best_by={name}, but the task does not say whether higher is better. "
            f"Give it metrics = [xbench.Metric({name!r}, higher_is_better=...)]"
        )
    return known[name]


def _checkpoint_gradients(module: Any) -> None:
    try:
        module.set_grad_checkpointing(True)
    except (AttributeError, AssertionError) as error:
        raise UserError(f"train.grad_checkpointing: {type(module).__name__} does not support it") from error
