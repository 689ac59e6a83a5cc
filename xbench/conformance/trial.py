"""The tiny recipe that the checks share, and its runs on the backend and on the CPU."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from xbench.config import Config, load_config, override
from xbench.conformance.samples import noise
from xbench.device import open_backend, preview
from xbench.device.launch import DEVICES_VARIABLE
from xbench.errors import UserError
from xbench.rundir import Run
from xbench.train.fit import fit

STEPS = 6
ROWS_A_DEVICE = 8

_EPOCHS = 2
_IMAGE_SIZE = 14
_RECIPE = {
    "model.args.depth": 1,
    "model.args.embed_dim": 32,
    "model.drop": 0.1,
    "data.image_size": _IMAGE_SIZE,
    "data.workers": 0,
    "train.epochs": _EPOCHS,
    "train.ema_decay": 0.5,
    "optim.lr": 0.01,  # at a small LR, a wrong update would not show
    "optim.lr_scaling": "none",
    "schedule.warmup_steps": 2,
    "device.precision": "fp32",
    "device.timeout_minutes": 5,
}


@dataclass(frozen=True)
class Trained:
    """What a run left in its directory."""

    steps: list[dict[str, Any]]
    evals: list[dict[str, Any]]
    weights: dict[str, Tensor]


class Trial:
    """One backend under test. Each of its shared runs is trained when a check first asks for it."""

    def __init__(self, name: str, folder: Path) -> None:
        self._folder = folder
        config = override(load_config("demo", _RECIPE), {"device.backend": name})
        self.exact = _offers_exact_mode(config)
        # Before anything is computed: XLA must start ahead of autograd, and cuBLAS reads exact mode's setting once.
        with open_backend(override(config, {"device.exact": self.exact})) as backend:
            batch = ROWS_A_DEVICE * backend.hardware.devices
        self.config = override(config, {"train.global_batch": batch})
        self._train_set = _images(batch * STEPS // _EPOCHS, seed=0)
        self._val_set = _images(batch + 3, seed=1)  # the last batch is short

    @cached_property
    def run(self) -> Trained:
        return self.train("plain", {})

    @cached_property
    def repeatable_run(self) -> Trained:
        """In exact mode if the backend has it, since a GPU's usual kernels add in a varying order."""
        return self.train_repeatably("repeatable", {}) if self.exact else self.run

    @cached_property
    def cpu_run(self) -> Trained:
        """On one CPU process, whichever launcher started this one."""
        with patch.dict(os.environ):
            for variable in (DEVICES_VARIABLE, "WORLD_SIZE", "RANK"):
                os.environ.pop(variable, None)
            return self.train("cpu", {"device.backend": "cpu"})

    def train_repeatably(self, run_name: str, overrides: dict[str, Any]) -> Trained:
        exact_mode = {"device.exact": True, "device.exact_batch": ROWS_A_DEVICE // 2} if self.exact else {}
        return self.train(run_name, exact_mode | overrides)

    def train(self, run_name: str, overrides: dict[str, Any]) -> Trained:
        """Start or resume the run of this name."""
        config = override(self.config, {**overrides, "run.dir": str(self._folder / run_name)})
        result = fit(config, train_set=self._train_set, val_set=self._val_set, quiet=True)
        if result.signal:
            raise KeyboardInterrupt
        with open_backend(config) as backend:  # only rank 0 has the directory
            return backend.world.from_main(lambda: _read(result.dir))


def _offers_exact_mode(config: Config) -> bool:
    try:
        preview(override(config, {"device.exact": True}))
    except UserError:
        return False
    return True


def _images(count: int, seed: int) -> list[tuple[np.ndarray, int]]:
    pixels = ((noise(count, _IMAGE_SIZE, _IMAGE_SIZE, 3, seed=seed) + 1) * 128).to(torch.uint8)
    return [(image.numpy(), index % 6) for index, image in enumerate(pixels)]


def _read(folder: Path) -> Trained:
    run = Run.open(folder)
    return Trained(run.steps, run.evals, run.weights())
