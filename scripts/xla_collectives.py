"""What the devices exchange in a step and in evaluation, read from XLA's optimised graphs.

    python scripts/xla_collectives.py [MODEL]... [key=value]...

By default: DeiT-S, ConvNeXt-T, ResNet-50 and a GroupNorm ResNet-50, at 224 px on 8 XLA CPU devices.
"""

import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import xbench
from benchmarks.hlo_dump import Collective, Graph, dump_flags, graphs
from xbench.model.modes import eval_mode
from xbench.train.forward import Forward
from xbench.train.trainer import Trainer

MODELS = ("deit_small_patch16_224", "convnext_tiny", "resnet50", "resnet50_gn")


@dataclass(frozen=True)
class Found:
    step: list[Collective]
    evaluation: list[Collective]
    last_graph: Graph  # of a step
    parameters: int
    batch_norm_channels: int
    state_tensors: int  # weights, the EMA's, and the optimiser's


def compile_and_read(config: xbench.Config, dumps: Path) -> Found:
    """XLA must be dumping into `dumps`."""
    with Trainer.ready(config) as trainer:
        backend, step = trainer.backend, trainer.step
        with trainer.batches(range(1)) as loader:
            (batch,) = loader
        backend.fetch([step(batch, 1e-3)])
        *each_pass, last = graphs(dumps)
        rows = step.plan.cut.rows
        arrays = dict(zip(("image", "label"), backend.send(batch.images[:rows], batch.labels[:rows]), strict=True))
        with eval_mode(step.model):
            forward = Forward(step.model, step.objective.task, step.objective.feed, backend)
            forward.replay(arrays)
            forward(arrays, rows)
        (evaluation,) = graphs(dumps)[len(each_pass) + 1 :]
        one_step = [*each_pass * step.plan.cut.accumulation, last]
        slots = sum(key != "step" for state in step.optimizer.state.values() for key in state)
        return Found(
            [collective for graph in one_step for collective in graph.collectives()],
            evaluation.collectives(),
            last,
            step.plan.parameters,
            sum(len(norm.layer.running_mean) for norm in step.objective.batch_norms),
            len(step.parameters) * (2 if step.ema else 1) + slots,
        )


def describe(collectives: list[Collective]) -> str:
    elements = Counter[str]()
    for collective in collectives:
        elements[collective.kind] += collective.elements
    return ", ".join(f"{kind} of {count:,} numbers" for kind, count in elements.items()) or "nothing"


def main() -> None:
    overrides = [argument for argument in sys.argv[1:] if "=" in argument]
    os.environ |= {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "8"}
    for model in [argument for argument in sys.argv[1:] if "=" not in argument] or MODELS:
        settings = [f"model.name={model}", "data.root=demo", "train.global_batch=16", "model.bn_group=2"]
        config = xbench.load_config("deit_small", [*settings, "device.backend=xla", *overrides])
        with tempfile.TemporaryDirectory() as dumps:
            os.environ["XLA_FLAGS"] = dump_flags(dumps)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = process.submit(compile_and_read, config, Path(dumps)).result()
        print(f"{model}: {found.parameters:,} parameters, {found.batch_norm_channels:,} BatchNorm channels")
        print(f"  a step      {describe(found.step)}\n  evaluation  {describe(found.evaluation)}", flush=True)


if __name__ == "__main__":
    main()
