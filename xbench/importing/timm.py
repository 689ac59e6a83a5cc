"""The flags of timm's train.py, today and on its bits_and_tpu branch."""

from argparse import Namespace
from pathlib import PurePosixPath

from xbench.errors import UserError
from xbench.importing import timm_parts
from xbench.importing.draft import Draft, set_batch, set_device, set_fp16
from xbench.importing.flags import Flag, choice, harmless, keyword, refused, with_defaults

_FOLDERS_FIX = "remove it: data.root reads class folders and WebDataset shards, and `xbench pack` converts Parquet"

# Flags of older versions are here too, because their args.yaml files hold them.
FLAGS = (
    *timm_parts.FLAGS,
    Flag("--config -c", str),
    Flag("--data-dir --data", str, None, "data.root"),
    refused("--dataset -d", str, "folder", "torch/folder", "torch/image_folder", "wds/", fix=_FOLDERS_FIX),
    Flag("--train-split", str, None, "data.train_split"),
    Flag("--val-split", str, "validation"),
    Flag("--class-map", str, None, "data.class_map"),
    refused("--input-img-mode", str, "RGB"),
    Flag("--pretrained", bool, False),
    Flag("--pretrained-path", str),
    Flag("--initial-checkpoint", str),
    Flag("--num-classes", int, None, "model.num_classes"),
    Flag("--gp", str, None, "model.args.global_pool"),
    Flag("--bn-momentum", float, None, "model.args.bn_momentum"),
    Flag("--bn-eps", float, None, "model.args.bn_eps"),
    Flag("--model-kwargs", keyword, (), nargs="*"),
    Flag("--sync-bn", bool, False),
    Flag("--img-size", int),
    Flag("--input-size", int, nargs=3),
    refused("--in-chans", int, 3, fix="every image is read as RGB, so remove it"),
    Flag("--crop-pct", float, None, "data.crop_pct"),
    Flag("--mean", float, nargs="+"),
    Flag("--std", float, nargs="+"),
    Flag("--interpolation", str, None, "data.interpolation"),
    refused("--head-init-scale", float, 1.0),
    refused("--head-init-bias", float),
    refused("--drop-block", float, 0.0),
    refused("--drop-connect", float, 0.0, fix="use --drop-path"),
    refused("--bn-tf", bool, fix="use --bn-momentum 0.01 --bn-eps 0.001"),
    refused("--split-bn", bool),
    Flag("--grad-accum-steps", int, 1),
    Flag("--amp --apex-amp --native-amp", bool, False),
    choice("--amp-dtype", "float16", "bfloat16"),
    choice("--model-dtype", "float32", "bfloat16"),
    Flag("--force-cpu", bool, False),
    choice("--clip-mode", "norm"),
    Flag("--layer-decay", float, None, "optim.layer_decay"),
    refused("--layer-decay-min-scale", float, 0.0),
    refused("--layer-decay-no-opt-scale", float),
    Flag("--opt-kwargs", keyword, (), nargs="*"),
    Flag("--lr-base", float, 0.1),
    Flag("--lr-base-size", int, 256),
    Flag("--lr-base-scale", str, ""),
    Flag("--sched-on-updates", bool, False),
    Flag("--warmup-prefix", bool, False),
    Flag("--cooldown-epochs", int, 0),
    refused("--lr-cycle-mul", float, 1.0),
    refused("--lr-cycle-limit", int, 1),
    refused("--lr-k-decay", float, 1.0),
    refused("--epoch-repeats", float, 0.0, fix="raise --epochs instead"),
    Flag("--no-aug", bool, False),
    refused("--train-crop-mode", str, "rrc"),
    Flag("--scale", float, None, "augment.crop_scale", nargs="+"),
    Flag("--ratio", float, None, "augment.crop_ratio", nargs="+"),
    Flag("--hflip", float, 0.5, "augment.hflip"),
    Flag("--vflip", float, 0.0, "augment.vflip"),
    refused("--color-jitter-prob", float, 1.0),
    refused("--grayscale-prob", float, 0.0),
    refused("--gaussian-blur-prob", float, 0.0),
    Flag("--aug-repeats", float, 0.0),
    refused("--aug-splits", int, 0),
    refused("--resplit", bool),
    refused("--jsd-loss --jsd", bool),
    Flag("--bce-sum", bool, False),
    Flag("--bce-target-thresh", float),
    refused("--bce-pos-weight", float),
    Flag("--mixup-off-epoch", int, 0),
    Flag("--model-ema-warmup", bool, False),
    refused("--tta", int, 0, 1),
    refused("--naflex-loader", bool),
    refused("--kd-model-name", str, fix="use distill.kind and distill.teacher, which follow DeiT's formulas"),
    Flag("--output", str, ""),
    Flag("--experiment", str, ""),
    Flag("--workers -j", int),
    Flag("--log-interval", int, None, "run.log_every"),
    Flag("--val-interval", int, None, "train.eval_every"),
    Flag("--recovery-interval", int, 0),
    Flag("--checkpoint-hist", int, None, "run.keep_checkpoints"),
    Flag("--grad-checkpointing", bool, False, "train.grad_checkpointing"),
    Flag("--torchcompile", str, nargs="?"),
    Flag("--log-wandb", bool, False),
    Flag("--wandb-project", str),
    Flag("--validation-batch-size -vb", int, harmless=True),
    *harmless(
        "--train-num-samples --val-num-samples --input-key --target-key --validation-batch-size-multiplier --fuser "
        "--torchcompile-mode --amp-impl --dist-bn --lr-cycle-decay --worker-seeding --eval-metric --wandb-resume-id "
        "--naflex-max-seq-len --naflex-loss-scale --kd-distill-type --kd-loss-type --kd-temperature "
        "--kd-student-feature-dim --kd-teacher-feature-dim --kd-token-distill-type --distill-loss-weight "
        "--task-loss-weight"
    ),
    *harmless(
        "--decay-milestones --device-modules --wandb-tags --naflex-train-seq-lens --naflex-patch-sizes "
        "--naflex-patch-size-probs",
        nargs="+",
    ),
    *harmless(
        "--dataset-download --dataset-trust-remote-code --no-resume-opt --channels-last --fast-norm --torchscript "
        "--aot-autograd --no-ddp-bb --synchronize-step --save-images --no-prefetcher --use-multi-epochs-loader",
        bool,
    ),
)

