"""Checks of moving samples and modules to the device, and results back."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from xbench.conformance.problems import Problems, compare_tensors, compare_values
from xbench.conformance.samples import SmallModel, noise, rows_of_this_process
from xbench.device import Backend


def _arrays(rows: int) -> Iterator[Tensor]:
    for shape in ((rows,), (rows, 3), (rows, 2, 5), (rows, 4, 2, 3)):
        values = noise(*shape)
        integers = (values * 2**30).long() | 1  # too long for a float32 to hold
        yield from (values, values > 0, ((values + 1) * 128).to(torch.uint8), integers.int(), integers)
    yield noise(3, rows).T  # not contiguous


def send(backend: Backend) -> Problems:
    """Arrays of each type and rank reach the device, and come back as they were."""
    wholes = list(_arrays(3 * backend.hardware.devices))
    sent = backend.send(*(rows_of_this_process(backend, whole).clone() for whole in wholes))
    for whole, on_device, fetched in zip(wholes, sent, backend.fetch(sent), strict=True):
        # Under SPMD, a tensor on the device holds every process's rows.
        expected = whole if len(on_device) == len(whole) else rows_of_this_process(backend, whole)
        if (expected.dtype, fetched.dtype) == (torch.int64, torch.int32):
            fetched = fetched.long()
        subject = f"a {whole.dtype} array of rank {whole.ndim}"
        yield from compare_values(f"the device of {subject}", on_device.device.type, backend.device.type)
        yield from compare_tensors(f"{subject}, sent and fetched", fetched, expected)


def fetch_samples(backend: Backend) -> Problems:
    """A process gets the results of the samples that it sent, in their order."""
    samples = rows_of_this_process(backend, noise(3 * backend.hardware.devices, 4))
    (sent,) = backend.send(samples.clone())
    yield from compare_tensors("each sample doubled", backend.fetch_samples(sent * 2), samples * 2)
    yield from compare_tensors("each sample's maximum", backend.fetch_samples(sent.amax(1)), samples.amax(1))


def fetch_copies(backend: Backend) -> Problems:
    """What was fetched stays as it is while training goes on, since a checkpoint is written from it."""
    weight, before = backend.place(SmallModel()).hidden, SmallModel().hidden.detach()
    (fetched,) = backend.fetch([weight])
    on_main = backend.fetch_on_main({"weight": weight})
    with torch.no_grad():
        weight.mul_(2)
    backend.flush()
    yield from compare_tensors("a second fetch, after a change", backend.fetch([weight])[0], before * 2)
    yield from compare_tensors("fetch's result, after a change on the device", fetched, before)
    yield from compare_values("fetch's result's requires_grad", fetched.requires_grad, False)
    yield from compare_values("fetch_on_main's keys", list(on_main), ["weight"] if backend.world.is_main else [])
    for copy in on_main.values():
        yield from compare_tensors("fetch_on_main's result, after a change on the device", copy, before)


def place(backend: Backend) -> Problems:
    """Parameters and buffers reach the device unchanged, and tied weights stay tied."""
    first, second = SmallModel(), SmallModel()
    second.hidden = first.hidden
    second.kernel = nn.Parameter(noise(2, 3, 4, 4))
    second.register_buffer("statistic", noise(4))
    module = nn.ModuleDict({"first": first, "second": second})
    expected = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    placed = backend.place(module)
    if placed["first"].hidden is not placed["second"].hidden:
        yield "two layers that shared a weight each have their own"
    state = placed.state_dict()
    yield from compare_values("the list of tensors", list(state), list(expected))
    for (name, tensor), fetched in zip(state.items(), backend.fetch(list(state.values())), strict=True):
        yield from compare_values(f"the device of {name}", tensor.device.type, backend.device.type)
        yield from compare_tensors(name, fetched, expected[name])
