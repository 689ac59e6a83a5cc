"""Why `device.backend=auto` took the CPU on a machine that has an accelerator."""

import os
from collections.abc import Iterator

import torch

from xbench.device.launch import pci_devices, runtime_device

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_SILENCE = "device.backend=cpu silences this"


def overlooked_accelerators() -> Iterator[str]:
    """A warning for each, with the cause and the fix."""
    if runtime_device() == "TPU":
        cause = "PJRT_DEVICE=CPU" if "PJRT_DEVICE" in os.environ else "the command did not come through launch_xla.py"
        yield (
            f"this machine has a TPU, but the run is on the CPU, because {cause}. "
            f"Start it with PJRT_DEVICE=TPU python launch_xla.py train.py ... ({_SILENCE})"
        )
    if _has_gpu():
        yield f"this machine has a GPU, but the run is on the CPU, because {why_no_cuda()} ({_SILENCE})"


def why_no_cuda() -> str:
    """The cause and the fix, when torch says that CUDA is not available."""
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f'CUDA does not start: "{str(error).partition(". ")[0]}". This torch needs a driver for '
            f"CUDA {torch.version.cuda}: check nvidia-smi, and update the driver or install a torch built for it"
        )
    return "no GPU is visible. Check CUDA_VISIBLE_DEVICES"


def _has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return False
    on_the_bus = any(
        vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS) for vendor, kind in pci_devices("class")
    )
    return on_the_bus or torch.cuda.device_count() > 0  # which asks NVML, and so needs no working CUDA
