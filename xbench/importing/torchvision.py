"""The flags of references/classification/train.py in pytorch/vision."""

import math
from argparse import Namespace
from typing import Any

from xbench.errors import UserError
from xbench.importing.draft import IMAGENET_NORMALISATION, Draft, set_batch, set_device, set_fp16
from xbench.importing.flags import Flag, choice, harmless, refused
from xbench.importing.timm_parts import RESUME_FIX

_RESNETS = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d", "wide_resnet50_2", "wide_resnet101_2"),
)

# The models that timm has with the same layers, and the keys that make timm's behave like torchvision's.
MODELS: dict[str, dict[str, Any]] = {
    **{name: {"model.name": name, "model.args.zero_init_last": False} for name in _RESNETS},
    **{f"densenet{depth}": {"model.name": f"densenet{depth}"} for depth in (121, 161, 169, 201)},
    "mobilenet_v2": {"model.name": "mobilenetv2_100", "model.drop": 0.2},
}

_OPTIMISERS: dict[str, dict[str, Any]] = {
    "sgd": {"optim.name": "momentum"},
    "sgd_nesterov": {"optim.name": "sgd"},
    "rmsprop": {"optim.name": "rmsprop", "optim.eps": 0.0316},
    "adamw": {"optim.name": "adamw", "optim.betas": [0.9, 0.999], "optim.eps": 1e-8},
}

_WEIGHT_TAGS = {"IMAGENET1K_V1": "tv_in1k", "IMAGENET1K_V2": "tv2_in1k"}

FLAGS = (
    Flag("--data-path", str, None, "data.root"),
    Flag("--output-dir", str, None, "run.dir"),
    Flag("--workers -j", int, None, "data.workers"),
    Flag("--print-freq", int, None, "run.log_every"),
    Flag("--model", str, "resnet18"),
    Flag("--weights", str),
    Flag("--device", str, "cuda"),
    Flag("--amp", bool, False),
    Flag("--batch-size -b", int, 32),
    Flag("--sync-bn", bool, False),
    Flag("--epochs", int, 90, "train.epochs"),
    choice("--opt", *_OPTIMISERS),
    Flag("--lr", float, 0.1, "optim.lr"),
    Flag("--momentum", float, 0.9),
    Flag("--weight-decay --wd", float, 1e-4, "optim.weight_decay"),
    Flag("--norm-weight-decay", float),
    Flag("--bias-weight-decay", float),
    Flag("--clip-grad-norm", float, None, "optim.clip_norm"),
    choice("--lr-scheduler", "steplr", "cosineannealinglr", "exponentiallr"),
    Flag("--lr-step-size", int, 30),
    Flag("--lr-gamma", float, 0.1),
    Flag("--lr-min", float, 0.0),
    Flag("--lr-warmup-epochs", int, 0),
    Flag("--lr-warmup-method", str, "constant"),
    Flag("--lr-warmup-decay", float, 0.01),
    Flag("--label-smoothing", float, 0.0, "augment.label_smoothing"),
    Flag("--mixup-alpha", float, 0.0, "augment.mixup"),
    Flag("--cutmix-alpha", float, 0.0, "augment.cutmix"),
    Flag("--random-erase", float, 0.0, "augment.erase_prob"),
    Flag("--ra-sampler", bool, False),
    Flag("--ra-reps", int, 3),
    choice("--interpolation", "bilinear", "bicubic", key="augment.interpolation"),
    Flag("--train-crop-size", int, 224, "data.image_size"),
    Flag("--val-crop-size", int, 224, "data.eval_size"),
    Flag("--val-resize-size", int, 256),
    Flag("--model-ema", bool, False),
    Flag("--model-ema-steps", int, 32),
    Flag("--model-ema-decay", float, 0.99998),
    refused("--auto-augment", str, fix="remove it; augment.policy=rand-m9-n2 is timm's RandAugment, which differs"),
    refused("--resume", str, fix=RESUME_FIX),
    refused("--start-epoch", int, 0, fix=RESUME_FIX),
    refused("--test-only", bool, fix="use `xbench eval`"),
    *harmless("--transformer-embedding-decay --ra-magnitude --augmix-severity --world-size --dist-url --backend"),
    *harmless("--cache-dataset --use-deterministic-algorithms --use-v2", bool),
)


