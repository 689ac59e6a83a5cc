"""Every setting: its type, default, allowed values, and whether it may change the result."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass
from functools import reduce
from typing import Any

PRECISIONS = ("auto", "fp32", "bf16_matmul", "amp_bf16", "amp_fp16", "pure_bf16")


@dataclass(frozen=True)
class Rule:
    """What a value must be. For a list, `test` sees the whole list."""

    text: str
    test: Callable[[Any], bool]


def one_of(*choices: str) -> Rule:
    return Rule("one of " + ", ".join(choices), choices.__contains__)


def each(length: int, rule: Rule) -> Rule:
    return Rule(f"{length} numbers, each {rule.text}", lambda v: len(v) == length and all(map(rule.test, v)))


def span(rule: Rule) -> Rule:
    pair = each(2, rule)
    return Rule(f"[low, high], each {rule.text}", lambda v: pair.test(v) and v[0] <= v[1])


def between(low: float, high: float) -> Rule:
    return Rule(f"from {low} to {high}", lambda v: low <= v <= high)


POSITIVE = Rule("above 0", lambda v: 0 < v < float("inf"))
NON_NEGATIVE = Rule("0 or more", lambda v: 0 <= v < float("inf"))
PROBABILITY = between(0, 1)
BELOW_ONE = Rule("from 0 to below 1", lambda v: 0 <= v < 1)
SHARE = Rule("above 0 and at most 1", lambda v: 0 < v <= 1)


def _setting(kind: str) -> Callable[..., Any]:
    def declare(default: Any, help: str, rule: Rule | None = None) -> Any:
        metadata = {"kind": kind, "help": help, "rule": rule}
        if isinstance(default, list | dict):
            return field(default_factory=lambda: deepcopy(default), metadata=metadata)
        return field(default=default, metadata=metadata)

    return declare


recipe = _setting("recipe")  # changes the result
execution = _setting("execution")  # changes speed or bookkeeping, and at most the rounding
precision = _setting("precision")  # changes rounding, so it is always reported


@dataclass(frozen=True)
class ModelConfig:
    name: str = recipe("deit_small_patch16_224", "A timm model, or `local-dir:FOLDER` for an exported one.")
    args: dict[str, Any] = recipe({}, "Arguments for timm's constructor. Changing `model.name` clears inherited ones.")
    pretrained: bool = recipe(False, "Start from timm's published weights.")
    checkpoint: str | None = recipe(None, "Start from a run directory, or an xbench, DeiT, timm or torchvision file.")
    checkpoint_ema: bool = recipe(False, "Take the EMA weights of `model.checkpoint`.")
    num_classes: int | None = recipe(None, "Outputs of the head. Unset: the data's classes.", POSITIVE)
    drop_path: float = recipe(0.0, "Stochastic depth rate of the last block.", BELOW_ONE)
    drop: float = recipe(0.0, "Dropout before the head (timm's `drop_rate`).", BELOW_ONE)
    sincos_positions: bool = recipe(False, "Give a ViT fixed 2-D sine-cosine position embeddings, not learned ones.")
    bn_group: int | None = recipe(
        None,
        "Samples that share BatchNorm statistics. Unset: the divisor of the global batch nearest 32.",
        POSITIVE,
    )


@dataclass(frozen=True)
class DataConfig:
    root: str | None = execution(
        None, "Folder or URL holding the splits, or `demo` for the bundled images. Its contents are recipe."
    )
    train_split: str = execution("train", "Name of the training split under `data.root`.")
    val_split: str | None = execution(None, "Name of the evaluation split. Unset: `val` or `validation`.")
    class_map: str | None = execution(None, "Text file of class names, one a line, in label order.")
    image_size: int | None = recipe(None, "Side of the training crop. Unset: the model's.", between(1, 4096))
    eval_size: int | None = recipe(None, "Side of the evaluation crop. Unset: `data.image_size`.", between(1, 4096))
    crop_pct: float | None = recipe(None, "Share that the evaluation crop keeps. Unset: the model's.", between(0.1, 2))
    crop_mode: str | None = recipe(
        None, "How evaluation fits an image to the square. Unset: the model's.", one_of("center", "squash", "border")
    )
    interpolation: str | None = recipe(
        None, "Evaluation resampling. Unset: the model's.", one_of("bicubic", "bilinear", "nearest", "lanczos")
    )
    mean: list[float] | None = recipe(None, "RGB mean. Unset: the model's.", each(3, PROBABILITY))
    std: list[float] | None = recipe(None, "RGB deviation. Unset: the model's.", each(3, POSITIVE))
    apply_exif: bool = recipe(True, "Turn images upright by their EXIF orientation, as viewers do. timm does not.")
    workers: int | None = execution(
        None, "Loader processes per training process; 0 loads in line. Unset: from the cores.", between(0, 512)
    )
    prefetch: int = execution(2, "Batches prepared ahead.", between(1, 64))
    cache_dir: str | None = execution(None, "For indexes and downloaded shards. Unset: `~/.cache/xbench`.")
    max_pixels: int = execution(100_000_000, "A larger image counts as unreadable.", POSITIVE)
    max_unreadable: int = execution(10, "More unreadable training files than this end the run.", NON_NEGATIVE)


@dataclass(frozen=True)
class AugmentConfig:
    crop_scale: list[float] = recipe([0.08, 1.0], "Share of the area that the random crop keeps.", span(SHARE))
    crop_ratio: list[float] = recipe([3 / 4, 4 / 3], "Aspect ratio of the random crop.", span(POSITIVE))
    interpolation: str = recipe("bicubic", "Training resampling.", one_of("bicubic", "bilinear", "random"))
    hflip: float = recipe(0.5, "Chance of a horizontal flip.", PROBABILITY)
    vflip: float = recipe(0.0, "Chance of a vertical flip.", PROBABILITY)
    policy: str | None = recipe(None, "A timm RandAugment string such as `rand-m9-mstd0.5-inc1`, or `3a` (DeiT III).")
    color_jitter: float = recipe(
        0.0, "Brightness, contrast and saturation jitter. As in timm, RandAugment turns it off.", NON_NEGATIVE
    )
    erase_prob: float = recipe(0.0, "Chance of random erasing.", PROBABILITY)
    erase_mode: str = recipe("pixel", "Fill of the erased box.", one_of("pixel", "rand", "const"))
    erase_count: int = recipe(1, "Most boxes erased in one image.", between(1, 16))
    mixup: float = recipe(0.0, "Mixup's alpha; 0 is off.", NON_NEGATIVE)
    cutmix: float = recipe(0.0, "CutMix's alpha; 0 is off.", NON_NEGATIVE)
    mix_prob: float = recipe(1.0, "Chance that a draw mixes at all.", PROBABILITY)
    mix_switch_prob: float = recipe(0.5, "Chance of CutMix when both are on.", PROBABILITY)
    mix_group: int = recipe(128, "Samples of the global batch that share one mixing draw.", POSITIVE)
    mix_off_epoch: int | None = recipe(None, "No mixing from this epoch (counted from 0) on.", NON_NEGATIVE)
    label_smoothing: float = recipe(0.0, "Target mass spread evenly over the classes.", BELOW_ONE)
    repeats: int = recipe(1, "Repeated augmentation: views of each drawn image.", between(1, 64))


def allows_jitter(policy: str | None) -> bool:
    """timm's rule: a policy turns colour jitter off, unless it is or holds 3-Augment."""
    return not policy or "3a" in policy


