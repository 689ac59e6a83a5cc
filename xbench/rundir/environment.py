"""What a run's numbers may depend on besides its config: software, host and a few variables."""

import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from xbench import __version__

_PACKAGES = ("torch", "torchvision", "torch_xla", "libtpu", "triton", "timm", "numpy", "scipy", "pillow", "numba")

# An allow-list, because the rest of the environment holds secrets.
_NUMERICS_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CPU_NUM_DEVICES",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "JSIMD_FORCENONE",
    "LIBTPU_INIT_ARGS",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "MKL_NUM_THREADS",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "PJRT_DEVICE",
    "TIMM_FUSED_ATTN",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "XLA_DOWNCAST_BF16",
    "XLA_FLAGS",
    "XLA_USE_32BIT_LONG",
    "XLA_USE_BF16",
)


def package_versions() -> dict[str, str]:
    versions = {"xbench": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def describe_environment() -> dict[str, Any]:
    return {
        "command": sys.orig_argv,
        "git_commit": _git_commit(),
        "versions": package_versions(),
        "host": {"system": platform.platform(), "cpu": _cpu_name(), "cores": os.cpu_count()},
        "environment": {name: os.environ[name] for name in _NUMERICS_VARIABLES if name in os.environ},
    }


def _git_commit() -> str | None:
    """The commit of the working directory's checkout, with `-dirty` if it has changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
