"""Every setting: its type, default, allowed values, and whether it may change the result."""

from dataclasses import dataclass
from typing import Any

from xbench.config.settings import (
    BELOW_ONE,
    DIVISOR,
    NAMES,
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    SHARE,
    STRENGTH,
    WEIGHTS,
    Impact,
    Rule,
    between,
    each,
    execution,
    one_of,
    positive_up_to,
    precision,
    recipe,
    section,
    settings_of,
    span,
)

PRECISIONS = ("auto", "fp32", "bf16_matmul", "amp_bf16", "amp_fp16", "pure_bf16")
#: The losses that each built-in task can have, its default first.
TASK_LOSSES = {"classify": ("ce", "bce"), "multilabel": ("bce",), "regress": ("mse", "l1")}
#: What a script can give `fit` in place of settings. `data` is `train_set` and `val_set`.
PARTS = ("model", "data", "loss", "task", "transform")
EVALUATED_PARTS = ("model", "data", "task")
_READS_THE_TABLE = "harmless only if it gives the same images and labels, which the runs' data fingerprints show"
MODEL, LOSS, TRANSFORM = ("model",), ("loss", "task"), ("transform",)


def _never_mixes(config: "Config") -> bool:
    return not (config.augment.mixup or config.augment.cutmix)


def _has_no_teacher(config: "Config") -> bool:
    return config.distill.kind == "none"


@dataclass(frozen=True)
class ModelConfig:
    name: str = recipe(
        "deit_small_patch16_224",
        "A timm model, or `local-dir:FOLDER` for an exported one.",
        impact=Impact(100, "another architecture", "model"),
        replaced_by=MODEL,
    )
    args: dict[str, Any] = recipe(
        {},
        "Arguments for timm's constructor. Changing `model.name` clears inherited ones.",
        impact=Impact(95, "the architecture is built differently", "model arguments"),
        replaced_by=MODEL,
    )
    pretrained: bool = recipe(
        False,
        "Start from timm's published weights.",
        impact=Impact(95, "only one starts from published weights", "pretrained weights"),
        replaced_by=MODEL,
    )
    checkpoint: str | None = recipe(
        None,
        "Start from a run directory, or an xbench, DeiT, timm or torchvision file.",
        impact=Impact(90, "they start from different files", "initial weights"),
        is_path=True,
    )
    checkpoint_ema: bool = recipe(False, "Take the EMA weights of `model.checkpoint`.")
    num_classes: int | None = recipe(
        None, "Outputs of the head. Unset: the data's classes.", POSITIVE, replaced_by=MODEL
    )
    drop_path: float = recipe(
        0.0,
        "Stochastic depth rate of the last block.",
        BELOW_ONE,
        impact=Impact(55, "another strength of regularisation", "drop-path"),
        replaced_by=MODEL,
    )
    drop: float = recipe(0.0, "Dropout before the head (timm's `drop_rate`).", BELOW_ONE, replaced_by=MODEL)
    sincos_positions: bool = recipe(
        False, "Give a ViT fixed 2-D sine-cosine position embeddings, not learned ones.", replaced_by=MODEL
    )
    bn_group: int | None = recipe(
        None,
        "Samples that share BatchNorm statistics. Unset: the divisor of the global batch nearest 32.",
        POSITIVE,
        impact=Impact(46, "statistics over fewer samples are noisier", "BatchNorm group"),
    )
    freeze: Any = recipe(
        None,
        "Weights that do not train: `backbone` for all but the head, or patterns of names such as `[conv1, layer1]`.",
        NAMES,
        impact=Impact(86, "other weights are trained", "frozen weights"),
        added=True,
    )


