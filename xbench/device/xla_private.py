"""Every call into torch_xla's private API. tests/device/test_xla_private.py holds each to what is assumed here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch_xla
from torch import Tensor

from xbench.device.hlo_proto import with_manual_shardings

_C = torch_xla._XLAC


def local_device_names() -> list[str]:
    return _C._xla_get_runtime_devices()


def is_pending(tensors: Sequence[Tensor]) -> list[bool]:
    """Whether each tensor is still a recipe for a value, and not a buffer on the devices."""
    return _C._check_tensor_need_materialization(list(tensors))


def buffer_ids(tensors: Sequence[Tensor]) -> list[int]:
    """Equal for tensors that share a buffer. None of them may be pending."""
    return _C._get_tensors_handle(list(tensors))


def sharding_of(tensor: Tensor) -> Any:
    """None if it was never given one."""
    return _C._get_xla_op_sharding(tensor) if _C._get_xla_sharding_spec(tensor) else None


def with_sharding(tensor: Tensor, sharding: Any) -> Tensor:
    """A pending copy that the compiler must lay out in this way."""
    copy = tensor.detach().clone()
    _C._xla_annotate_custom_sharding(copy, sharding)
    return copy


def graph_key(outputs: Sequence[Tensor]) -> bytes:
    """Names the graph behind some pending tensors. It covers the operations, but not the values of the inputs."""
    return _C._get_graph_hash(list(outputs))


def graph_inputs(outputs: Sequence[Tensor]) -> list[Tensor]:
    """In the order that `run_graph` wants. Python numbers and tensors that the code reached by itself are here too."""
    return _C._get_tensors_xla_device_data_node(list(outputs))[1]


def compile_graph(outputs: Sequence[Tensor], donated: Sequence[Tensor]) -> bytes:
    """Compile without running, and return the key. Each run consumes the inputs that stand in `donated`'s places."""
    with _donating(donated):
        key = graph_key(outputs)
        _C._xla_warm_up_cache(list(outputs), [])
    return key


@contextmanager
def _donating(tensors: Sequence[Tensor]) -> Iterator[None]:
    def switch(on: bool) -> None:
        _C._xla_set_enable_alias_with_buffer_donor_config(on)
        for tensor in tensors:
            _C._set_buffer_donation(tensor, on)

    switch(True)
    try:
        yield
    finally:
        switch(False)


def run_graph(key: bytes, inputs: list[Tensor]) -> list[Tensor]:
    return _C._run_cached_graph(key, inputs)


def lower(outputs: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    """The graph behind some pending tensors as a computation for `call`, and its present operands."""
    context = _C.lowering.LoweringContext("on_each_device")
    context.build(list(outputs))
    operands = context.device_parameter_id_tensor_mapping()
    # A copy or a cast inherits its source's sharding. Among `own_shard`s, that would abort the partitioner.
    computation = _C._xla_op_computation_from_module_proto("on_each_device", with_manual_shardings(context.hlo()))
    return computation, [operands[index] for index in range(len(operands))]


def call(computation: Any, operands: Sequence[Tensor]) -> list[Tensor]:
    return _C._xla_user_computation("xla::on_each_device", list(operands), computation)


def own_shard(tensor: Tensor, sharding: Any) -> Tensor:
    """Each device's part of `tensor`, which the partitioner then leaves alone."""
    return _C._spmd_full_to_shard_shape(with_sharding(tensor, sharding))


def add_shards(shard: Tensor, devices: int) -> Tensor:
    """An all-reduce of what was computed from `own_shard`s."""
    return _C._xla_spmd_all_reduce("sum", shard, 1.0, [list(range(devices))])
