"""Trying the model and the task on a few samples, on the CPU, so that a mistake shows before the first step."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from xbench.config.plan import Hardware
from xbench.config.schema import ResolvedConfig
from xbench.data import EvalLoader, Source
from xbench.data.arrays import Declaration, image_array
from xbench.data.sources.items import ItemSource
from xbench.data.transform_checks import try_samples
from xbench.data.workloads import TrainWorkload, mixed_batch
from xbench.device.tracing import Tensors
from xbench.errors import UserError
from xbench.metrics import Metric
from xbench.model.keying import PROBE_ROWS, KeyedModel, key_model
from xbench.model.modes import eval_mode
from xbench.tasks import BUILT_IN_TASKS, Task
from xbench.tasks.placing import HOST, task_on
from xbench.train import task_checks
from xbench.train.feed import Feed, blank_arrays
from xbench.train.parts import Parts
from xbench.words import counted


@dataclass
class Tried:
    """What the trial of a model and a task has found."""

    model: KeyedModel
    task: Task
    feed: Feed
    outputs: int | None
    unused: list[str]
    metrics: list[Metric]
    notes: list[str] = field(default_factory=list)
    layout_notes: list[str] = field(default_factory=list)
    may_branch: bool = False


def check_outputs(config: ResolvedConfig, outputs: int, classes: int) -> None:
    """Only a classifier may have more outputs than the data has classes."""
    if outputs < classes or (outputs > classes and config.train.task != "classify"):
        numbers = f"{counted(classes, 'number')} for each image"
        wanted = numbers if config.train.task == "regress" else counted(classes, "class", "classes")
        raise UserError(f"the model has {counted(outputs, 'output')}, but the data has {wanted}")


def first_samples(config: ResolvedConfig, parts: Parts, train: Source | None) -> tuple[Declaration, Tensors, list[str]]:
    """Real samples if a script's code makes or reads them, and otherwise blank ones."""
    if train is None:
        declaration = mixed_batch(image_array(config.data.image_size), Source.target_array)
    else:
        declaration = TrainWorkload(config, train, parts.transform).declaration
    if train is None or all(part is None for part in (parts.loss, parts.task, parts.transform)):
        return declaration, blank_arrays(declaration, PROBE_ROWS), []
    batch, notes = try_samples(config, train, parts.transform)
    return declaration, _probe_rows(batch.arrays), notes


def _probe_rows(arrays: Tensors) -> Tensors:
    return {name: array[torch.arange(PROBE_ROWS) % len(array)] for name, array in arrays.items()}


def _key(
    config: ResolvedConfig, hardware: Hardware, module: nn.Module, task: Task, batch: Tensors
) -> tuple[KeyedModel, Any]:
    inputs = f"images of data.image_size={config.data.image_size}"
    return key_model(
        module,
        lambda: task_checks.try_forward(task, module, batch, inputs),
        traced=hardware.static_shapes or config.device.compile,
        watch_python=hardware.static_shapes,
    )


def _try_evaluation(config: ResolvedConfig, module: nn.Module, task: Task, batch: Tensors) -> Any:
    with torch.no_grad(), eval_mode(module):
        return task_checks.try_forward(task, module, batch, f"images of data.eval_size={config.data.eval_size}")


def try_blank_evaluation(config: ResolvedConfig, module: nn.Module) -> Any:
    size = config.data.eval_size
    return _try_evaluation(config, module, Task(), {"image": torch.zeros(1, 3, size, size)})


def try_built_in_task(
    config: ResolvedConfig, hardware: Hardware, module: nn.Module, parts: Parts, train: Source | None, samples: Tensors
) -> Tried:
    distilling = config.distill.kind != "none"
    if distilling and hasattr(module, "set_distilled_training"):
        module.set_distilled_training(True)  # type: ignore[operator]
    model, output = _key(config, hardware, module, Task(), Feed(config, None, None)(samples))
    heads = task_checks.logit_heads(output, distilling=distilling)
    if config.data.eval_size != config.data.image_size:
        try_blank_evaluation(config, module)
    outputs = heads[0].shape[1]
    if train:
        check_outputs(config, outputs, len(train.classes))
    task = BUILT_IN_TASKS[config.train.task](config.train, outputs, train.targets if train else None, parts.loss)
    task = task_on(task, HOST)
    tried = Tried(model, task, Feed(config, None, outputs), outputs, [], list(task.metrics))
    logits, *for_the_teacher = heads
    trained = logits
    if parts.loss is not None:
        batch = tried.feed(samples)
        trained = task_checks.checked_losses(task, logits, batch)
        tried.layout_notes += task_checks.loss_layout_notes(task, logits, batch)
    tried.unused = task_checks.unused_parameters(module, [trained, *for_the_teacher])
    if isinstance(output, tuple | list) and len(output) > len(heads):
        tried.notes.append(f"the loss leaves out some of the model's {len(output)} outputs; a task can train them all")
    return tried


def try_own_task(
    config: ResolvedConfig,
    hardware: Hardware,
    module: nn.Module,
    task: Task,
    train: Source,
    val: Source,
    samples: Tensors,
) -> Tried:
    if config.distill.kind != "none":
        raise UserError(
            "distillation is for the built-in classification, not a task of your own; set distill.kind=none"
        )
    task, feed = task_on(task, HOST), feed_for_own_task(config, train)
    batch = feed(samples)
    with task_checks.ValueReads() as reads:
        model, output = _key(config, hardware, module, task, batch)
        task_checks.check_rows(output, PROBE_ROWS)
        losses = task_checks.checked_losses(task, output, batch)
    unused = task_checks.unused_parameters(module, [losses], may_branch=reads.seen)
    layout_notes = list(task_checks.loss_layout_notes(task, output, feed(samples)))

    with EvalLoader(config, val, range(min(len(val), PROBE_ROWS)), PROBE_ROWS, workers=0) as loader:
        batch = feed(_probe_rows(next(iter(loader)).arrays))
    output = _try_evaluation(config, module, task, batch)
    task_checks.check_rows(output, PROBE_ROWS)
    metrics, notes = task_checks.own_metrics(task, output, batch)
    notes += task_checks.score_notes(task, output, batch)
    return Tried(model, task, feed, None, unused, metrics, notes, layout_notes, may_branch=reads.seen)


def feed_for_own_task(config: ResolvedConfig, source: Source) -> Feed:
    if isinstance(source, ItemSource):
        return Feed(config, None, None, source.declare(config.data.image_size))
    return Feed(config, None, len(source.classes), dict.fromkeys(("label", "partner_label"), source.target_array))