@dataclass(frozen=True)
class DataConfig:
    root: str | None = execution(
        None,
        "Folder or URL of the images, or `demo` for the bundled ones. Its contents are recipe.",
        per_node=True,
        locates_data=True,
        is_path=True,
    )
    train_split: str = execution("train", "Name of the training split under `data.root`.", locates_data=True)
    val_split: str | None = execution(
        None,
        "Name of the evaluation split, or beside `data.labels` its own table. Unset: `val`, `validation` or `valid`.",
        locates_data=True,
    )
    val_fraction: float | None = recipe(
        None,
        "Share of each class that is held out for evaluation, if the data has no validation split.",
        BELOW_ONE,
        impact=Impact(76, "other images are trained on and scored", "hold-out"),
        added=True,
    )
    labels: str | None = execution(
        None,
        "A table of images and their labels: CSV, TSV, JSON Lines or Parquet. Its contents are recipe.",
        per_node=True,
        locates_data=True,
        caveat=_READS_THE_TABLE,
        is_path=True,
    )
    image_column: str | None = execution(
        None,
        "The table's column of file names. Unset: found by its header or its contents.",
        locates_data=True,
        caveat=_READS_THE_TABLE,
    )
    label_column: Any = execution(
        None,
        "The table's column of labels, or a list of columns. Unset: found if plain.",
        NAMES,
        locates_data=True,
        caveat=_READS_THE_TABLE,
    )
    split_column: str | None = execution(
        None,
        "The table's column that names each image's split. Unset: `split`, if it has one.",
        locates_data=True,
        caveat=_READS_THE_TABLE,
    )
    label_separator: str | None = execution(
        None,
        "What parts several labels in one cell. Unset: found if plain.",
        locates_data=True,
        caveat=_READS_THE_TABLE,
    )
    class_map: str | None = execution(
        None, "Text file of class names, one a line, in label order.", per_node=True, locates_data=True, is_path=True
    )
    image_size: int | None = recipe(
        None,
        "Side of the training crop. Unset: the model's.",
        between(1, 4096),
        impact=Impact(78, "resolution changes accuracy and cost", "training size"),
    )
    eval_size: int | None = recipe(
        None,
        "Side of the evaluation crop. Unset: `data.image_size`.",
        between(1, 4096),
        impact=Impact(66, "the same weights score differently at another size", "evaluation size"),
    )
    crop_pct: float | None = recipe(
        None,
        "Share that the evaluation crop keeps. Unset: the model's.",
        between(0.1, 2),
        impact=Impact(40, "moves the score by tenths of a point; the weights are the same", "evaluation crop"),
    )
    crop_mode: str | None = recipe(
        None,
        "How evaluation fits an image to the square. Unset: the model's.",
        one_of("center", "squash", "border"),
        impact=Impact(40, "moves the score; the weights are the same", "evaluation fit"),
    )
    interpolation: str | None = recipe(
        None,
        "Evaluation resampling. Unset: the model's.",
        one_of("bicubic", "bilinear", "nearest", "lanczos"),
        impact=Impact(35, "moves the score slightly; the weights are the same", "evaluation resampling"),
    )
    mean: list[float] | None = recipe(None, "RGB mean. Unset: the model's.", each(3, PROBABILITY))
    std: list[float] | None = recipe(None, "RGB deviation. Unset: the model's.", each(3, DIVISOR))
    apply_exif: bool = recipe(True, "Turn images upright by their EXIF orientation, as viewers do. timm does not.")
    max_side: int | None = recipe(
        None,
        "An image whose shorter side is longer than this is first reduced to it.",
        between(8, 16384),
        impact=Impact(30, "large images lose detail before they are cropped", "reduction of large images"),
        added=True,
    )
    workers: int | None = execution(
        None,
        "Loader processes per training process; 0 loads in line. Unset: from the cores.",
        between(0, 512),
        per_node=True,
    )
    prefetch: int = execution(2, "Batches prepared ahead.", between(1, 64), per_node=True)
    cache_dir: str | None = execution(
        None, "For indexes, downloads and decoded images. Unset: `~/.cache/xbench`.", per_node=True, is_path=True
    )
    cache_decoded_gb: float = execution(
        0.0, "Room in `data.cache_dir` for decoded images; 0 keeps none.", between(0, 1e6), per_node=True
    )
    max_pixels: int = execution(
        100_000_000,
        "A larger image counts as unreadable. A run does not resume with a limit that would change its batches.",
        POSITIVE,
        caveat="harmless unless an image lies between the two limits; a run's unreadable.jsonl would name it",
    )
    max_unreadable: int = execution(
        10, "With more unreadable training files than this, the run saves and stops.", NON_NEGATIVE
    )


