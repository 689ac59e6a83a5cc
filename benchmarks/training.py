"""Training speed and peak memory beside a loop made of timm's own parts, eager and compiled.

    python benchmarks/training.py IMAGE_FOLDER [--model NAME]... [--batch N] [--steps N] [--workers N] [--no-compile]

IMAGE_FOLDER holds class folders of JPEGs; a small one is linked several times over. Both sides train with DeiT's
recipe on the same model, precision, images and workers. Each contender runs in a process of its own, so that memory
peaks do not mix. They take turns in short bursts, so that a busy machine slows both alike.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import FastCollateMixup, ImageDataset, create_loader
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3, NativeScaler
from turns import ask, contenders, in_turns, median_ratio

import xbench
from xbench.device.native import auto_precision
from xbench.train.trainer import Trainer

GPU = torch.cuda.is_available()
MODELS = ("deit_small_patch16_224", "resnet50") if GPU else ("deit_tiny_patch16_224", "resnet18")
CLASSES = 1000
PREFETCH = 2  # batches that each of timm's workers keeps ready

# Batches from JPEGs, a step on one of them, and a way to put one on the device beforehand.
Contender = tuple[Iterator[Any], Callable[[Any], object], Callable[[Any], Any]]


def xbench_parts(args: argparse.Namespace, compiled: bool, stack: ExitStack) -> Contender:
    settings = {"model.name": args.model, "model.num_classes": CLASSES, "data.root": args.root}
    settings |= {"train.global_batch": args.batch, "train.micro_batch": None, "device.compile": compiled}
    settings |= {"model.bn_group": args.bn_group or args.batch}
    settings |= {"device.precision": args.precision, "device.backend": "cuda" if GPU else "cpu"}
    settings |= {"data.workers": args.workers}
    trainer = stack.enter_context(Trainer.ready(xbench.load_config("deit_small", settings)))
    backend, step, loader = trainer.backend, trainer.step, trainer.batches(range(10**6))

    def resident(batch: Any) -> Any:
        send = backend.send
        on_device = send(batch.images)[0]
        backend.send = lambda images, *rest: (on_device, *send(*rest))
        return batch

    return iter(stack.enter_context(loader)), lambda batch: step(batch, 1e-4), resident


def timm_parts(args: argparse.Namespace, compiled: bool, stack: ExitStack) -> Contender:
    """As timm's train.py assembles them, with its fast options on."""
    device = torch.device("cuda" if GPU else "cpu")
    layout = torch.channels_last if GPU else torch.contiguous_format
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(args.model, num_classes=CLASSES, drop_path_rate=0.1).to(device, memory_format=layout)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-4, weight_decay=0.05, fused=True)
    ema, criterion = ModelEmaV3(model, 0.99996), SoftTargetCrossEntropy()
    forward = torch.compile(model) if compiled else model
    dtype = {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}.get(args.precision)
    scaler = NativeScaler(device.type) if dtype == torch.float16 else None
    mixup = FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=CLASSES)
    dataset = ImageDataset(f"{args.root}/train")
    loader = create_loader(
        dataset,
        (3, 224, 224),
        args.batch,
        is_training=True,
        re_prob=0.25,
        re_mode="pixel",
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        collate_fn=mixup,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=GPU,
        device=device,
    )  # Its repeat sampler needs several processes, and costs the same: each repeat is decoded again.

    def step(batch: Any) -> None:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = criterion(forward(batch[0].contiguous(memory_format=layout)), batch[1])
        if scaler:
            scaler(loss, optimizer)
        else:
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
        ema.update(model)

    def epochs() -> Iterator[Any]:
        while True:
            yield from loader

    return epochs(), step, lambda batch: batch


