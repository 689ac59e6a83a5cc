"""Checks of the parts of a step, each against plain torch on the CPU."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from xbench.conformance.problems import Problems, compare_tensors
from xbench.conformance.samples import FEATURES, SmallModel, noise, rows_of_this_process
from xbench.device.backend import Backend, BatchCut
from xbench.device.summing import GradientSum

_TOLERANCE = 1e-5
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD": partial(torch.optim.SGD, momentum=0.9),
    "AdamW": torch.optim.AdamW,
}


def lerp(backend: Backend) -> Problems:
    """Tensors move towards their ends, by a weight that changes from call to call."""
    expected, ends = [noise(4, 3), noise(5, seed=1)], [noise(4, 3, seed=2), noise(5, seed=3)]
    moving = [tensor.clone().to(backend.device) for tensor in expected]
    placed_ends = [end.clone().to(backend.device) for end in ends]
    for weight in (0.25, 0.001, 0.0, 1.0):
        backend.lerp(moving, placed_ends, weight)
        expected = [tensor + weight * (end - tensor) for tensor, end in zip(expected, ends, strict=True)]
        for got, wanted in zip(backend.fetch(moving), expected, strict=True):
            yield from compare_tensors(f"lerp by {weight}", got, wanted, _TOLERANCE)


def replicate(backend: Backend) -> Problems:
    """A replica's backward pass averages over all devices."""
    batch = noise(2 * backend.hardware.devices, FEATURES)
    model, plain = backend.place(SmallModel()), SmallModel()
    replica = backend.replicate(model, unused_parameters=True)
    with backend.precision.arithmetic():
        replica(*backend.send(rows_of_this_process(backend, batch))).mean().backward()
    plain(batch).mean().backward()
    yield from _compare_gradients(backend, model, plain, "the mean gradient")


def gradient_sum(backend: Backend) -> Problems:
    """Uneven passes on all processes add up to the batch's gradient and loss, and leave nothing to the next step."""
    cut = _uneven_cut(backend)
    model = backend.place(SmallModel())
    summing = backend.parallelize(model, cut, [model.unused])
    for step in (1, 2):
        batch, plain, loss = noise(cut.global_batch, FEATURES, seed=step), SmallModel(), torch.zeros(1)
        totals = summing.whole_step(partial(_run_passes, backend, summing, cut, batch))
        for sample in batch.split(1):
            share = plain(sample) / len(batch)
            share.backward()
            loss += share.detach()
        yield from _compare_gradients(backend, model, plain, f"step {step}'s gradient")
        yield from compare_tensors(f"step {step}'s loss", backend.fetch([totals])[0], loss, _TOLERANCE)
        summing.clear(list(model.parameters()))


def optimizer_step(backend: Backend) -> Problems:
    """SGD and AdamW move the weights as torch's plain loops do, under a changing LR."""
    for kind, build in _OPTIMIZERS.items():
        model, plain = backend.place(SmallModel()), SmallModel()
        ours = build(model.parameters(), weight_decay=0.1, fused=backend.fused_optimizers or None)
        theirs = build(plain.parameters(), weight_decay=0.1, foreach=False)
        scaler = backend.precision.loss_scaler()
        for step, lr in enumerate((0.1, 0.03)):
            for name in ("hidden", "output"):
                gradient = noise(*plain.get_parameter(name).shape, seed=10 + step)
                plain.get_parameter(name).grad = gradient
                model.get_parameter(name).grad = gradient.clone().to(backend.device)
            ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = lr
            backend.step_optimizer(ours, scaler)
            backend.flush()
            theirs.step()
        for (name, expected), got in zip(plain.named_parameters(), backend.fetch([*model.parameters()]), strict=True):
            yield from compare_tensors(f"the {name} weight after {kind}", got, expected.detach(), _TOLERANCE)


def _uneven_cut(backend: Backend) -> BatchCut:
    """Passes of different sizes; and where shapes may vary, one pass fewer on every other process."""
    hardware = backend.hardware
    local_devices = hardware.devices // hardware.processes
    passes, start = [], 0
    for rank in range(hardware.processes):
        sizes = (1, 2) if rank % 2 and not hardware.static_shapes else (3, 1, 2)
        edges = list(accumulate((size * local_devices for size in sizes), initial=start))
        passes.append(tuple(range(first, last) for first, last in pairwise(edges)))
        start = edges[-1]
    return BatchCut(start, hardware.devices, tuple(passes))


def _run_passes(backend: Backend, summing: GradientSum, cut: BatchCut, batch: Tensor) -> None:
    passes = cut.passes[backend.world.rank]
    for slots in passes:
        (rows,) = backend.send(batch[slots.start : slots.stop])
        with summing.one_pass(last=slots is passes[-1]), backend.precision.arithmetic():
            loss = summing.module(rows).sum() / len(batch)
            summing.backward(loss)
        summing.add(loss.detach()[None])
        backend.flush()


def _compare_gradients(backend: Backend, model: SmallModel, plain: SmallModel, subject: str) -> Problems:
    for name, parameter in model.named_parameters():
        got, expected = parameter.grad, plain.get_parameter(name).grad
        if got is not None and expected is not None:
            yield from compare_tensors(f"{subject} of the {name} weight", backend.fetch([got])[0], expected, _TOLERANCE)
        elif got is not expected:
            yield f"{subject} of the {name} weight is {'missing' if got is None else 'set, and should be None'}"
