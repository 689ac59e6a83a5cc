"""Check the promise on the smallest member of every timm family, and on every optimiser of timm.

Each trains for a few steps with dropout and drop-path on: straight through, a second time with a stop and a resume,
and in two micro-batches. It must repeat and resume bit for bit, and either agree across the cuts or be named in the
plan. The exit status is 1 if one differs in silence.

    python scripts/sweep_models.py [--jobs 2] [--only resnet18 optim:kron ...]
"""

import argparse
import json
import multiprocessing
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import timm.optim
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

import xbench

OPTIMISER = "optim:"
COMMON = (
    *("device.backend=cpu", "device.threads=1", "data.workers=0", "augment.policy=null", "train.ema_decay=null"),
    *("schedule.warmup_steps=0", "optim.lr_scaling=none"),
)
# Short steps, since a new BatchNorm network blows up any rounding that a longer one leaves in its weights.
FOR_A_MODEL = ("optim.name=sgd", "optim.lr=1e-4", "optim.weight_decay=0", "optim.clip_norm=1")
SMALL_VIT = ("model.args.depth=1", "model.args.embed_dim=16", "model.args.num_heads=2", "model.drop=0.2")
RATES = (("model.drop=0.2", "model.drop_path=0.2"), ("model.drop=0.2", "model.drop_path=0"), ("model.drop_path=0",))
LOSS_GAP = 1e-3
GRADIENT_GAP = 0.05  # one ReLU that rounds the other way gives about 0.01, and another dropout mask about 0.5
MARGIN = 3  # a wider gap must be within this factor of what rounding alone does to that model


class Outcome(NamedTuple):
    name: str
    verdict: str  # agrees, named, refused or SILENT
    detail: str


class WithoutInitialisation(TorchFunctionMode):
    """Even on meta tensors, it takes most of the time of building a model."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func.__name__ in ("uniform_", "normal_", "kaiming_uniform_", "erfinv_", "mul_", "add_", "clamp_"):
            return args[0] if args else (kwargs or {})["tensor"]
        return func(*args, **(kwargs or {}))


def smallest_member(family: str) -> str:
    sizes = {}
    for name in timm.list_models(module=family):
        with suppress(NotImplementedError), torch.device("meta"), WithoutInitialisation():
            sizes[name] = sum(weight.numel() for weight in timm.create_model(name, num_classes=10).parameters())
    return min(sizes, key=sizes.__getitem__)


def train(folder: Path, settings: Sequence[str], stop: int) -> xbench.Run:
    random.seed(), np.random.seed(), torch.seed()  # as in a new process
    overrides = [*COMMON, *settings, f"run.dir={folder}", f"train.stop_at_step={stop}"]
    xbench.fit(xbench.load_config(None, overrides), quiet=True)
    return xbench.Run.open(folder)


def settings_to_try(name: str) -> Iterator[tuple[str, ...]]:
    if name.startswith(OPTIMISER):
        yield *SMALL_VIT, "train.global_batch=8", "optim.lr=1e-3", f"optim.name={name.removeprefix(OPTIMISER)}"
        return
    model, *extra = name.split()
    for size, batch in ((64, 8), (128, 4), (timm.get_pretrained_cfg(model).input_size[-1], 4)):
        shapes = f"data.image_size={size}", f"train.global_batch={batch}", f"model.bn_group={batch // 2}"
        for rates in RATES:
            yield *FOR_A_MODEL, f"model.name={model}", *shapes, *rates, *extra


def gradient_gap(ours: xbench.Run, theirs: xbench.Run, step: int) -> float:
    """The widest among the weights. SGD's momentum is a weighted sum of the gradients so far."""
    first, second = (load_file(run.dir / "checkpoints" / f"step-{step:08d}.safetensors") for run in (ours, theirs))
    names = [name for name in first if name.endswith("/momentum_buffer")]
    typical = torch.cat([first[name].flatten() for name in names]).square().mean().sqrt()
    # The gradient of a bias before a normalisation is nothing but rounding.
    floors = {name: 1e-3 * typical * first[name].numel() ** 0.5 for name in names}
    return max(((first[n] - second[n]).norm() / (first[n].norm() + floors[n])).item() for n in names)


