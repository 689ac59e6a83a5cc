"""Check the promise on the smallest member of every timm family, and on every optimiser of timm.

Each trains for a few steps with dropout and drop-path on: straight through, a second time with a stop and a resume,
and in two micro-batches. It must repeat and resume bit for bit, and either agree across the cuts or be named in the
plan. The exit status is 1 if one differs in silence.

    python scripts/sweep_models.py [--jobs 2] [--only resnet18 optim:kron ...]
"""

import argparse
import gc
import json
import multiprocessing
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool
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
SMALL_SIZES = {"deepseek_vit_412m": 84}  # it refuses 64 and 128 px, and takes over 20 GB at its own size
MARGIN = 3  # a wider gap must be within this factor of what rounding alone does to that model


class Gaps(NamedTuple):
    loss: float
    gradient: float

    def within(self, limits: "Gaps") -> bool:
        return self.loss <= limits.loss and self.gradient <= limits.gradient

    def __str__(self) -> str:
        return f"loss gap {self.loss:.1e}, gradient gap {self.gradient:.1e}"


# One ReLU that rounds the other way moves a gradient by about 0.01, and another dropout mask by about 0.5.
ALLOWED = Gaps(loss=1e-3, gradient=0.05)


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
    for name in timm.list_models(module=family, exclude_filters="*_enc"):  # those have no classifier
        with suppress(NotImplementedError), torch.device("meta"), WithoutInitialisation():
            sizes[name] = sum(weight.numel() for weight in timm.create_model(name, num_classes=10).parameters())
    return min(sizes, key=sizes.__getitem__)


def train(folder: Path, settings: Sequence[str], stop: int) -> xbench.Run:
    random.seed(), np.random.seed(), torch.seed()  # as in a new process
    overrides = [*COMMON, *settings, f"run.dir={folder}", f"train.stop_at_step={stop}"]
    xbench.fit(xbench.load_config(None, overrides), quiet=True)
    gc.collect()  # the largest models leave no room for a second copy
    return xbench.Run.open(folder)


def settings_to_try(name: str) -> Iterator[tuple[str, ...]]:
    if name.startswith(OPTIMISER):
        yield *SMALL_VIT, "train.global_batch=8", "optim.lr=1e-3", f"optim.name={name.removeprefix(OPTIMISER)}"
        return
    model, *extra = name.split()
    last_resort = SMALL_SIZES.get(model) or timm.get_pretrained_cfg(model).input_size[-1]
    for size, batch in ((64, 8), (128, 4), (last_resort, 4)):
        shapes = f"data.image_size={size}", f"train.global_batch={batch}", f"model.bn_group={batch // 2}"
        for rates in RATES:
            yield *FOR_A_MODEL, f"model.name={model}", *shapes, *rates, *extra


def same_weights(ours: xbench.Run, theirs: xbench.Run) -> bool:
    first, second = ours.weights(), theirs.weights()
    return all(torch.equal(first[name], second[name]) for name in second)


def gradient_gap(ours: xbench.Run, theirs: xbench.Run, step: int) -> float:
    """The widest among the weights. SGD's momentum is a weighted sum of the gradients so far."""
    first, second = (load_file(run.dir / "checkpoints" / f"step-{step:08d}.safetensors") for run in (ours, theirs))
    names = [name for name in first if name.endswith("/momentum_buffer")]
    typical = torch.cat([first[name].flatten() for name in names]).square().mean().sqrt()
    # The gradient of a bias before a normalisation is nothing but rounding.
    floors = {name: 1e-3 * typical * first[name].numel() ** 0.5 for name in names}
    return max(((first[n] - second[n]).norm() / (first[n].norm() + floors[n])).item() for n in names)


def gaps(ours: xbench.Run, theirs: xbench.Run, step: int) -> Gaps:
    """In the losses up to `step`; and for SGD with momentum, in the gradients."""
    losses = max(abs(a["loss"] - b["loss"]) for a, b in zip(ours.steps[:step], theirs.steps, strict=True))
    return Gaps(losses, gradient_gap(ours, theirs, step) if ours.config.optim.name == "sgd" else 0.0)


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
        resumes = resumed.steps == straight.steps and same_weights(resumed, straight)
        halves = f"train.micro_batch={straight.config.train.global_batch // 2}"
        found = gaps(resumed, train(folder / "cut", (*settings, halves), stop), stop)
        agrees, detail = found.within(ALLOWED), str(found)
        if not agrees:  # it may be rounding, blown up. Then the first step agrees, and other rounding does as much
            first = gaps(train(folder / "first", settings, 1), train(folder / "half", (*settings, halves), 1), 1)
            nudged = f"data.std={[value * (1 + 2e-7) for value in straight.config.data.std]}"
            rounding = gaps(resumed, train(folder / "nudged", (*settings, nudged), stop), stop)
            explained = Gaps(*(max(least, MARGIN * gap) for least, gap in zip(ALLOWED, rounding, strict=True)))
            agrees = first.within(ALLOWED) and found.within(explained)
            detail += f" (in the first step: {first}; with the inputs rounded otherwise: {rounding})"
    detail += "; " + " ".join(item for item in settings if item.startswith(("data.", "model.drop")))
    if not (repeats and resumes):
        return Outcome(name, "SILENT", f"does not {'resume' if repeats else 'repeat'}; {detail}")
    if notes := straight.legs[0]["plan"]["layout_notes"]:
        return Outcome(name, "named", f"{notes[0]}; {detail}")
    return Outcome(name, "agrees" if agrees else "SILENT", detail)


def check_entry(entry: str) -> Outcome:
    return check(smallest_member(entry.removeprefix("family:")) if entry.startswith("family:") else entry)


def check_in_a_process(entry: str) -> Outcome:
    """A crash is one more verdict, also a kill for memory, so that the sweep goes on."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            return process.submit(check_entry, entry).result()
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
    multiprocessing.set_forkserver_preload(["xbench.train.fit"])
    counts = Counter[str]()
    with ThreadPool(args.jobs) as pool:
        for outcome in pool.imap_unordered(check_in_a_process, args.only or everything()):
            print(f"{outcome.verdict:<8} {outcome.name}: {outcome.detail}", flush=True)
            counts[f"{'optimisers' if outcome.name.startswith(OPTIMISER) else 'models'} {outcome.verdict}"] += 1
    print(json.dumps(dict(sorted(counts.items()))))
    return int(any(kind.endswith(("SILENT", "CRASHED")) for kind in counts))


if __name__ == "__main__":
    sys.exit(main())