# The defaults in which the branch's train.py departs from today's.
BITS_FLAGS = with_defaults(
    FLAGS,
    batch_size=256,
    weight_decay=1e-4,
    warmup_lr=1e-4,
    min_lr=1e-5,
    decay_epochs=100.0,
    cooldown_epochs=10,
    color_jitter=None,
)


# Without --lr, an optimiser whose name contains one of these has its LR scaled by the square root of the batch.
# The two scripts differ here: the branch scales Adagrad, Adadelta and Adafactor linearly.
_SQRT_SCALED = ("ada", "lamb")
_SQRT_SCALED_ON_BITS = ("adam", "lamb", "adabelief")


def translate(draft: Draft, args: Namespace) -> None:
    """Today's script, which runs on XLA only under launch_xla.py."""
    _set_learning_rate(draft, args, _SQRT_SCALED)
    _translate_shared(draft, args, xla=bool(draft.launch.xla))


def translate_bits(draft: Draft, args: Namespace) -> None:
    """The bits_and_tpu branch, which is taken to have run on a TPU unless the command says otherwise."""
    _set_learning_rate(draft, args, _SQRT_SCALED_ON_BITS)
    _translate_shared(draft, args, xla=draft.launch.xla is not False and not args.force_cpu)


def _translate_shared(draft: Draft, args: Namespace, xla: bool) -> None:
    _set_model(draft, args)
    _set_data(draft, args)
    set_batch(draft, args.batch_size, max(1, args.grad_accum_steps), args.sync_bn)
    timm_parts.set_optimiser(draft, args)
    draft.values |= {f"optim.args.{name}": value for name, value in args.opt_kwargs}
    _set_schedule(draft, args)
    _set_augmentation(draft, args)
    _set_loss_and_ema(draft, args)
    _set_precision(draft, args, xla)
    _set_execution(draft, args, xla)


def _set_model(draft: Draft, args: Namespace) -> None:
    checkpoint = args.initial_checkpoint or (args.pretrained and args.pretrained_path) or None
    draft.values |= {
        "model.name": args.model,
        "model.checkpoint": checkpoint,
        "model.pretrained": args.pretrained and not checkpoint,
        **{f"model.args.{name}": value for name, value in args.model_kwargs},
    }


def _set_data(draft: Draft, args: Namespace) -> None:
    size = args.input_size
    if size and size != [3, size[1], size[1]]:
        raise UserError(
            f"xbench trains only on square RGB images, and --input-size {' '.join(map(str, size))} is not one; "
            "use a size such as 3 224 224"
        )
    draft.values["data.image_size"] = size[1] if size else args.img_size
    draft.values["data.val_split"] = None if args.val_split == "validation" else args.val_split
    for key, channels in (("data.mean", args.mean), ("data.std", args.std)):
        draft.values[key] = channels * 3 if channels and len(channels) == 1 else channels
    if args.crop_pct is None:
        draft.notes.append("as in timm, the evaluation crop and any other unset data key are the model's own")


