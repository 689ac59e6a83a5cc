"""Small configs, and real processes that start quickly."""

import multiprocessing.connection
import os
import socket
import subprocess
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import load_file

from xbench import Run, fit, load_config
from xbench.train.parts import Parts
from xbench.train.trainer import Trainer

ROOT = Path(__file__).parents[1]

TINY = (
    "device.backend=cpu",
    "data.workers=0",
    "model.args.depth=2",
    "model.args.embed_dim=32",
    "model.drop_path=0.2",
    "train.global_batch=32",
    "schedule.warmup_steps=5",
)
DROPOUT = ("model.drop=0.1", "model.args.attn_drop_rate=0.1", "model.args.proj_drop_rate=0.1")
# Two-block stages, BatchNorm, and a head that calls F.dropout.
RESNET = ("model.name=test_resnet", "model.drop=0.1", "model.bn_group=4", "optim.name=sgd", "optim.lr=0.05")

# A fork of a server that has torch and timm loaded starts in milliseconds, where a new interpreter takes seconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["xbench.train.fit", "xbench.data.augment.kernels"])


def tiny(*overrides):
    """The demo, made smaller. Later overrides win."""
    base = [item for item in TINY if not (item.startswith("model.args") and _names_model(overrides))]
    return load_config(None, [*base, *overrides])


def _names_model(overrides):
    return any(item.startswith("model.name=") for item in overrides)


def train(folder, *overrides, **kwargs):
    fit(tiny(*overrides, f"run.dir={folder}"), quiet=True, **kwargs)
    return Run.open(folder)


@contextmanager
def open_step(*overrides, steps=0, **parts):
    """A run's step, and its first batches."""
    with Trainer.ready(tiny(*overrides), Parts(**parts)) as trainer, trainer.batches(range(steps)) as batches:
        yield trainer.step, list(batches)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _child(pipe, environment, function, args):
    os.environ.clear()
    os.environ.update(environment)
    try:
        pipe.send(function(*args))
    except Exception as error:
        error.add_note(traceback.format_exc())
        pipe.send(error)


class Child:
    """`function(*args)` in a new process with some more environment variables."""

    started: ClassVar[list] = []

    def __init__(self, function, *args, **environment):
        self.pipe, theirs = _context.Pipe(duplex=False)
        variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
        self.process = _context.Process(target=_child, args=(theirs, variables, function, args))
        self.process.start()
        self.started.append(self.process)
        theirs.close()

    def outcome(self):
        """The result, or the exception."""
        assert self.pipe.poll(600), "the child process hangs"
        outcome = self.pipe.recv()
        self.process.join(120)
        assert not self.process.is_alive(), f"the child process does not exit after {outcome!r}"
        return outcome

    def result(self):
        outcome = self.outcome()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def start_world(size, function, *args):
    """The environment is the one that Kubeflow's PyTorchJob sets: no LOCAL_RANK, no launcher."""
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "PET_NNODES": size}
    return [Child(function, *args, RANK=rank, GLOO_SOCKET_IFNAME="lo", **shared) for rank in range(size)]


def in_world(size, function, *args):
    """The first error is raised at once, since the other ranks may be waiting for the one that failed."""
    ranks, results = {child.pipe: child for child in start_world(size, function, *args)}, {}
    while waiting := ranks.keys() - results.keys():
        ready = multiprocessing.connection.wait(waiting, 600)
        assert ready, "the ranks hang"
        results[ready[0]] = ranks[ready[0]].result()
    return [results[pipe] for pipe in ranks]


def on_xla(devices, function, *args, **environment):
    """On a TPU, all its devices are used."""
    asked = devices if os.environ["PJRT_DEVICE"] == "CPU" else ""
    return Child(function, *args, CPU_NUM_DEVICES=devices, XBENCH_XLA_DEVICES=asked, **environment).result()


def train_on(size, folder, *overrides):
    return in_world(size, train, folder, *overrides)[0]


def command(*args, cwd=ROOT, check=True, **environment):
    """Run `python ARGS`, as a user would."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")


def assert_lockstep(run, reference, tolerance=1e-4):
    assert len(run.steps) == len(reference.steps) > 0
    for ours, theirs in zip(run.steps, reference.steps, strict=True):
        assert (ours["step"], ours["batch_hash"], ours["lr"]) == (theirs["step"], theirs["batch_hash"], theirs["lr"])
        assert abs(ours["loss"] - theirs["loss"]) <= tolerance, (ours, theirs)


def assert_same_bits(run, reference):
    ours, theirs = run.weights(), reference.weights()
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []
    assert run.steps == reference.steps


def assert_close_updates(run, reference, first, last, tolerance):
    """Compare how the weights moved between two checkpoints, since a few steps leave the weights themselves alike."""
    ours, theirs = _updates(run, first, last), _updates(reference, first, last)
    error = ((ours - theirs).norm() / theirs.norm()).item()
    assert error <= tolerance, f"the updates differ by {error:.2g} of their size"


def _updates(run, first, last):
    before, after = (load_file(run.dir / "checkpoints" / f"step-{step:08d}.safetensors") for step in (first, last))
    # Only matrices and kernels: BatchNorm's statistics move without the optimiser, and would drown the rest.
    names = sorted(name for name in after if name.startswith("model/") and after[name].ndim > 1)
    return torch.cat([(after[name].double() - before[name].double()).flatten() for name in names])


def assert_close_weights(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name in ours:
        torch.testing.assert_close(
            ours[name], theirs[name], atol=tolerance, rtol=tolerance, msg=lambda m, n=name: f"{n}: {m}"
        )
