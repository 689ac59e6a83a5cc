"""A training step on XLA, beside eager mode on one CPU thread and a plain torch_xla SPMD loop over timm's model.

    python benchmarks/xla_step.py [--devices N] [--case NAME]... [key=value]...

It takes the TPU if there is one, and else XLA's CPU devices. There the model is DeiT-S at full depth and width 12,
so that the step is nearly all overhead. Overrides change the model or the batch.
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import timm
import torch
from hlo_dump import dump_flags, graphs
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from turns import ask, contenders, in_turns, median_ratio

import xbench
from xbench.config.plan import Plan
from xbench.data import Batch
from xbench.device.launch import DEVICES_VARIABLE, runtime_device
from xbench.model.build import constructor_arguments
from xbench.train.trainer import Trainer, checked, dry_run

TPU = os.environ.get("PJRT_DEVICE", runtime_device()) == "TPU"
NARROW = ["data.image_size=48", "model.args.embed_dim=12", "model.args.num_heads=2", "train.global_batch=8"]
CASES = {"adamw": [], "clipping": ["optim.clip_norm=1"], "lamb": ["optim.name=lamb"], "4 micro-batches": []}
EAGER, REPLAYED, PLAIN = "eager, 1 thread", "xbench on XLA", "plain torch_xla"

Step = Callable[[Batch, float], object]


def configure(args: argparse.Namespace, case: str, backend: str, devices: int) -> xbench.Config:
    size = ["train.global_batch=256"] if TPU else NARROW
    settings = ["data.root=demo", "augment.repeats=1", *size, *CASES[case], f"device.backend={backend}"]
    config = xbench.load_config("deit_small", [*settings, *args.overrides])
    micro_batch = max(1, config.train.global_batch // devices // 4) if case == "4 micro-batches" else None
    return checked(xbench.override(config, {"train.micro_batch": micro_batch}))


def xbench_step(config: xbench.Config, stack: ExitStack) -> Step:
    return stack.enter_context(Trainer.ready(config)).step


def plain_step(plan: Plan) -> Step:
    """As torch_xla's guide to SPMD has it: shard the batch, run the model and the optimiser, and sync."""
    import torch_xla
    import torch_xla.distributed.spmd as xs

    config, device, mesh = plan.config, torch_xla.device(), xs.get_1d_mesh("data")
    arguments = constructor_arguments(config) | {"drop_path_rate": config.model.drop_path}
    model = timm.create_model(config.model.name, num_classes=plan.classes, **arguments).to(device)
    optimizer = create_optimizer_v2(model, config.optim.name, lr=1e-4, weight_decay=config.optim.weight_decay)
    ema, passes = ModelEmaV3(model, config.train.ema_decay or 0.0, foreach=False), plan.cut.accumulation

    def step(batch: Batch, lr: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = lr
        for number, rows in enumerate(zip(batch.images.chunk(passes), batch.labels.chunk(passes), strict=True), 1):
            images, labels = (tensor.to(device) for tensor in rows)
            xs.mark_sharding(images, mesh, ("data", None, None, None))
            xs.mark_sharding(labels, mesh, ("data",))
            with torch.autocast("xla", torch.bfloat16, enabled=TPU):
                loss = torch.nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)
            (loss / passes).backward()
            if number < passes:
                torch_xla.sync()
        if config.optim.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        ema.update(model)
        torch_xla.sync()

    return step