def translate(draft: Draft, args: Namespace) -> None:
    _set_model(draft, args)
    _set_data(draft, args)
    set_batch(draft, args.batch_size, sync_bn=args.sync_bn)
    set_device(draft, args.device)
    _set_optimiser(draft, args)
    _set_schedule(draft, args)
    if args.model_ema:
        _set_ema(draft, args)
    if args.amp:
        set_fp16(draft)
    else:
        draft.values["device.precision"] = "fp32"


def _set_model(draft: Draft, args: Namespace) -> None:
    if args.model not in MODELS:
        raise UserError(
            f"xbench trains timm's models, and knows none with the same layers as torchvision's {args.model}. "
            f"Give --model one of {', '.join(MODELS)}. "
            "To train another timm model with these flags, replace --model with model.name=NAME model.args={}"
        )
    draft.values |= MODELS[args.model]
    if args.model == "mobilenet_v2":
        draft.notes.append("timm's MobileNetV2 draws larger initial weights for the depthwise convolutions and head")
    if args.weights:
        tag = _WEIGHT_TAGS.get(args.weights.rpartition(".")[2])
        if not tag or args.model == "mobilenet_v2":
            raise UserError(
                f"xbench loads timm's copies of torchvision's weights, and knows none for {args.model} with "
                f"--weights {args.weights}; remove the flag, and give the file as model.checkpoint=FILE"
            )
        draft.values |= {"model.name": f"{args.model}.{tag}", "model.pretrained": True}


def _set_data(draft: Draft, args: Namespace) -> None:
    crop_pct = args.val_crop_size / args.val_resize_size
    if math.floor(args.val_crop_size / crop_pct) < args.val_resize_size:  # the size comes back by rounding down
        crop_pct = math.nextafter(crop_pct, 0)
    draft.values |= {
        "data.val_split": "val",
        "data.crop_pct": crop_pct,
        "data.interpolation": args.interpolation,
        "augment.repeats": args.ra_reps if args.ra_sampler else 1,
        **IMAGENET_NORMALISATION,
    }
    if args.random_erase:
        draft.values["augment.erase_mode"] = "const"
    if args.mixup_alpha or args.cutmix_alpha:
        draft.values["augment.mix_group"] = args.batch_size


def _set_optimiser(draft: Draft, args: Namespace) -> None:
    draft.values |= _OPTIMISERS[args.opt]
    if args.opt != "adamw":
        draft.values["optim.momentum"] = args.momentum
    decays = {
        args.weight_decay if decay is None else decay for decay in (args.norm_weight_decay, args.bias_weight_decay)
    }
    if decays not in ({0}, {args.weight_decay}):
        raise UserError(
            "xbench decays norms and biases together, either like the other weights or not at all; "
            "set both --norm-weight-decay and --bias-weight-decay to 0, or remove both"
        )
    draft.values["optim.decay_all"] = decays != {0}


def _set_schedule(draft: Draft, args: Namespace) -> None:
    draft.values["schedule.per"] = "epoch"
    if args.lr_scheduler == "cosineannealinglr":
        draft.values |= {"schedule.name": "cosine", "schedule.min_lr": args.lr_min}
    else:
        every = args.lr_step_size if args.lr_scheduler == "steplr" else 1
        draft.values |= {"schedule.name": "step", "schedule.decay_epochs": every, "schedule.decay_rate": args.lr_gamma}
    if not args.lr_warmup_epochs:
        return
    if args.lr_warmup_method != "linear":
        raise UserError(
            f"xbench has only a linear warm-up, and this command's is {args.lr_warmup_method}; "
            "give --lr-warmup-method linear"
        )
    draft.values |= {
        "schedule.warmup_epochs": args.lr_warmup_epochs,
        "schedule.warmup_lr": args.lr * args.lr_warmup_decay,
        "schedule.warmup_prefix": True,
    }


def _set_ema(draft: Draft, args: Namespace) -> None:
    """The script rescales its decay by the run's length, and applies it once in `model_ema_steps` steps."""
    every = args.model_ema_steps
    rate = min(1.0, (1 - args.model_ema_decay) * draft.world_size * args.batch_size * every / args.epochs)
    draft.values["train.ema_decay"] = (1 - rate) ** (1 / every)
    draft.notes.append(
        f"train.ema_decay is the per-step equal of torchvision's {1 - rate:.6g} every {every} steps; "
        "the EMA warms up in place of being reset during the LR warm-up"
    )