@dataclass(frozen=True)
class AugmentConfig:
    crop_scale: list[float] = recipe(
        [0.08, 1.0], "Share of the area that the random crop keeps.", span(SHARE), replaced_by=TRANSFORM
    )
    crop_ratio: list[float] = recipe(
        [3 / 4, 4 / 3], "Aspect ratio of the random crop.", span(DIVISOR), replaced_by=TRANSFORM
    )
    interpolation: str = recipe(
        "bicubic", "Training resampling.", one_of("bicubic", "bilinear", "random"), replaced_by=TRANSFORM
    )
    hflip: float = recipe(0.5, "Chance of a horizontal flip.", PROBABILITY, replaced_by=TRANSFORM)
    vflip: float = recipe(0.0, "Chance of a vertical flip.", PROBABILITY, replaced_by=TRANSFORM)
    policy: str | None = recipe(
        None,
        "A timm RandAugment string such as `rand-m9-mstd0.5-inc1`, or `3a` (DeiT III).",
        impact=Impact(65, "other operations or strengths are applied", "augmentation policy"),
        replaced_by=TRANSFORM,
    )
    color_jitter: float = recipe(
        0.0,
        "Brightness, contrast and saturation jitter. As in timm, RandAugment turns it off.",
        between(0, 100).narrowed_from(NON_NEGATIVE),
        idle=lambda c: not allows_jitter(c.augment.policy),
        replaced_by=TRANSFORM,
    )
    erase_prob: float = recipe(0.0, "Chance of random erasing.", PROBABILITY, replaced_by=TRANSFORM)
    erase_mode: str = recipe(
        "pixel",
        "Fill of the erased box.",
        one_of("pixel", "rand", "const"),
        idle=lambda c: not c.augment.erase_prob,
        replaced_by=TRANSFORM,
    )
    erase_count: int = recipe(
        1,
        "Most boxes erased in one image.",
        between(1, 16),
        idle=lambda c: not c.augment.erase_prob,
        replaced_by=TRANSFORM,
    )
    mixup: float = recipe(0.0, "Mixup's alpha; 0 is off.", STRENGTH)
    cutmix: float = recipe(0.0, "CutMix's alpha; 0 is off.", STRENGTH)
    mix_prob: float = recipe(1.0, "Chance that a draw mixes at all.", PROBABILITY, idle=_never_mixes)
    mix_switch_prob: float = recipe(
        0.5,
        "Chance of CutMix when both are on.",
        PROBABILITY,
        idle=lambda c: not (c.augment.mixup and c.augment.cutmix),
    )
    mix_group: int = recipe(
        128,
        "Samples of the global batch that share one mixing draw.",
        POSITIVE,
        impact=Impact(15, "each sample's distribution is the same", "samples that share a mixup draw"),
        idle=_never_mixes,
    )
    mix_off_epoch: int | None = recipe(
        None, "No mixing from this epoch (counted from 0) on.", NON_NEGATIVE, idle=_never_mixes
    )
    label_smoothing: float = recipe(
        0.0, "Target mass spread evenly over the classes.", BELOW_ONE, idle=lambda c: c.train.task == "regress"
    )
    repeats: int = recipe(
        1,
        "Repeated augmentation: views of each drawn image.",
        between(1, 64),
        impact=Impact(60, "an epoch covers another number of distinct images", "repeated augmentation"),
    )


def allows_jitter(policy: str | None) -> bool:
    """timm's rule: a policy turns colour jitter off, unless it is or holds 3-Augment."""
    return not policy or "3a" in policy


