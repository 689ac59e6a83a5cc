"""Between logging points, the host waits neither for its device nor for the other processes."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import RESNET, assert_close_weights, assert_lockstep, in_world, open_step, train
from tests.train.test_resume import check_a_skipped_fp16_step, train_with_a_poisoned_step
from xbench.device import Backend
from xbench.train import stepper as stepper_module
from xbench.train.stepper import Stepper


class Reads(TorchDispatchMode):
    """On a GPU, each of these operations would wait for it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def reads_in_two_steps(*settings):
    settings += ("optim.clip_norm=1", "train.ema_decay=0.9", "train.micro_batch=16")
    with open_step(*settings, steps=2) as (step, batches), Reads() as reads:
        for batch in batches:
            step(batch, 1e-3)
    return reads.seen, step.plan.notes


@pytest.mark.parametrize(
    "settings",
    [("optim.name=adamw",), ("optim.name=lamb",), ("optim.name=adam", "optim.args.foreach=true"), RESNET],
    ids=["fused", "lamb", "unfused adam", "resnet"],
)
def test_an_fp16_step_reads_no_value(settings):
    assert reads_in_two_steps(*settings, "device.precision=amp_fp16")[0] == []


def test_the_plan_names_an_optimiser_that_does():
    reads, notes = reads_in_two_steps("optim.name=lion", "device.precision=amp_fp16")
    assert reads and any("lion waits for the device" in note for note in notes)


def test_an_unfused_optimiser_skips_an_overflow_as_under_torchs_scaler(tmp_path, monkeypatch):
    check_a_skipped_fp16_step(tmp_path / "skipped", lambda function, *args: function(*args), "optim.name=lamb")
    settings = ("gradient", "optim.name=lamb", "device.precision=amp_fp16")
    ours = train_with_a_poisoned_step(tmp_path / "ours", *settings)
    monkeypatch.setattr(stepper_module, "written_rule", lambda *_: None)
    theirs = train_with_a_poisoned_step(tmp_path / "theirs", *settings)
    assert_lockstep(ours, theirs, 1e-3)
    assert_close_weights(ours.weights(), theirs.weights(), 1e-4)


def train_while_rank_1_lingers(folder):
    """Rank 1 stays in its second step until rank 0 has begun its third. Returns how many tensors each copy had."""
    call, fetch, copied = Stepper.__call__, Backend.fetch_on_main, []

    def step(self, batch, lr):
        if dist.get_rank() == 0:
            (folder / f"began {batch.step}").touch()
        result, deadline = call(self, batch, lr), time.monotonic() + 30
        while batch.step == 1 and dist.get_rank() == 1 and not (folder / "began 2").exists():
            assert time.monotonic() < deadline, "rank 0 waits for rank 1 between two steps"
            time.sleep(0.01)
        return result

    def counting(self, tensors):
        copied.append(fetch(self, tensors))
        return copied[-1]

    Stepper.__call__, Backend.fetch_on_main = step, counting
    train(folder / "run", "train.stop_at_step=4")
    return [len(tensors) for tensors in copied]


def test_no_rank_waits_for_the_vote_and_only_the_first_copies_the_state(tmp_path):
    first, second = in_world(2, train_while_rank_1_lingers, tmp_path)
    assert first[-1] > 50 and not any(second)
