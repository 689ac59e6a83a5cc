"""What a run will do, worked out before it starts and printed the same way by `--dry-run`."""

from dataclasses import dataclass
from typing import Any

from xbench.config.batching import BatchCut, steps_per_epoch
from xbench.config.scaling import Scaled, scale, short
from xbench.config.schema import Config


@dataclass(frozen=True)
class Hardware:
    backend: str  # cpu, cuda or xla
    name: str  # for people: "NVIDIA H100", "TPU", "XLA CPU"
    devices: int
    processes: int
    precision: str  # never "auto"
    precision_note: str = ""
    static_shapes: bool = False
    on_host: bool = False  # the devices are the cores that also load the data
    workers: int = 0  # loader processes for each training process
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    config: Config
    hardware: Hardware
    cut: BatchCut
    parameters: int
    bn_group: int | None
    train_images: int | None  # None in a dry run without the data
    classes: int | None
    notes: tuple[str, ...] = ()
    # Where the backend traces, one of these says how the step runs. A dry run may have neither.
    replay: str | None = None
    why_not_replayed: str | None = None

    @property
    def scaled(self) -> Scaled:
        return scale(self.config)

    @property
    def steps_per_epoch(self) -> int | None:
        return self.train_images and steps_per_epoch(self.train_images, self.cut.global_batch)

    @property
    def total_steps(self) -> int | None:
        return self.steps_per_epoch and self.steps_per_epoch * self.config.train.epochs

    def summary(self) -> dict[str, Any]:
        """The derived values, as the manifest and `--dry-run --json` hold them."""
        return {
            "backend": self.hardware.backend,
            "device_name": self.hardware.name,
            "devices": self.hardware.devices,
            "processes": self.hardware.processes,
            "precision": self.hardware.precision,
            "exact": self.config.device.exact,
            "global_batch": self.cut.global_batch,
            "micro_batch": self.cut.micro_batch,
            "accumulation": self.cut.accumulation,
            "bn_group": self.bn_group,
            "workers": self.hardware.workers,
            "tracing": self._tracing(),
            "parameters": self.parameters,
            "steps_per_epoch": self.steps_per_epoch,
            "total_steps": self.total_steps,
            "peak_lr": self.scaled.peak_lr,
            "arithmetic": self.scaled.arithmetic,
            "notes": [*(f"warning: {warning}" for warning in self.hardware.warnings), *self.notes],
        }

    def __str__(self) -> str:
        config, hardware = self.config, self.hardware
        tracing = self._tracing()
        rows = [
            *(("warning", warning) for warning in hardware.warnings),
            ("model", f"{config.model.name}, {self.parameters:,} parameters, seed {config.seed}"),
            ("data", self._data()),
            ("devices", f"{hardware.devices} x {hardware.name} ({hardware.backend}), {_processes(hardware.processes)}"),
            ("loader", _workers(hardware)),
            *([("tracing", tracing)] if tracing else []),
            ("batch", self._batch()),
            ("precision", f"{hardware.precision} {hardware.precision_note}".strip()),
            ("steps", self._steps()),
            ("optimiser", self._optimiser()),
            *self.scaled.arithmetic.items(),
            ("schedule", self._schedule()),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{label:<10} {text}" for label, text in rows)

    def _data(self) -> str:
        data = self.config.data
        contents = f"{self.train_images:,} images in {self.classes} classes" if self.train_images else "not read"
        other = f" at {data.eval_size} px" if data.eval_size != data.image_size else ""
        return (
            f"{data.root or 'no data.root'}: {contents}; {data.image_size} px, evaluation crop {data.crop_pct:g}{other}"
        )

    def _tracing(self) -> str | None:
        if self.why_not_replayed:
            return f"the step is traced anew each time, which is slower, since {self.why_not_replayed}"
        if self.replay:
            return f"the step is {self.replay}"
        untried = "the step is traced once and replayed, if a trial at the start of the run allows it"
        return untried if self.hardware.static_shapes else None

    def _batch(self) -> str:
        cut = self.cut
        even = cut.devices * cut.micro_batch * cut.accumulation == cut.global_batch
        text = (
            f"{cut.global_batch} {'=' if even else 'in'} {cut.devices} x "
            f"{'' if even else 'at most '}{cut.micro_batch} x {cut.accumulation} "
            "(devices x micro-batch x accumulation)"
        )
        if self.bn_group:
            text += f", BatchNorm over groups of {self.bn_group}"
        return text + (", exact" if self.config.device.exact else "")

    def _steps(self) -> str:
        train = self.config.train
        if self.steps_per_epoch:
            text = f"{train.epochs} epochs x {self.steps_per_epoch:,} = {self.total_steps:,}"
        else:
            text = f"{train.epochs} epochs x (images // {train.global_batch})"
        return text + (f", stopping at {train.stop_at_step:,}" if train.stop_at_step else "")

    def _optimiser(self) -> str:
        optim = self.config.optim
        text = f"{optim.name}, weight decay {short(optim.weight_decay)}"
        text += f", clipping at {optim.clip_norm:g}" if optim.clip_norm else ""
        text += f", layer decay {optim.layer_decay:g}" if optim.layer_decay else ""
        return text + (f", EMA {self.scaled.ema_decay:.8g}" if self.scaled.ema_decay else "")

    def _schedule(self) -> str:
        schedule, scaled = self.config.schedule, self.scaled
        text = {
            "cosine": f"cosine to {short(scaled.min_lr)}",
            "step": f"x {schedule.decay_rate:g} every {schedule.decay_epochs:g} epochs",
            "constant": "constant",
        }[schedule.name]
        steps = schedule.warmup_steps
        if steps or (steps is None and schedule.warmup_epochs):
            length = f"{steps:,} steps" if steps else f"{schedule.warmup_epochs:g} epochs"
            text = f"warm-up from {short(scaled.warmup_lr)} over {length}, then {text}"
        text += f", per {schedule.per}" + (f", {schedule.lag_epochs} epoch late" if schedule.lag_epochs else "")
        floors = "scaled" if self.config.optim.scale_warmup_and_min_lr else "not scaled"
        return f"{text}; warm-up and minimum LR {floors}"


def _processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"


def _workers(hardware: Hardware) -> str:
    if not hardware.workers:
        return "no workers: the training process loads its own batches"
    count = "1 worker" if hardware.workers == 1 else f"{hardware.workers} workers"
    return count if hardware.processes == 1 else f"{count} for each process"