@dataclass(frozen=True)
class TrainConfig:
    task: str = recipe(
        "classify",
        "One class an image, any number of classes, or numbers. Changing it resets `train.loss` to the task's own.",
        one_of(*TASK_LOSSES),
        impact=Impact(100, "they learn different things", "task"),
        added=True,
    )
    global_batch: int = recipe(
        256,
        "Samples per optimiser step, over all devices and passes.",
        between(1, 2**20),
        impact=Impact(70, "fewer, larger steps; LR scaling makes up for it only roughly", "global batch"),
    )
    micro_batch: int | None = execution(None, "Most samples per device per pass. Unset: no limit.", POSITIVE)
    epochs: int = recipe(
        100,
        "Length of the schedule. An epoch is `images // global_batch` steps.",
        positive_up_to(1e9).narrowed_from(POSITIVE),
        impact=Impact(80, "longer training is usually more accurate", "epochs"),
    )
    stop_at_step: int | None = execution(None, "Checkpoint and stop here; the schedule is unchanged.", POSITIVE)
    loss: str = recipe(
        "ce",
        "Cross-entropy, or binary cross-entropy per class; for `regress`, squared or absolute error.",
        one_of("ce", "bce", "mse", "l1"),
        impact=Impact(75, "the two losses have other scales, and want other LRs", "loss"),
        replaced_by=LOSS,
    )
    bce_threshold: float | None = recipe(
        None, "With `bce`, targets above this become 1 and the rest 0.", BELOW_ONE, replaced_by=LOSS
    )
    bce_sum: bool = recipe(False, "With `bce`, sum over the classes instead of averaging.", replaced_by=LOSS)
    class_weights: Any = recipe(
        None,
        "Weight of each class in the loss. `balanced` is images / (classes x images of the class).",
        WEIGHTS,
        replaced_by=LOSS,
        added=True,
    )
    pos_weight: Any = recipe(
        None,
        "With `bce`, weight of a class's positives. `balanced` is its negatives / its positives.",
        WEIGHTS,
        replaced_by=LOSS,
        added=True,
    )
    sampling: str = recipe(
        "shuffle",
        "An epoch draws each image once, or each class equally often.",
        one_of("shuffle", "balanced"),
        impact=Impact(72, "rare classes are seen more often in one", "sampling"),
        added=True,
    )
    ema_decay: float | None = recipe(
        None,
        "Decay of the weight average. Unset: no EMA.",
        BELOW_ONE,
        impact=Impact(10, "changes the averaged weights only, never the trained ones", "EMA decay"),
    )
    ema_warmup: bool = recipe(
        True,
        "Cap the EMA decay at `step / (step + 9)`, so that it forgets the start.",
        impact=Impact(9, "changes the averaged weights only, never the trained ones", "EMA warm-up"),
        idle=lambda c: not c.train.ema_decay,
    )
    eval_every: int = execution(1, "Epochs between evaluations; 0 evaluates only at the end.", NON_NEGATIVE)
    best_by: str | None = execution(None, "The metric that picks the best checkpoint. Unset: the task's first.")
    grad_checkpointing: bool = execution(False, "Recompute activations to save memory.")


@dataclass(frozen=True)
class OptimConfig:
    name: str = recipe(
        "adamw",
        "A timm optimiser, perhaps after `lookahead_`. As in timm, `sgd` is Nesterov and `momentum` is not.",
        impact=Impact(88, "the same LR means another step size in each", "optimiser"),
    )
    lr: float = recipe(
        1e-3, "Peak learning rate at the reference batch.", positive_up_to(1e6).narrowed_from(POSITIVE), folded=True
    )
    lr_reference_batch: int | None = recipe(None, "The global batch at which `optim.lr` holds.", POSITIVE, folded=True)
    lr_scaling: str = recipe(
        "none", "How the LR follows the global batch.", one_of("linear", "sqrt", "none"), folded=True
    )
    scale_warmup_and_min_lr: bool = recipe(
        False, "Scale `schedule.warmup_lr` and `schedule.min_lr` like the peak.", folded=True
    )
    scale_adam: bool = recipe(
        False, "For a batch ratio k, use betas `1 - k(1 - beta)` and `eps / sqrt(k)`.", folded=True
    )
    scale_ema: bool = recipe(False, "For a batch ratio k, raise the EMA decay to the power k.", folded=True)
    weight_decay: float = recipe(
        0.05, "Weight decay.", STRENGTH, impact=Impact(68, "another strength of regularisation", "weight decay")
    )
    decay_all: bool = recipe(
        False, "Also decay biases, norms, tokens and position embeddings.", idle=lambda c: not c.optim.weight_decay
    )
    betas: list[float] | None = recipe(None, "Adam's or LAMB's betas. Unset: the optimiser's.", each(2, BELOW_ONE))
    eps: float | None = recipe(
        None, "Adam's or LAMB's eps. Unset: the optimiser's.", between(1e-37, 1e6).narrowed_from(POSITIVE)
    )
    momentum: float = recipe(0.9, "Momentum, for the optimisers that have it.", BELOW_ONE)
    clip_norm: float | None = recipe(
        None,
        "Clip the norm of the whole batch's gradient.",
        POSITIVE,
        impact=Impact(48, "large steps are limited differently", "gradient clipping"),
    )
    layer_decay: float | None = recipe(None, "Each layer's LR is this times that of the next.", SHARE)
    args: dict[str, Any] = recipe({}, "More arguments for the optimiser. Changing `optim.name` clears inherited ones.")