def start_xla(devices: int, dumps: str) -> tuple[int, Callable[[], None]]:
    """The device count, and a way to wait for the devices."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {dump_flags(dumps)}"
    os.environ |= {"PJRT_DEVICE": "TPU" if TPU else "CPU", "CPU_NUM_DEVICES": str(devices), DEVICES_VARIABLE: ""}
    count = xbench.device.count_devices()
    import torch_xla.core.xla_model as xm

    return count, xm.wait_device_ops


def contend(pipe: Connection, side: str, case: str, args: argparse.Namespace) -> None:
    """Answer each request with the seconds of a step and the host's part of them, and the last with the rest."""
    torch.set_num_threads(1)
    with ExitStack() as stack:
        dumps = stack.enter_context(tempfile.TemporaryDirectory())
        devices, wait = (1, lambda: None) if side == EAGER else start_xla(args.devices, dumps)
        config = configure(args, case, "cpu" if side == EAGER else "xla", devices)
        plan = dry_run(config, devices)
        step = plain_step(plan) if side == PLAIN else xbench_step(config, stack)
        rows = range(config.train.global_batch)
        with xbench.TrainLoader(config, xbench.open_split(config.data, "train"), range(1), rows, workers=0) as loader:
            (batch,) = loader
        rates = iter(np.linspace(1e-4, 2e-4, 10**5).tolist())

        def seconds(steps: int, until_done: bool) -> float:
            start = time.perf_counter()
            for _ in range(steps):
                step(batch, next(rates))
            returned = time.perf_counter()
            wait()
            return ((time.perf_counter() if until_done else returned) - start) / steps

        pipe.send(seconds(3, True))
        while pipe.recv():
            pipe.send((seconds(args.steps if side != PLAIN else 2, True), seconds(1, False)))
        pipe.send(costs(dumps, side, plan.cut.accumulation))


def costs(dumps: str, side: str, passes: int) -> dict[str, Any]:
    """A step is the last graph that was compiled. With several passes, the one before it runs for the others."""
    compiled = graphs(dumps)
    earlier_passes = passes if side == REPLAYED else passes - 1
    one_step = compiled[-1:] + (compiled[-2:-1] * earlier_passes if passes > 1 else [])
    if side == PLAIN and passes > 1:  # its first pass, which has no gradients to add to, is a graph of its own
        one_step = [compiled[-4], *[compiled[-3]] * (passes - 2), compiled[-1]]
    counts, sizes = Counter[str](), Counter[str]()
    for collective in (collective for graph in one_step for collective in graph.collectives()):
        counts[collective.kind] += 1
        sizes[collective.kind] += collective.size
    on_device = max((graph.memory() or 0 for graph in one_step), default=0)
    return {
        "compilations": len(compiled),
        "collectives": {kind: {"count": count, "bytes": sizes[kind]} for kind, count in counts.items()},
        "device_mib": on_device / 2**20 or None,
        "host_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
    }


def race(case: str, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    # A TPU belongs to one process at a time, and its eager peer would take minutes a step.
    heats = [[REPLAYED], [PLAIN]] if TPU else [[EAGER, REPLAYED, PLAIN]]
    rounds, results = {}, {}
    for sides in heats:
        with contenders(contend, {side: (side, case, args) for side in sides}) as pipes:
            rounds |= in_turns(pipes, lambda pipe: ask(pipe, True), args.rounds)
            results |= {side: ask(pipe, None) for side, pipe in pipes.items()}
    steps = {side: [step for step, _ in own] for side, own in rounds.items()}
    for side, own in rounds.items():
        results[side] |= {
            "step_ms": 1000 * statistics.median(steps[side]),
            "host_ms": 1000 * statistics.median(host for _, host in own),
            "ratio": median_ratio(steps[side], steps[PLAIN if TPU else EAGER]),
        }
    return results


def table_row(case: str, side: str, found: dict[str, Any]) -> str:
    each_kind = (f"{own['count']} {kind}, {own['bytes'] / 1024:,.0f} KiB" for kind, own in found["collectives"].items())
    cells = [case, side, f"{found['host_ms']:.1f}", f"{found['step_ms']:.1f}", f"{found['ratio']:.2f}"]
    cells += [str(found["compilations"]), "; ".join(each_kind) or "none"]
    cells += [f"{found['device_mib']:,.1f}" if found["device_mib"] else "", f"{found['host_mib']:,.0f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--devices", type=int, default=2, help="without a TPU")
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--steps", type=int, default=20, help="in one burst")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = {case: race(case, args) for case in args.case or CASES}
    if args.json:
        print(json.dumps(results))
        return
    print("On the TPU\n" if TPU else f"On {args.devices} XLA CPU devices and {os.cpu_count()} cores\n")
    columns = ["Case", "Loop", "Host ms", "Step ms", f"Step / {'plain' if TPU else 'eager'}", "Compilations"]
    columns += ["Collectives a step", "Peak MiB, device", "Peak MiB, host"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case, sides in results.items():
        for side, found in sides.items():
            print(table_row(case, side, found))


if __name__ == "__main__":
    main()
