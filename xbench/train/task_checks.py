"""What a model's output, a loss and a task's metrics must be like, and what to say if they are not."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from xbench import keyed
from xbench.device.tracing import Tensors
from xbench.errors import UserError, reason_of
from xbench.metrics import LOSS, Metric
from xbench.model.generators import watching_draws
from xbench.model.keying import PROBE_ROWS, trainable_leaves
from xbench.model.python_state import PythonState
from xbench.tasks import BuiltInTask, Task
from xbench.train.feed import in_float32
from xbench.train.layout_trial import CANNOT_KEY, ON_ONE_LAYOUT
from xbench.train.scores import Scores, joined, score_batch

KEEPS_STATE = "the loss keeps state between calls; if that steers it, the results will change with the layout"


def try_forward(task: Task, module: nn.Module, batch: Tensors, inputs: str) -> Any:
    """`inputs` describes the batch for a message."""
    try:
        output = task.forward(module, batch)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"the model fails on {inputs}: {reason_of(error)}") from error
    return in_float32(output)


def logit_heads(output: Any, *, distilling: bool) -> list[Tensor]:
    """What a built-in task trains of a model's output: the first head, and with a teacher also the last."""
    outputs = list(output) if isinstance(output, tuple | list) else [output]
    heads = [outputs[0], outputs[-1]] if distilling else outputs[:1]
    if not all(isinstance(head, Tensor) and head.ndim == 2 for head in heads):
        raise UserError(
            "the model must return logits shaped (samples, classes); check model.name and model.args. "
            "For any other output, give xbench.fit a task of your own"
        )
    return heads


def check_rows(output: Any, rows: int) -> None:
    leaves = tree_leaves(output)
    if not leaves or not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) for leaf in leaves):
        forms = [tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__ for leaf in leaves]
        raise UserError(
            f"for {rows} samples the model gave {', '.join(map(str, forms))}. The task's forward() must return "
            "tensors with samples on axis 0, alone or in a tuple or dict"
        )


def checked_losses(task: Task, output: Any, batch: Tensors) -> Tensor:
    losses, rows = task.losses(output, batch), len(next(iter(batch.values())))
    what = "the loss" if isinstance(task, BuiltInTask) else "the task's losses()"
    if not isinstance(losses, Tensor):
        raise UserError(f"{what} returned a {type(losses).__name__}; it must return a tensor with one value a sample")
    if losses.ndim == 0:
        raise UserError(
            f"{what} returned one number for the whole batch, but must return one for each sample, shaped (samples,). "
            'Pass reduction="none" to a torch loss, or leave out the final .mean(). xbench takes the mean itself, '
            "over all devices and passes"
        )
    if losses.shape != (rows,):
        fix = "Reduce the other axes, as .flatten(1).mean(1) does" if len(losses) == rows else "Keep axis 0"
        raise UserError(f"{what} returned the shape {tuple(losses.shape)} for {rows} samples, not ({rows},). {fix}")
    return losses


def unused_parameters(module: nn.Module, results: list[Tensor], *, may_branch: bool = False) -> list[str]:
    """Those that no gradient from `results` reaches. None are known if the code may take another branch later."""
    reached = trainable_leaves(results)
    if reached - set(module.parameters()):
        raise UserError(
            "the loss or the task has trainable tensors of its own, which would be neither trained nor saved. "
            "Make them parameters of the model, or freeze them with requires_grad_(False)"
        )
    if may_branch:
        return []
    if not reached and any(parameter.requires_grad for parameter in module.parameters()):
        raise UserError("the loss has no gradient for any weight; look for an argmax, a .detach() or NumPy in it")
    return [name for name, p in module.named_parameters() if p.requires_grad and p not in reached]


@torch.no_grad()
def loss_layout_notes(task: Task, output: Any, batch: Tensors) -> Iterator[str]:
    """What in a script's loss would make the run depend on the layout."""
    output, before = tree_map_only(Tensor, _made_distinct, output), PythonState({"task": task})
    with watching_draws() as watch:
        together = checked_losses(task, *_rows(output, batch, range(PROBE_ROWS)))
    if watch.seen:
        yield f"the loss {CANNOT_KEY} ({', '.join(sorted(watch.seen))}). {ON_ONE_LAYOUT}"
        return
    apart = torch.stack([checked_losses(task, *_rows(output, batch, [row, row]))[0] for row in range(PROBE_ROWS)])
    if not torch.allclose(together, apart, rtol=1e-4, atol=1e-6, equal_nan=True):
        yield (
            "a sample's loss depends on the other samples of its pass, or on earlier calls, so the results will "
            'change with the layout. Does a part of it lack reduction="none"?'
        )
    elif before.first_change(PythonState({"task": task})):
        yield KEEPS_STATE


def score_notes(task: Task, output: Any, batch: Tensors) -> Iterator[str]:
    """Scores that mix samples, and counts that do not add up."""
    output = tree_map_only(Tensor, _made_distinct, output)
    twice = [row for row in range(PROBE_ROWS) for _ in range(2)]  # one row alone would trip up a `squeeze()`
    together = score_batch(task, *_rows(output, batch, twice))
    apart = joined([score_batch(task, *_rows(output, batch, [row, row])) for row in range(PROBE_ROWS)])
    for ours, theirs, fault in (
        (together.scores, apart.scores, "the score {!r} depends on the other samples of its batch"),
        (together.counts, apart.counts, "the count {!r} does not add up over batches"),
    ):
        for name in ours:
            if not np.allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-6, equal_nan=True):
                yield f"{fault.format(name)}, so the metrics will change with the layout"


def _rows(output: Any, batch: Tensors, rows: Sequence[int]) -> tuple[Any, Tensors]:
    return tree_map_only(Tensor, lambda tensor: tensor.detach()[list(rows)], (output, batch))


def _made_distinct(values: Tensor) -> Tensor:
    """A new model gives much the same output for every sample, which would hide a loss that mixes them."""
    if not values.is_floating_point():
        return values
    noise = torch.from_numpy(keyed.uniform(0, "trial", 0, 0, values.numel())).view(values.shape)
    may_be_probabilities = values.min() >= 0 and values.any()
    return (values * (1 - noise / 2) if may_be_probabilities else values + noise).float()


def own_metrics(task: Task, output: Any, batch: Tensors) -> tuple[list[Metric], list[str]]:
    """The metrics that a script's task declares or turns out to give, and notes for the plan."""
    declared = list(task.metrics)
    if not all(isinstance(metric, Metric) for metric in declared):
        raise UserError("the task's metrics must be a list such as [xbench.Metric('error', higher_is_better=False)]")
    scored = score_batch(task, output, batch)
    try:
        summary = Scores(task, np.ones(len(scored.losses), bool), scored).summary()
    except (ValueError, ArithmeticError) as error:  # some metrics are undefined on so few samples
        return declared, [f"the task's summarize() failed on a trial of {PROBE_ROWS} samples: {reason_of(error)}"]
    names = [name for name in summary if name not in (LOSS.name, "count")]
    if absent := [metric.name for metric in declared if metric.name not in (*names, LOSS.name)]:
        raise UserError(f"the task's metrics name {absent[0]!r}, but its summarize() gives {names or 'nothing'}")
    undeclared = [Metric(name, None) for name in names if name not in {metric.name for metric in declared}]
    return [*declared, *undeclared], []