@dataclass(frozen=True)
class ScheduleConfig:
    name: str = recipe(
        "cosine",
        "Shape after the warm-up.",
        one_of("cosine", "step", "constant"),
        impact=Impact(60, "the LR decays along another curve", "schedule"),
    )
    per: str = recipe(
        "step",
        "How often the LR changes.",
        one_of("step", "epoch"),
        impact=Impact(22, "a staircase against a smooth curve; matters in short runs", "LR updates"),
    )
    warmup_epochs: float = recipe(
        0.0, "Length of the linear warm-up.", between(0, 1e9).narrowed_from(NON_NEGATIVE), folded=True
    )
    warmup_steps: int | None = recipe(
        None, "The same in steps; overrides `schedule.warmup_epochs`.", NON_NEGATIVE, folded=True
    )
    warmup_lr: float = recipe(
        1e-6, "LR at the start of the warm-up.", STRENGTH, impact=Impact(18, "only the warm-up differs", "first LR")
    )
    warmup_prefix: bool = recipe(False, "Start the decay's clock after the warm-up, not at step 0 as timm does.")
    min_lr: float = recipe(
        0.0,
        "LR at the end of the cosine.",
        STRENGTH,
        impact=Impact(22, "only the last epochs differ", "minimum LR"),
        idle=lambda c: c.schedule.name != "cosine" and not c.schedule.cooldown_epochs,
    )
    cooldown_epochs: int = recipe(0, "The last epochs of `train.epochs`, held at `schedule.min_lr`.", NON_NEGATIVE)
    decay_epochs: float = recipe(
        30.0,
        "For `step`: epochs between drops.",
        between(0.001, 1e18).narrowed_from(POSITIVE),
        idle=lambda c: c.schedule.name != "step",
    )
    decay_rate: float = recipe(0.1, "For `step`: factor of each drop.", SHARE, idle=lambda c: c.schedule.name != "step")
    lag_epochs: int = recipe(
        0,
        "Run the schedule this many epochs late; DeiT's script is 1 late.",
        NON_NEGATIVE,
        impact=Impact(25, "one schedule runs late, which matters little in a long run", "schedule lag"),
    )


@dataclass(frozen=True)
class DistillConfig:
    kind: str = recipe(
        "none",
        "Learn the teacher's label or its distribution.",
        one_of("none", "hard", "soft"),
        impact=Impact(85, "a teacher is typically worth a point or more", "distillation"),
    )
    teacher: str | None = recipe(
        None, "The teacher's timm name, or `local-dir:FOLDER` for an exported one.", idle=_has_no_teacher
    )
    teacher_args: dict[str, Any] = recipe({}, "Arguments for the teacher's constructor.", idle=_has_no_teacher)
    teacher_checkpoint: str | None = recipe(
        None, "The teacher's weights. Unset: timm's published ones.", idle=_has_no_teacher, is_path=True
    )
    alpha: float = recipe(0.5, "Weight of the teacher's loss.", PROBABILITY, idle=_has_no_teacher)
    tau: float = recipe(1.0, "Temperature of `soft`.", DIVISOR, idle=lambda c: c.distill.kind != "soft")