def contend(pipe: Connection, side: str, compiled: bool, args: argparse.Namespace) -> None:
    """Answer each request for a burst with its seconds per step, and the last with the peak memory."""
    multiprocessing.set_start_method("fork", force=True)  # as timm's script starts its workers

    def burst(batches: Callable[[], Any], steps: int) -> float:
        if GPU:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step(batches())
        if GPU:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    with ExitStack() as stack:
        stream, step, resident = {"xbench": xbench_parts, "timm": timm_parts}[side](args, compiled, stack)
        pipe.send(burst(stream.__next__, 3))
        held = None
        while request := pipe.recv():
            if request == "jpegs":
                for _ in range(PREFETCH * args.workers):  # what piled up during the other side's turn
                    step(next(stream))
                pipe.send(burst(stream.__next__, args.steps))
            else:
                held = held or resident(next(stream))
                pipe.send(burst(lambda batch=held: batch, args.steps))
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        pipe.send(torch.cuda.max_memory_allocated() if GPU else host)


def race(args: argparse.Namespace, compiled: bool) -> dict[str, dict[str, float]]:
    def speed(source: str, pipe: Connection) -> float:
        time.sleep(1.5 if args.workers else 0)  # the other side's workers are still filling their queues
        return args.batch / ask(pipe, source)

    with contenders(contend, {side: (side, compiled, args) for side in ("timm", "xbench")}) as pipes:
        rounds = {source: in_turns(pipes, partial(speed, source), args.rounds) for source in ("jpegs", "resident")}
        rounds["peak_mib"] = {side: [ask(pipe, None) / 2**20] for side, pipe in pipes.items()}
    return {measure: medians(sides) for measure, sides in rounds.items()}


def medians(sides: dict[str, list[float]]) -> dict[str, float]:
    ratio = median_ratio(sides["xbench"], sides["timm"])
    return {side: statistics.median(values) for side, values in sides.items()} | {"ratio": ratio}


def link_images(folder: Path, root: Path, count: int) -> None:
    """An epoch of at least `count` images, so that timm's loader does not stall at its end."""
    images = [path for path in sorted(folder.glob("*/*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    if not images:
        sys.exit(f"{folder} has no class folders of JPEGs")
    for number in range(count):
        image = images[number * len(images) // count if count < len(images) else number % len(images)]
        link = root / "train" / image.parent.name / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(image.resolve())
    (root / "val").symlink_to(root / "train")


def gpu_batch() -> int:
    """Both sides hold their memory at once."""
    return 256 if torch.cuda.get_device_properties(0).total_memory > 30 * 2**30 else 128


def main() -> None:
    cores = multiprocessing.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", action="append", dest="models", help=f"default: {' and '.join(MODELS)}")
    parser.add_argument("--bn-group", type=int, help="xbench's; default: the whole batch, as on timm's side")
    parser.add_argument("--batch", type=int, default=gpu_batch() if GPU else 8)
    parser.add_argument("--steps", type=int, default=42 if GPU else 1, help="in one burst")
    parser.add_argument("--rounds", type=int, default=3 if GPU else 21)
    parser.add_argument("--workers", type=int, default=min(14, max(1, cores - 2)) if GPU else 0)
    parser.add_argument("--precision", choices=("fp32", "amp_bf16", "amp_fp16"))
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    args.precision = args.precision or (auto_precision(torch.cuda.get_device_capability()) if GPU else "fp32")

    with tempfile.TemporaryDirectory() as args.root:
        link_images(
            args.folder, Path(args.root), args.batch * (args.rounds * (args.steps + PREFETCH * args.workers) + 40)
        )
        modes, results = ("eager",) if args.no_compile else ("eager", "compiled"), {}
        for model in args.models or MODELS:
            args.model = model
            results[model] = {mode: race(args, mode == "compiled") for mode in modes}
    if args.json:
        print(json.dumps(results))
        return
    where = torch.cuda.get_device_name() if GPU else f"{cores} CPU cores"
    print(f"batch {args.batch}, {args.precision}, {args.workers} workers, {where}\n")
    print("| Model | Mode | Measure | timm | xbench | xbench / timm |\n|---|---|---|---|---|---|")
    measures = {"jpegs": "images/s from JPEGs", "resident": "images/s, batch on the device", "peak_mib": "peak MiB"}
    for model, mode, key in product(results, modes, measures):
        figures = "{timm:,.1f} | {xbench:,.1f} | {ratio:.2f}".format(**results[model][mode][key])
        print(f"| {model} | {mode} | {measures[key]} | {figures} |")


if __name__ == "__main__":
    main()