@dataclass(frozen=True)
class TrainConfig:
    global_batch: int = recipe(256, "Samples per optimiser step, over all devices and passes.", between(1, 2**20))
    micro_batch: int | None = execution(None, "Most samples per device per pass. Unset: no limit.", POSITIVE)
    epochs: int = recipe(100, "Length of the schedule. An epoch is `images // global_batch` steps.", POSITIVE)
    stop_at_step: int | None = execution(None, "Checkpoint and stop here; the schedule is unchanged.", POSITIVE)
    loss: str = recipe("ce", "Cross-entropy, or binary cross-entropy per class.", one_of("ce", "bce"))
    bce_threshold: float | None = recipe(None, "With `bce`, targets above this become 1 and the rest 0.", BELOW_ONE)
    bce_sum: bool = recipe(False, "With `bce`, sum over the classes instead of averaging.")
    ema_decay: float | None = recipe(None, "Decay of the weight average. Unset: no EMA.", BELOW_ONE)
    ema_warmup: bool = recipe(True, "Cap the EMA decay at `step / (step + 9)`, so that it forgets the start.")
    eval_every: int = execution(1, "Epochs between evaluations; 0 evaluates only at the end.", NON_NEGATIVE)
    grad_checkpointing: bool = execution(False, "Recompute activations to save memory.")