@dataclass(frozen=True)
class DeviceConfig:
    backend: str = execution(
        "auto",
        "`cpu`, `cuda`, `xla`, or the name of a backend of your own. "
        "`auto` is XLA under `launch_xla.py` or with `PJRT_DEVICE=TPU`, else CUDA if there is a GPU, else the CPU.",
    )
    precision: str = precision("auto", "The arithmetic.", one_of(*PRECISIONS))
    exact: bool = execution(False, "The same bits for any process count.")
    exact_batch: int | None = execution(
        None, "Samples per pass in exact mode. Unset: an eighth of the global batch, at most 32.", POSITIVE
    )
    threads: int | None = execution(
        None,
        "CPU threads for arithmetic. Unset: torch's, or 1 in exact mode.",
        between(1, 1024).narrowed_from(POSITIVE),
    )
    compile: bool = execution(False, "Use `torch.compile`. XLA always compiles.")
    replay: bool = execution(True, "On XLA, trace the step and evaluation once and replay them, where that is sound.")
    channels_last: bool | None = execution(
        None, "Keep images and convolutions channels-last on CUDA. Unset: on, except for a module of your own."
    )
    timeout_minutes: float = execution(
        30.0, "How long a process waits for a silent one. It is kept within 0.01 to 1e6.", POSITIVE
    )


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = execution(
        None, "The run directory; an existing run is resumed. Unset: a new one in `runs/`.", per_node=True, is_path=True
    )
    log_every: int = execution(20, "Steps between reads from the device. Every step is still logged.", POSITIVE)
    checkpoint_steps: int | None = execution(None, "Steps between checkpoints.", POSITIVE)
    checkpoint_minutes: float | None = execution(15.0, "Minutes between checkpoints.", POSITIVE)
    keep_checkpoints: int = execution(3, "How many of the latest checkpoints to keep, beside the best.", POSITIVE)
    retry_seconds: float = execution(
        120.0, "How long a failed read or write is tried again before the run saves and stops.", NON_NEGATIVE
    )
    tensorboard: bool = execution(False, "Write TensorBoard events into the run directory.")
    wandb_project: str | None = execution(None, "Log to this Weights & Biases project.")
    profile: list[int] | None = execution(None, "First and last step of a profiler trace.", span(POSITIVE))
    own_parts: list[str] = execution(
        [],
        "What the run's script gave `fit`. A stored config lists them, and trains only when given them again.",
        Rule(f"a list of {', '.join(PARTS)}", lambda v: set(v) <= set(PARTS)),
    )
    accept_changed_parts: bool = execution(
        False, "Resume although your own model, loss, task or transform has changed. The run records it."
    )


@dataclass(frozen=True)
class Config:
    seed: int = recipe(
        0,
        "Keys every random draw.",
        NON_NEGATIVE,
        impact=Impact(12, "noise: `xbench stats` over several seeds says how much"),
    )
    model: ModelConfig = section(ModelConfig, Impact(58, "the model is built or regularised differently"))
    data: DataConfig = section(DataConfig, Impact(52, "the model is fed other values"))
    augment: AugmentConfig = section(AugmentConfig, Impact(50, "the training images or targets differ"))
    train: TrainConfig = section(TrainConfig, Impact(50, "the loss differs"))
    optim: OptimConfig = section(OptimConfig, Impact(45, "the updates differ"))
    schedule: ScheduleConfig = section(ScheduleConfig, Impact(42, "the LR follows another curve"))
    distill: DistillConfig = section(DistillConfig, Impact(60, "the teacher's signal differs"))
    device: DeviceConfig = section(DeviceConfig)
    run: RunConfig = section(RunConfig)


class ResolvedData(DataConfig):
    """`data.*` after `resolve`. This type and the next exist for the type checker alone."""

    image_size: int
    eval_size: int
    crop_pct: float
    crop_mode: str
    interpolation: str
    mean: list[float]
    std: list[float]


class ResolvedConfig(Config):
    data: ResolvedData


SETTINGS = {setting.key: setting for setting in settings_of(Config)}


def label_smoothing(config: Config) -> float:
    """The smoothing that the targets really get."""
    return config.augment.label_smoothing if SETTINGS["augment.label_smoothing"].acts_in(config) else 0.0


def flatten(config: Config, kind: str | None = None) -> dict[str, Any]:
    """Dotted key to value, for all settings or those of one kind."""
    return {key: s.value(config) for key, s in SETTINGS.items() if kind in (None, s.kind)}
