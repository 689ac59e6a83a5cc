"""The only package that knows which device this is. docs/backends.md says how to add a backend."""

import os
from dataclasses import replace

import torch

from xbench.config.plan import Hardware
from xbench.config.schema import Config
from xbench.device.backend import Backend
from xbench.device.eager import EagerBackend
from xbench.device.launch import DEVICES_VARIABLE
from xbench.device.overlooked import overlooked_accelerators
from xbench.device.registry import backend_class, check_backend_name, register_backend
from xbench.device.world import World
from xbench.errors import UserError

__all__ = [
    "Backend",
    "EagerBackend",
    "World",
    "count_devices",
    "open_backend",
    "preview",
    "register_backend",
    "under_xla_launcher",
]

_MOST_WORKERS_A_DEVICE = 48
_USUAL_GPUS_A_HOST = 8


def open_backend(config: Config) -> Backend:
    """Start the configured backend and join the other processes. Use the result in a `with`."""
    name = _choose(config)
    backend = backend_class(name)(config)
    backend.hardware = _on_this_host(replace(backend.hardware, backend=name), config, 1)
    return backend


def preview(config: Config, devices: int | None = None) -> Hardware:
    """What `open_backend` would give, without needing the devices."""
    name = _choose(config)
    hardware = replace(backend_class(name).preview(config, devices), backend=name)
    return _on_this_host(hardware, config, min(hardware.processes, _USUAL_GPUS_A_HOST))


def count_devices() -> int:
    """How many devices the launcher gave this run, before there is a config."""
    return backend_class("xla" if under_xla_launcher() else "cpu").count_devices()


def under_xla_launcher() -> bool:
    return DEVICES_VARIABLE in os.environ


def _choose(config: Config) -> str:
    name = config.device.backend
    check_backend_name(name)
    if under_xla_launcher():
        if name not in ("auto", "xla"):
            raise UserError(f"launch_xla.py runs on XLA, but device.backend={name}; add device.backend=xla")
        return "xla"
    if name != "auto":
        return name
    if os.environ.get("PJRT_DEVICE", "CPU") != "CPU":
        return "xla"
    return "cuda" if torch.cuda.is_available() else "cpu"


def _on_this_host(hardware: Hardware, config: Config, processes: int) -> Hardware:
    """Add what depends on the machine. `processes` share it, unless the launcher says otherwise."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores //= int(os.environ.get("LOCAL_WORLD_SIZE", processes))
    spare = cores // 4 if hardware.on_host else max(1, cores - 1)
    most = _MOST_WORKERS_A_DEVICE * hardware.devices // hardware.processes
    workers = min(spare, most) if config.data.workers is None else config.data.workers
    fell_back = (config.device.backend, hardware.backend) == ("auto", "cpu")
    return replace(hardware, workers=workers, warnings=tuple(overlooked_accelerators()) if fell_back else ())