def _set_learning_rate(draft: Draft, args: Namespace, sqrt_scaled: tuple[str, ...]) -> None:
    if args.lr:
        draft.values["optim.lr"] = args.lr
        return
    rule = args.lr_base_scale or ("sqrt" if any(part in args.opt for part in sqrt_scaled) else "linear")
    if rule not in ("linear", "sqrt"):
        raise UserError(f"--lr-base-scale must be linear or sqrt, not {rule!r}")
    draft.values |= {"optim.lr": args.lr_base, "optim.lr_reference_batch": args.lr_base_size, "optim.lr_scaling": rule}


def _set_schedule(draft: Draft, args: Namespace) -> None:
    timm_parts.set_schedule(draft, args)
    cooldown = args.cooldown_epochs if args.sched == "cosine" else 0
    prefix = args.warmup_epochs if args.warmup_prefix else 0
    draft.values |= {
        "train.epochs": prefix + args.epochs + cooldown,
        "schedule.cooldown_epochs": cooldown,
        "schedule.warmup_prefix": bool(prefix),
        "schedule.per": "step" if args.sched_on_updates else "epoch",
    }
    added = [f"{count} {what}" for count, what in ((prefix, "warm-up"), (cooldown, "cooldown")) if count]
    if added:
        draft.notes.append(f"train.epochs includes the {' and '.join(added)} epochs that timm adds to --epochs")


def _set_augmentation(draft: Draft, args: Namespace) -> None:
    if args.aug_repeats % 1:
        raise UserError(
            f"xbench repeats an image a whole number of times, so --aug-repeats cannot be {args.aug_repeats}"
        )
    draft.values["augment.repeats"] = int(args.aug_repeats) or 1
    timm_parts.set_mixing(draft, args)
    if args.mixup or args.cutmix:
        draft.values["augment.mix_off_epoch"] = args.mixup_off_epoch or None
    if not args.no_aug:
        timm_parts.set_augmentation(draft, args)
        return
    draft.values |= {  # a square of the whole area fits only as the centre crop
        "augment.crop_scale": [1.0, 1.0],
        "augment.crop_ratio": [1.0, 1.0],
        "augment.hflip": 0.0,
        "augment.vflip": 0.0,
        "augment.interpolation": args.interpolation or "bicubic",
    }
    draft.notes.append("--no-aug became a centre crop; timm resamples it as the model does for evaluation")


def _set_loss_and_ema(draft: Draft, args: Namespace) -> None:
    if args.bce_loss and (args.mixup or args.cutmix or args.smoothing):
        draft.values |= {"train.loss": "bce", "train.bce_threshold": args.bce_target_thresh}
        draft.values["train.bce_sum"] = args.bce_sum
    elif args.bce_loss:
        draft.notes.append("with no mixing or smoothing timm ignores --bce-loss; train.loss=bce turns it on")
    timm_parts.set_ema(draft, args)
    if args.model_ema and args.model_ema_warmup:
        draft.values["train.ema_warmup"] = True
        draft.notes.append("the EMA warms up as step / (step + 9), where timm's follows 1 - (1 + step) ^ (-2/3)")


def _set_precision(draft: Draft, args: Namespace, xla: bool) -> None:
    if args.model_dtype == "bfloat16" or (xla and draft.launch.pure_bf16):
        draft.values["device.precision"] = "pure_bf16"
    elif args.amp and args.amp_dtype == "bfloat16":
        draft.values["device.precision"] = "amp_bf16"
    elif args.amp:
        set_fp16(draft)
    elif xla:
        draft.values["device.precision"] = "bf16_matmul"
        draft.notes.append("without --amp a TPU still multiplies in bf16, which is device.precision=bf16_matmul")
    else:
        draft.values["device.precision"] = "fp32"


def _set_execution(draft: Draft, args: Namespace, xla: bool) -> None:
    set_device(draft, "cpu" if args.force_cpu else args.device)
    draft.values |= {"device.compile": bool(args.torchcompile), "run.checkpoint_steps": args.recovery_interval or None}
    # On XLA one process feeds all of a host's devices, so a count per device would starve them.
    draft.values["data.workers"] = None if xla and args.workers else args.workers
    if args.log_wandb:
        draft.values["run.wandb_project"] = args.wandb_project or args.experiment or "timm"
    if args.output or args.experiment:
        name = args.experiment or PurePosixPath(args.model).name
        draft.values["run.dir"] = str(PurePosixPath(args.output or "output/train", name))
