"""Mirroring the logs to TensorBoard and Weights & Biases. The run directory stays the record."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from importlib.util import find_spec

import xxhash

from xbench.config.schema import Config
from xbench.errors import UserError
from xbench.rundir.run import Line, Run
from xbench.train.observers.observer import Observer, Start


class _Tracker(Observer, ABC):
    def on_log(self, steps: list[Line], speed: Line) -> None:
        for line in steps:
            self._mirror("train", line)
        self._mirror("speed", speed)

    def on_evaluation(self, line: Line) -> None:
        self._mirror("val", line)

    def _mirror(self, section: str, line: Line) -> None:
        self.log(line["step"], {f"{section}/{key}": value for key, value in line.items() if isinstance(value, float)})

    @abstractmethod
    def log(self, step: int, values: dict[str, float]) -> None: ...


class TensorBoard(_Tracker):
    def on_start(self, start: Start) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what an earlier leg logged after its last checkpoint.
        self._writer = SummaryWriter(str(start.dir / "tensorboard"), purge_step=start.steps.start + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def on_end(self, status: str) -> None:
        self._writer.close()


class WeightsAndBiases(_Tracker):
    def on_start(self, start: Start) -> None:
        import wandb

        name, first_started = start.dir.resolve().name, Run.open(start.dir).legs[0]["started"]
        try:
            self._run = wandb.init(
                project=start.config.run.wandb_project,
                name=name,
                id=xxhash.xxh3_64_hexdigest(f"{name}/{first_started}".encode()),  # the same in every leg
                resume="allow",
                dir=start.dir,
                config=asdict(start.config),
            )
        except wandb.errors.Error as error:
            raise UserError(f"run.wandb_project: {error} (run `wandb login`, or set WANDB_MODE=offline)") from error
        self._run.define_metric("*", step_metric="step")  # its own step may not go back, as a resume does

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def on_end(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


def check_trackers(config: Config) -> None:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        spec = find_spec(package)
        if getattr(config.run, key) and not (spec and spec.origin):  # a folder of that name is not the package
            raise UserError(f"run.{key} needs the {package} package: install xbench with its `{package}` extra")


def trackers(config: Config) -> list[Observer]:
    wanted = {WeightsAndBiases: config.run.wandb_project, TensorBoard: config.run.tensorboard}
    return [tracker() for tracker, is_on in wanted.items() if is_on]
