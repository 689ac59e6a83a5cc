"""Mirroring the logs to TensorBoard and Weights & Biases. The run directory stays the record."""

from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import xxhash

from xbench.config.schema import Config
from xbench.errors import UserError


class Tracker(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what an earlier leg logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=start_step + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, folder: Path, config: Config, first_started: str) -> None:
        import wandb

        name = folder.resolve().name
        run_id = xxhash.xxh3_64_hexdigest(f"{name}/{first_started}".encode())  # the same in every leg
        try:
            self._run = wandb.init(
                project=config.run.wandb_project,
                name=name,
                id=run_id,
                resume="allow",
                dir=folder,
                config=asdict(config),
            )
        except wandb.errors.Error as error:
            raise UserError(f"run.wandb_project: {error} (run `wandb login`, or set WANDB_MODE=offline)") from error
        self._run.define_metric("*", step_metric="step")  # its own step may not go back, as a resume does

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


def check_trackers(config: Config) -> None:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        spec = find_spec(package)
        if getattr(config.run, key) and not (spec and spec.origin):  # a folder of that name is not the package
            raise UserError(f"run.{key} needs the {package} package: install xbench with its `{package}` extra")


def open_trackers(config: Config, folder: Path, start_step: int, first_started: str) -> list[Tracker]:
    trackers: list[Tracker] = []
    if config.run.wandb_project:
        trackers.append(_WeightsAndBiases(folder, config, first_started))
    if config.run.tensorboard:
        trackers.append(_TensorBoard(folder, start_step))
    return trackers
