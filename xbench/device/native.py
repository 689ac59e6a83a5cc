"""CPU and CUDA: one process a device, under torch.distributed.run."""

import os
import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xbench.config.batching import BatchCut
from xbench.config.plan import Hardware
from xbench.config.schema import Config
from xbench.config.switches import bf16_switch
from xbench.device.backend import Backend, Module
from xbench.device.joining import launched_processes
from xbench.device.overlooked import why_no_cuda
from xbench.device.precision import Precision
from xbench.device.replica import Replica, releasing_replicas
from xbench.device.summing import DdpSum, GradientSum, TreeSum
from xbench.device.world import World
from xbench.errors import UserError


class _NativeBackend(Backend):
    fused_optimizers = True

    def __init__(self, config: Config, device: torch.device, collectives: str) -> None:
        self.preview(config, None)  # refuse what cannot work before waiting for the other processes
        super().__init__(config)
        self.device = device
        self.compiled = config.device.compile
        self.world = World.join(collectives, self.timeout)
        self._undo.enter_context(releasing_replicas())
        self.hardware = self.preview(config, self.world.size)
        self.precision = Precision(self.hardware.precision, device.type)
        # torch 2.9 deprecates these switches, but its compiler still reads them and rejects the new ones.
        warnings.filterwarnings("ignore", "Please use the new API settings to control TF32")
        self._undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if config.device.exact:
            self._undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)

    def replicate(self, module: nn.Module, *, unused_parameters: bool = False) -> nn.Module:
        return module if self.world.size == 1 else Replica(module, unused_parameters=unused_parameters)

    def parallelize(self, module: nn.Module, cut: BatchCut, unused: Collection[Tensor]) -> GradientSum:
        if self.compiled:
            module.compile(dynamic=False)
        if self.config.device.exact:
            used = [p for p in module.parameters() if p.requires_grad and p not in set(unused)]
            return TreeSum(module, used, [len(passes) for passes in cut.passes], self.world.rank)
        replica = self.replicate(module, unused_parameters=bool(unused))
        return DdpSum(replica) if isinstance(replica, Replica) else GradientSum(module)


def _hardware(config: Config, backend: str, name: str, devices: int | None, auto: str) -> Hardware:
    asked = config.device.precision
    if config.device.compile and (asked == "bf16_matmul" or (asked, backend) == ("pure_bf16", "cpu")):
        raise UserError(f"{asked} replaces kernels here, which torch.compile cannot trace; set device.compile=false")
    note = {"auto": "(auto)", "bf16_matmul": "(emulated)"}.get(asked, "")
    if switch := bf16_switch(os.environ):
        note += f" ({switch} is set, and has no effect off XLA)"
    count = devices or launched_processes()
    precision = auto if asked == "auto" else asked
    return Hardware(backend, name, count, count, precision, note.strip(), on_host=backend == "cpu")


class CpuBackend(_NativeBackend):
    def __init__(self, config: Config) -> None:
        super().__init__(config, torch.device("cpu"), "gloo")

    @classmethod
    def preview(cls, config: Config, devices: int | None) -> Hardware:
        return _hardware(config, "cpu", "CPU", devices, "fp32")

    def parallelize(self, module: nn.Module, cut: BatchCut, unused: Collection[Tensor]) -> GradientSum:
        gradient_sum = super().parallelize(module, cut, unused)
        # Through the next forward pass: on an empty heap glibc returns its pages, which then fault in again.
        gradient_sum.holds_spent_gradients = True
        return gradient_sum

    @classmethod
    def self_test(cls) -> str:
        return f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"


class CudaBackend(_NativeBackend):
    pin_memory = True

    def __init__(self, config: Config) -> None:
        if config.device.exact:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it starts
        device = _claim_gpu()
        if config.device.precision in ("amp_bf16", "pure_bf16") and torch.cuda.get_device_capability() < (8, 0):
            raise UserError(
                f"{torch.cuda.get_device_name()} has no bf16 arithmetic for device.precision="
                f"{config.device.precision}; use amp_fp16, bf16_matmul or fp32"
            )
        super().__init__(config, device, "nccl")
        self.channels_last = config.device.channels_last is not False
        self._copies = torch.cuda.Stream()
        for flag, value in (("allow_tf32", False), ("benchmark", not config.device.exact)):
            self._undo.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
            setattr(torch.backends.cudnn, flag, value)

    @classmethod
    def preview(cls, config: Config, devices: int | None) -> Hardware:
        if not torch.cuda.is_available():
            return _hardware(config, "cuda", "GPU, assumed Ampere or later", devices, "amp_bf16")
        auto = auto_precision(torch.cuda.get_device_capability())
        return _hardware(config, "cuda", torch.cuda.get_device_name(), devices, auto)

    @classmethod
    def self_test(cls) -> str:
        ones = torch.ones(8, 8, device=_claim_gpu())
        (ones @ ones).cpu()
        major, minor = torch.cuda.get_device_capability()
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}; this torch has sm_{major}{minor} kernels"

    def place(self, module: Module) -> Module:
        module = super().place(module)
        if self.channels_last:
            for parameter in module.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        return module

    def send(self, *tensors: Tensor) -> Sequence[Tensor]:
        # The host runs ahead of the GPU, so on its own stream this copy overlaps the previous pass.
        compute = torch.cuda.current_stream()
        with torch.cuda.stream(self._copies):
            sent = [tensor.pin_memory().to(self.device, non_blocking=True) for tensor in tensors]
        compute.wait_stream(self._copies)
        for tensor in sent:
            tensor.record_stream(compute)
        return sent

    @staticmethod
    def details() -> dict[str, Any]:
        driver = Path("/proc/driver/nvidia/version")
        version = re.search(r"\d+\.\d+(\.\d+)?", driver.read_text()) if driver.exists() else None
        return {
            "driver": version and version.group(),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        }


def auto_precision(capability: tuple[int, int]) -> str:
    return "amp_bf16" if capability >= (8, 0) else "amp_fp16" if capability >= (7, 0) else "fp32"


def has_kernels(capability: tuple[int, int], built_for: Sequence[str]) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX (`compute_`) on any later GPU."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for)):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _claim_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise UserError(f"device.backend=cuda, but {why_no_cuda()}. Or ask for device.backend=cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"process {index} has no GPU of its own: {count} are visible; use --nproc_per_node {count}")
    capability, built_for = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    if torch.version.cuda and not has_kernels(capability, built_for):
        raise UserError(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)} "
            f"(sm_{capability[0]}{capability[1]}), only for {', '.join(built_for)}; "
            "install a build that has (torch 2.9.0 covers the V100)"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