@dataclass(frozen=True)
class OptimConfig:
    name: str = recipe("adamw", "A timm optimiser. As in timm, `sgd` is Nesterov and `momentum` is not.")
    lr: float = recipe(1e-3, "Peak learning rate at the reference batch.", POSITIVE)
    lr_reference_batch: int | None = recipe(None, "The global batch at which `optim.lr` holds.", POSITIVE)
    lr_scaling: str = recipe("none", "How the LR follows the global batch.", one_of("linear", "sqrt", "none"))
    scale_warmup_and_min_lr: bool = recipe(False, "Scale `schedule.warmup_lr` and `schedule.min_lr` like the peak.")
    scale_adam: bool = recipe(False, "For a batch ratio k, use betas `1 - k(1 - beta)` and `eps / sqrt(k)`.")
    scale_ema: bool = recipe(False, "For a batch ratio k, raise the EMA decay to the power k.")
    weight_decay: float = recipe(0.05, "Weight decay.", NON_NEGATIVE)
    decay_all: bool = recipe(False, "Also decay biases, norms, tokens and position embeddings.")
    betas: list[float] | None = recipe(None, "Adam's or LAMB's betas. Unset: the optimiser's.", each(2, BELOW_ONE))
    eps: float | None = recipe(None, "Adam's or LAMB's eps. Unset: the optimiser's.", POSITIVE)
    momentum: float = recipe(0.9, "Momentum, for the optimisers that have it.", BELOW_ONE)
    clip_norm: float | None = recipe(None, "Clip the norm of the whole batch's gradient.", POSITIVE)
    layer_decay: float | None = recipe(None, "Each layer's LR is this times that of the next.", SHARE)
    args: dict[str, Any] = recipe({}, "More arguments for the optimiser. Changing `optim.name` clears inherited ones.")


@dataclass(frozen=True)
class ScheduleConfig:
    name: str = recipe("cosine", "Shape after the warm-up.", one_of("cosine", "step", "constant"))
    per: str = recipe("step", "How often the LR changes.", one_of("step", "epoch"))
    warmup_epochs: float = recipe(0.0, "Length of the linear warm-up.", NON_NEGATIVE)
    warmup_steps: int | None = recipe(None, "The same in steps; overrides `schedule.warmup_epochs`.", NON_NEGATIVE)
    warmup_lr: float = recipe(1e-6, "LR at the start of the warm-up.", NON_NEGATIVE)
    warmup_prefix: bool = recipe(False, "Start the decay's clock after the warm-up, not at step 0 as timm does.")
    min_lr: float = recipe(0.0, "LR at the end of the cosine.", NON_NEGATIVE)
    cooldown_epochs: int = recipe(0, "The last epochs of `train.epochs`, held at `schedule.min_lr`.", NON_NEGATIVE)
    decay_epochs: float = recipe(30.0, "For `step`: epochs between drops.", POSITIVE)
    decay_rate: float = recipe(0.1, "For `step`: factor of each drop.", SHARE)
    lag_epochs: int = recipe(0, "Run the schedule this many epochs late; DeiT's script is 1 late.", NON_NEGATIVE)