def gaps(ours: xbench.Run, theirs: xbench.Run, step: int) -> tuple[float, float]:
    """In the losses up to `step`; and for SGD with momentum, in the gradients."""
    losses = max(abs(a["loss"] - b["loss"]) for a, b in zip(ours.steps[:step], theirs.steps, strict=True))
    return losses, gradient_gap(ours, theirs, step) if ours.config.optim.name == "sgd" else 0.0


def check(name: str) -> Outcome:
    """`name` is `optim:NAME`, or a model with any settings after spaces."""
    is_model = not name.startswith(OPTIMISER)
    stop, last = (2, 3) if is_model else (6, 12)  # Lookahead acts at every sixth step
    with tempfile.TemporaryDirectory() as temporary:
        folder, too_small = Path(temporary), set()
        for attempt, settings in enumerate(settings_to_try(name)):
            size = next((item for item in settings if item.startswith("data.image_size")), None)
            if size in too_small:
                continue
            try:
                straight = train(folder / f"straight-{attempt}", settings, last)
                break
            except xbench.UserError as error:
                refusal = str(error)
                if "the model fails on" in refusal:
                    too_small.add(size)
        else:
            return Outcome(name, "refused", refusal)
        repeats = train(folder / "resumed", settings, stop).steps == straight.steps[:stop]
        resumed = train(folder / "resumed", settings, last)
        ours, theirs = resumed.weights(), straight.weights()
        resumes = resumed.steps == straight.steps and all(torch.equal(ours[key], theirs[key]) for key in theirs)
        cut = train(folder / "cut", (*settings, f"train.micro_batch={straight.config.train.global_batch // 2}"), stop)
        loss_gap, gradients = gaps(resumed, cut, stop)
        agrees, rounding = loss_gap <= LOSS_GAP and gradients <= GRADIENT_GAP, ""
        if not agrees:
            nudged = f"data.std={[value * (1 + 2e-7) for value in straight.config.data.std]}"
            floors = gaps(resumed, train(folder / "nudged", (*settings, nudged), stop), stop)
            agrees = loss_gap <= max(LOSS_GAP, MARGIN * floors[0]) and gradients <= max(
                GRADIENT_GAP, MARGIN * floors[1]
            )
            rounding = f" (rounding the inputs otherwise gives {floors[0]:.1e} and {floors[1]:.1e})"
    used = " ".join(item for item in settings if item.startswith(("data.", "model.drop")))
    detail = f"loss gap {loss_gap:.1e}, gradient gap {gradients:.1e}{rounding}; {used}"
    if not (repeats and resumes):
        return Outcome(name, "SILENT", f"does not {'resume' if repeats else 'repeat'}; {detail}")
    if notes := straight.legs[0]["plan"]["layout_notes"]:
        return Outcome(name, "named", f"{notes[0]}; {detail}")
    return Outcome(name, "agrees" if agrees else "SILENT", detail)


def check_entry(entry: str) -> Outcome:
    """A crash is one more verdict, so that the sweep goes on."""
    try:
        return check(smallest_member(entry.removeprefix("family:")) if entry.startswith("family:") else entry)
    except Exception as error:
        return Outcome(entry, "CRASHED", repr(error))


def everything() -> list[str]:
    optimisers: list[Any] = [*timm.optim.list_optimizers(), "lookahead_adam", "lookahead_sgd"]
    return [*(f"family:{family}" for family in timm.list_modules()), *(OPTIMISER + name for name in optimisers)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="MODEL, 'MODEL key=value', family:NAME or optim:NAME")
    parser.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    args = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["xbench.train.fit"])
    counts = Counter[str]()
    with context.Pool(args.jobs, maxtasksperchild=10) as pool:
        for outcome in pool.imap_unordered(check_entry, args.only or everything()):
            print(f"{outcome.verdict:<8} {outcome.name}: {outcome.detail}", flush=True)
            counts[f"{'optimisers' if outcome.name.startswith(OPTIMISER) else 'models'} {outcome.verdict}"] += 1
    print(json.dumps(dict(sorted(counts.items()))))
    return int(any(kind.endswith(("SILENT", "CRASHED")) for kind in counts))


if __name__ == "__main__":
    sys.exit(main())
