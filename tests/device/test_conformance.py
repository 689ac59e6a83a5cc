"""One suite over every backend, and backends broken on purpose to show that each check can fail."""

import copy
import os
import runpy
from dataclasses import replace

import pytest
import torch

import xbench
from tests.support import ROOT, TORCHRUN, Child, command, in_world, on_xla
from xbench.conformance import CHECKS
from xbench.conformance.__main__ import main
from xbench.device import registry
from xbench.device.launch import launcher
from xbench.device.summing import GradientSum
from xbench.device.world import World

HostBackend = runpy.run_path(str(ROOT / "examples" / "own_backend.py"))["HostBackend"]
ALL_PASS = [f"passed  {name}" for name in CHECKS]


@pytest.fixture(autouse=True)
def no_registrations_left(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def report(name, cls=None, only=None):
    if cls:
        xbench.register_backend(name, cls)
    return [str(outcome) for outcome in xbench.check_backend(name, only=only, quiet=True)]


def test_the_cpu():
    assert report("cpu") == ALL_PASS


def test_two_cpu_processes():
    assert in_world(2, report, "cpu") == [ALL_PASS] * 2


@pytest.mark.cuda
def test_all_gpus():
    start = launcher("cuda", torch.cuda.device_count())[1:]
    assert "\n".join(ALL_PASS) in command(*start, "-m", "xbench.conformance", "cuda").stdout


@pytest.mark.xla
@pytest.mark.tpu
def test_xla():
    assert on_xla(2, report, "xla") == ALL_PASS


def test_an_outside_backend_registered_by_a_call(capsys):
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples" / "own_backend.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [*ALL_PASS, "14 of 14 passed on 1 x Host processor (host)"]


def test_an_outside_backend_from_an_entry_point_under_the_launcher(install_backends):
    path = os.pathsep.join(map(str, [install_backends(host="own_backend:HostBackend"), ROOT / "examples", ROOT]))
    done = command(*TORCHRUN, "--nproc_per_node", 2, "-m", "xbench.conformance", "host", PYTHONPATH=path)
    assert done.stdout.count("\n".join([*ALL_PASS, "14 of 14 passed on 2 x Host processor (host)"])) == 1


class ForeseesOtherShapes(HostBackend):
    def __init__(self, config):
        super().__init__(config)
        self.hardware = replace(self.hardware, static_shapes=True)


class ReordersRows(HostBackend):
    def send(self, *tensors):
        return [tensor.flip(0) for tensor in tensors]


class SendsIntegersAsFloats(HostBackend):
    def send(self, *tensors):
        return [tensor.float().to(tensor.dtype) for tensor in tensors]


class ReordersResults(HostBackend):
    def fetch_samples(self, tensor):
        return super().fetch_samples(tensor).roll(1, 0)


class FetchAliases(HostBackend):
    def fetch(self, tensors):
        return [tensor.detach() for tensor in tensors]


class UntiesWeights(HostBackend):
    def place(self, module):
        for name, child in module.named_children():
            setattr(module, name, copy.deepcopy(child))
        return module


class LerpsFromTheOtherEnd(HostBackend):
    def lerp(self, tensors, ends, weight):
        super().lerp(tensors, ends, 1 - weight)


class FreezesTheAverage(HostBackend):
    def lerp(self, tensors, ends, weight):
        pass


class ScalesGradients(HostBackend):
    def parallelize(self, module, cut, unused):
        summing = super().parallelize(module, cut, unused)
        summing.loss_factor *= 1.01
        return summing


class LastPassOnly(GradientSum):
    def backward(self, loss):
        self.module.zero_grad()
        super().backward(loss)


class ForgetsEarlierPasses(HostBackend):
    def parallelize(self, module, cut, unused):
        return LastPassOnly(module)


class DropsWeightDecay(HostBackend):
    def step_optimizer(self, optimizer, scaler):
        for group in optimizer.param_groups:
            group["weight_decay"] = 0
        super().step_optimizer(optimizer, scaler)


class KeepsStateOutOfTheCheckpoint(HostBackend):
    steps = 0

    def step_optimizer(self, optimizer, scaler):
        self.steps += 1
        for group in optimizer.param_groups:
            group["lr"] *= 1 + 1e-6 * self.steps
        super().step_optimizer(optimizer, scaler)


@pytest.mark.parametrize(
    ("cls", "check", "problem"),
    [
        (ForeseesOtherShapes, "description", "preview's static_shapes is False"),
        (ReordersRows, "send", "float32 array of rank 1"),
        (SendsIntegersAsFloats, "send", "int32 array of rank 1"),
        (ReordersResults, "fetch_samples", "each sample doubled"),
        (FetchAliases, "fetch_copies", "fetch's result, after a change"),
        (UntiesWeights, "place", "shared a weight"),
        (LerpsFromTheOtherEnd, "lerp", "lerp by 0.25"),
        (ScalesGradients, "gradient_sum", "step 1's gradient"),
        (ForgetsEarlierPasses, "gradient_sum", "step 1's gradient"),
        (DropsWeightDecay, "optimizer_step", "after SGD"),
        (ScalesGradients, "lockstep", "step 1's gradient norm"),
        (DropsWeightDecay, "lockstep", "'s loss"),
        (FreezesTheAverage, "evaluation", "ema_loss"),
        (ForgetsEarlierPasses, "micro_batches", "step 1's gradient norm"),
        (KeepsStateOutOfTheCheckpoint, "resume", "resumed run"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_fault_fails_the_check_that_names_it(cls, check, problem):
    (text,) = report("broken", cls, [check])
    assert text.startswith(f"FAILED  {check}\n")
    assert problem in text


class NeverReduces(HostBackend):
    def replicate(self, module, *, unused_parameters=False):
        return module


class NeverJoins(HostBackend):
    def __init__(self, config):
        super().__init__(config)
        self.world.leave(failed=False)
        self.world = World()


class FailsOnRank1(HostBackend):
    def lerp(self, tensors, ends, weight):
        if self.world.rank == 1:
            raise NotImplementedError("no such kernel")
        super().lerp(tensors, ends, weight)


def report_faults_between_processes():
    return (
        report("broken", NeverReduces, ["replicate", "gradient_sum"]),
        report("broken", NeverJoins, ["world"]),
        report("broken", FailsOnRank1, ["lerp", "replicate"]),
    )


def test_faults_between_processes_reach_every_rank():
    for unreduced, (unjoined,), (raised, after) in in_world(2, report_faults_between_processes):
        assert [text.splitlines()[0] for text in unreduced] == ["FAILED  replicate", "FAILED  gradient_sum"]
        assert "(world.rank, world.size) is (0, 1)" in unjoined
        assert "rank 1: Traceback" in raised and "no such kernel" in raised and "rank 0" not in raised
        assert after == "passed  replicate"


def test_the_exit_status_tells_a_failure_from_a_mistake(capsys):
    xbench.register_backend("broken", FetchAliases)
    assert main(["broken", "--only", "send"]) == 0
    assert main(["broken", "--only", "fetch_copies", "--only", "place"]) == 1
    outcomes = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("passed", "FAILED"))]
    assert outcomes == ["passed  send", "FAILED  fetch_copies", "passed  place"]
    assert main(["broken", "--only", "sned"]) == 2
    assert "description, world, send" in capsys.readouterr().err
    assert Child(main, ["cuda"], CUDA_VISIBLE_DEVICES="").result() == 2