@dataclass(frozen=True)
class DistillConfig:
    kind: str = recipe("none", "Learn the teacher's label or its distribution.", one_of("none", "hard", "soft"))
    teacher: str | None = recipe(None, "The teacher's timm name, or `local-dir:FOLDER` for an exported one.")
    teacher_args: dict[str, Any] = recipe({}, "Arguments for the teacher's constructor.")
    teacher_checkpoint: str | None = recipe(None, "The teacher's weights. Unset: timm's published ones.")
    alpha: float = recipe(0.5, "Weight of the teacher's loss.", PROBABILITY)
    tau: float = recipe(1.0, "Temperature of `soft`.", POSITIVE)


@dataclass(frozen=True)
class DeviceConfig:
    backend: str = execution(
        "auto",
        "`auto` is XLA under `launch_xla.py` or with `PJRT_DEVICE=TPU`, else CUDA if there is a GPU, else the CPU.",
        one_of("auto", "cpu", "cuda", "xla"),
    )
    precision: str = precision("auto", "The arithmetic.", one_of(*PRECISIONS))
    exact: bool = execution(False, "The same bits for any process count.")
    exact_batch: int | None = execution(
        None, "Samples per pass in exact mode. Unset: an eighth of the global batch, at most 32.", POSITIVE
    )
    threads: int | None = execution(None, "CPU threads for arithmetic. Unset: torch's, or 1 in exact mode.", POSITIVE)
    compile: bool = execution(False, "Use `torch.compile`. XLA always compiles.")
    replay: bool = execution(True, "On XLA, trace the step and evaluation once and replay them, where that is sound.")
    channels_last: bool | None = execution(
        None, "Keep images and convolutions channels-last on CUDA. Unset: on, except for a module of your own."
    )
    timeout_minutes: float = execution(30.0, "How long a process waits for a silent one.", POSITIVE)


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = execution(None, "The run directory; an existing run is resumed. Unset: a new one in `runs/`.")
    log_every: int = execution(20, "Steps between reads from the device. Every step is still logged.", POSITIVE)
    checkpoint_steps: int | None = execution(None, "Steps between checkpoints.", POSITIVE)
    checkpoint_minutes: float | None = execution(15.0, "Minutes between checkpoints.", POSITIVE)
    keep_checkpoints: int = execution(3, "How many of the latest checkpoints to keep, beside the best.", POSITIVE)
    tensorboard: bool = execution(False, "Write TensorBoard events into the run directory.")
    wandb_project: str | None = execution(None, "Log to this Weights & Biases project.")
    profile: list[int] | None = execution(None, "First and last step of a profiler trace.", span(POSITIVE))


@dataclass(frozen=True)
class Config:
    seed: int = recipe(0, "Keys every random draw.", NON_NEGATIVE)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    device: DeviceConfig = field(default_factory=DeviceConfig)
    run: RunConfig = field(default_factory=RunConfig)


@dataclass(frozen=True)
class Setting:
    """One leaf of the schema, under its dotted key."""

    key: str
    type: Any
    kind: str
    help: str
    rule: Rule | None

    def value(self, config: Config) -> Any:
        return reduce(getattr, self.key.split("."), config)


def _walk(section: Any, prefix: str = "") -> Iterator[Setting]:
    for item in fields(section):
        if is_dataclass(item.type):
            yield from _walk(item.type, f"{prefix}{item.name}.")
        else:
            yield Setting(prefix + item.name, item.type, **item.metadata)


SETTINGS = {setting.key: setting for setting in _walk(Config)}


def flatten(config: Config, kind: str | None = None) -> dict[str, Any]:
    """Dotted key to value, for all settings or those of one kind."""
    return {key: s.value(config) for key, s in SETTINGS.items() if kind in (None, s.kind)}
