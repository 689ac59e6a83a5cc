import errno
import os
import re
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from scripts.fault_test.leg import ONE_PROCESS
from scripts.fault_test.trials import Bench, Trial
from tests.support import (
    DROPOUT,
    RESNET,
    TINY,
    TORCHRUN,
    Child,
    assert_lockstep,
    assert_same_bits,
    command,
    in_world,
    on_xla,
    start_world,
    tiny,
    train,
    train_on,
)
from xbench import Run, RunError, UserError, fit, load_config, resolve
from xbench.cli import main
from xbench.rundir.checkpoints import read_checkpoint, saved_steps
from xbench.train.checkpointer import Checkpointer
from xbench.train.evaluator import Evaluator
from xbench.train.stepper import Stepper

# 9 steps an epoch, so that a short run crosses epochs and evaluations.
SHORT = ("train.global_batch=1000", "model.args.depth=1", "model.args.patch_size=14", "augment.policy=null")
SHORT += ("train.epochs=2", "train.eval_every=1", "train.ema_decay=0.9")


def files(folder):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and path.name not in (".lock", ".claim")
    }


def wait_for_steps(folder, count):
    deadline = time.monotonic() + 120
    while not (folder / "steps.jsonl").exists() or (folder / "steps.jsonl").read_bytes().count(b"\n") < count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    "extra",
    [DROPOUT, (*RESNET, "train.ema_decay=0.9"), ("optim.name=lamb",), ("device.precision=pure_bf16",)],
    ids=["adamw", "batchnorm-sgd", "lamb", "bf16"],
)
def test_a_resumed_run_equals_a_straight_one(tmp_path, extra):
    train(tmp_path / "resumed", *extra, "train.stop_at_step=3")
    resumed = train(tmp_path / "resumed", *extra, "train.stop_at_step=7")
    assert_same_bits(resumed, train(tmp_path / "straight", *extra, "train.stop_at_step=7"))
    assert [(leg["start_step"], leg["end_step"]) for leg in resumed.legs] == [(0, 3), (3, 7)]


def test_three_processes_resume_to_the_same_bits(tmp_path):
    """From three on, the order of an all-reduce's additions matters."""
    train_on(3, tmp_path / "resumed", "train.stop_at_step=3")
    resumed = train_on(3, tmp_path / "resumed", "train.stop_at_step=6")
    assert_same_bits(resumed, train_on(3, tmp_path / "straight", "train.stop_at_step=6"))


def test_across_an_epoch_to_the_end_and_then_left_alone(tmp_path, capsys):
    straight = train(tmp_path / "straight", *SHORT)
    train(tmp_path / "resumed", *SHORT, "train.stop_at_step=11")
    resumed = train(tmp_path / "resumed", *SHORT)
    assert_same_bits(resumed, straight)
    assert resumed.evals == straight.evals
    assert [(line["step"], line["epoch"], line["count"]) for line in resumed.evals] == [(9, 1, 1500), (18, 2, 1500)]

    before = files(resumed.dir)
    result = fit(tiny(*SHORT, f"run.dir={resumed.dir}"))
    assert "already finished" in capsys.readouterr().out
    assert (result.status, result.last_eval) == ("finished", resumed.evals[-1])
    assert files(resumed.dir) == before


def test_a_failed_evaluation_loses_nothing_and_is_made_up_for(tmp_path, monkeypatch):
    def fail(self, models):
        raise RunError("a worker died")

    for _ in range(2):  # after the first epoch, and after the last
        with monkeypatch.context() as patch, pytest.raises(RunError, match="a worker died"):
            patch.setattr(Evaluator, "__call__", fail)
            train(tmp_path / "resumed", *SHORT)
        resumed = train(tmp_path / "resumed", *SHORT, f"train.stop_at_step={len(Run.open(tmp_path / 'resumed').steps)}")
    straight = train(tmp_path / "straight", *SHORT)
    assert_same_bits(resumed, straight)
    assert (resumed.evals, resumed.status) == (straight.evals, "finished")


def train_until_rank_1_fails_in_evaluation(folder):
    own_share = Evaluator._local_share

    def fail_on_rank_1(self, forwards):
        if os.environ["RANK"] == "1":
            raise RunError("out of memory")
        return own_share(self, forwards)

    Evaluator._local_share = fail_on_rank_1
    train(folder, *SHORT, "device.timeout_minutes=1")


def test_an_evaluation_that_fails_on_another_rank_loses_nothing(tmp_path):
    first, second = (child.outcome() for child in start_world(2, train_until_rank_1_fails_in_evaluation, tmp_path))
    assert isinstance(first, RunError) and str(second) == "out of memory"
    assert saved_steps(tmp_path / "checkpoints") == [9]


def test_a_fine_tuned_run_takes_its_sources_preprocessing_and_then_outlives_it(tmp_path):
    source = train(tmp_path / "source", "data.mean=[0.1,0.2,0.3]", "train.stop_at_step=1")
    start = f"model.checkpoint={source.dir}/checkpoints/step-00000001.safetensors"
    assert train(tmp_path / "tuned", start, "train.stop_at_step=1").config.data.mean == [0.1, 0.2, 0.3]
    assert resolve(load_config(source.dir, ["data.image_size=56"])).data.eval_size == 56
    shutil.rmtree(source.dir)
    assert len(train(tmp_path / "tuned", start, "train.stop_at_step=2").steps) == 2


def test_the_stored_config_repeats_the_run(tmp_path, monkeypatch):
    first = train(tmp_path / "first", "train.stop_at_step=3")
    monkeypatch.chdir(tmp_path)
    again = fit(load_config(first.dir / "config.yaml"), quiet=True)
    assert again.dir.parent == Path("runs")
    assert_same_bits(Run.open(again.dir), first)


def test_a_short_trial_of_the_fault_test(tmp_path):
    faults = ["SIGKILL in a save", "training data away, brief", "closed stdout"]
    outcome = Bench(tmp_path, len(faults)).run(Trial("short", ONE_PROCESS, faults))
    assert (outcome.failure, outcome.struck) == (None, faults), outcome.output


@pytest.mark.xla
def test_from_one_process_to_eight_xla_devices_to_two_processes(tmp_path):
    settings = ("model.args.depth=1", "train.ema_decay=0.9", *DROPOUT)
    train(tmp_path / "moved", *settings, "train.stop_at_step=10")
    xla = ("device.backend=xla", "train.grad_checkpointing=true")
    on_xla(8, train, tmp_path / "moved", *settings, *xla, "train.stop_at_step=20")
    moved = train_on(2, tmp_path / "moved", *settings, "train.stop_at_step=30")
    assert_lockstep(moved, train(tmp_path / "straight", *settings, "train.stop_at_step=30"))
    assert [(leg["plan"]["backend"], leg["plan"]["devices"]) for leg in moved.legs] == [
        ("cpu", 1),
        ("xla", 8),
        ("cpu", 2),
    ]


def test_a_format_1_run_keeps_resuming(tmp_path):
    """Never regenerate the fixture: it stands for what users have on disk."""
    fixture = Path(__file__).parent / "fixtures"
    folder = shutil.copytree(fixture / "run-v1", tmp_path / "run")
    assert Run.open(folder).manifest["format_version"] == 1
    fit(load_config(folder, [f"run.dir={folder}", "train.stop_at_step=12"]), quiet=True)
    resumed = Run.open(folder)
    assert resumed.legs[-1]["start_step"] == 6
    assert_lockstep(resumed, Run(fixture / "run-v1-continued", {}))


class TestRefusals:
    def test_a_changed_recipe_is_shown_and_nothing_is_touched(self, tmp_path):
        train(tmp_path, "train.stop_at_step=2")
        before = files(tmp_path)
        with pytest.raises(UserError, match=r"(?s)seed: 0 -> 1.*optim.lr: 0.002 -> 0.1.*model.checkpoint="):
            train(tmp_path, "optim.lr=0.1", "seed=1")
        assert files(tmp_path) == before

    def test_changed_data(self, tmp_path):
        from tests.data.support import write_folder

        for split in ("train", "val"):
            write_folder(tmp_path / "data" / split, per_class=3)
        settings = (f"data.root={tmp_path / 'data'}", "train.global_batch=4", "train.stop_at_step=1")
        train(tmp_path / "run", *settings)
        next((tmp_path / "data" / "train").glob("*/*")).unlink()
        with pytest.raises(UserError, match=r"the train images: 9 .* -> 8 "):
            train(tmp_path / "run", *settings)

    @pytest.mark.parametrize("steps", [1, 9], ids=["stopped", "finished"])
    def test_another_own_model(self, tmp_path, steps):
        def flat(outputs=10, bias=True):
            return nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, outputs, bias))

        settings = (*SHORT, "train.epochs=1", f"train.stop_at_step={steps}")
        status = train(tmp_path, *settings, model=flat).status
        assert status == ("finished" if steps == 9 else "stopped")
        before = files(tmp_path)
        others = {"[10] -> [11]": lambda: flat(11), "[10] -> None": flat(bias=False), "Sequential -> model.name": None}
        for change, other in others.items():
            with pytest.raises(UserError, match=re.escape(change)):
                train(tmp_path, *settings, model=other)
        assert files(tmp_path) == before
        assert train(tmp_path, *settings, model=flat()).status == status
        (tmp_path / "weights.safetensors").unlink()
        assert train(tmp_path, *settings, model=flat).status == status

    def test_a_folder_with_other_peoples_files(self, tmp_path):
        (tmp_path / "config.yaml").write_text("mine")
        with pytest.raises(UserError, match="would be overwritten"):
            train(tmp_path)
        assert (tmp_path / "config.yaml").read_text() == "mine"

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            (["data.eval_size=30"], "data.eval_size=30"),
            ([*RESNET, "model.bn_group=1"], "groups of 2 or more"),
            (["model.name=foo:bar"], "model.name"),
        ],
    )
    def test_what_would_fail_later_fails_before_the_first_step(self, tmp_path, settings, message):
        with pytest.raises(UserError, match=message):
            train(tmp_path / "run", *settings)
        assert not (tmp_path / "run").exists()

    def test_a_newer_format(self, tmp_path):
        (tmp_path / "manifest.json").write_text('{"format_version": 3}')
        with pytest.raises(UserError, match="upgrade"):
            train(tmp_path)

    def test_a_second_writer(self, tmp_path):
        first = Child(train, tmp_path, "run.log_every=1")
        try:
            wait_for_steps(tmp_path, 1)
            with pytest.raises(UserError, match=f"process {first.process.pid} .* is writing"):
                train(tmp_path)
        finally:
            first.process.terminate()
        assert first.result().status == "interrupted"


class TestCheckpoints:
    def test_the_last_few_and_the_best_are_kept(self, tmp_path):
        # The first epoch is the best, since the LR is 0 from then on.
        frozen = ("schedule.cooldown_epochs=1", "schedule.min_lr=0")
        run = train(tmp_path, *SHORT, *frozen, "run.checkpoint_steps=2", "run.keep_checkpoints=2")
        assert (saved_steps(tmp_path / "checkpoints"), run.manifest["best_step"]) == ([18, 16, 9], 9)

    def test_by_minutes(self, tmp_path):
        train(tmp_path, "run.checkpoint_minutes=1e-9", "train.stop_at_step=3")
        assert saved_steps(tmp_path / "checkpoints") == [3, 2, 1]

    @pytest.mark.parametrize("damage", ["flip", "truncate", "empty"])
    def test_a_damaged_one_is_named_and_the_previous_one_used(self, tmp_path, capsys, damage):
        train(tmp_path / "run", "run.checkpoint_steps=2", "train.stop_at_step=4")
        path = tmp_path / "run" / "checkpoints" / "step-00000004.safetensors"
        content = bytearray(path.read_bytes())
        content[-99] ^= 1
        path.write_bytes({"flip": content, "truncate": content[:5000], "empty": b""}[damage])
        with (tmp_path / "run" / "steps.jsonl").open("a") as log:
            log.write('{"step": 5, "l')
        fit(tiny("train.stop_at_step=6", f"run.dir={tmp_path / 'run'}"))
        assert f"{path} is damaged" in capsys.readouterr().out
        assert path.with_suffix(".damaged").exists()
        assert_same_bits(Run.open(tmp_path / "run"), train(tmp_path / "straight", "train.stop_at_step=6"))

    def test_with_no_sound_one_the_run_is_not_silently_restarted(self, tmp_path):
        train(tmp_path, "train.stop_at_step=2")
        (tmp_path / "checkpoints" / "step-00000002.safetensors").write_bytes(b"")
        with pytest.raises(UserError, match="no sound checkpoint"):
            train(tmp_path)
        shutil.rmtree(tmp_path / "checkpoints")
        with pytest.raises(UserError, match="reached step 2"):
            train(tmp_path)
        assert len(Run.open(tmp_path).steps) == 2

    def test_a_full_disk_keeps_what_was_there(self, tmp_path):
        train(tmp_path / "run", "train.stop_at_step=2")
        before = files(tmp_path / "run" / "checkpoints")
        with pytest.raises(RunError, match=f"{os.strerror(errno.EFBIG)}. The earlier checkpoints are intact"):
            Child(train_with_little_room, tmp_path / "run").result()
        assert files(tmp_path / "run" / "checkpoints") == before
        resumed = train(tmp_path / "run", "train.stop_at_step=5")
        assert_same_bits(resumed, train(tmp_path / "straight", "train.stop_at_step=5"))


def train_with_little_room(folder):
    """The kernel fails the write part-way, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
    train(folder, "train.stop_at_step=4", "run.retry_seconds=0.1")


def run_command(folder):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    return main(["train", *TINY, "run.log_every=1", f"run.dir={folder}"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_one_rank_saves_on_all(tmp_path, number):
    ranks = start_world(2, run_command, tmp_path / "run")
    wait_for_steps(tmp_path / "run", 3)
    os.kill(ranks[1].process.pid, number)
    assert [rank.result() for rank in ranks] == [128 + number] * 2
    run = Run.open(tmp_path / "run")
    assert (run.status, saved_steps(run.dir / "checkpoints")) == ("interrupted", [len(run.steps)])


def train_with_a_signal_in_an_epochs_last_step(folder):
    step = Stepper.__call__

    def call(self, batch, lr):
        if (batch.step, os.environ["RANK"]) == (8, "1"):
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, batch, lr)

    Stepper.__call__ = call
    return train(folder, *SHORT)


def test_a_signal_does_not_wait_for_an_evaluation(tmp_path):
    run, _ = in_world(2, train_with_a_signal_in_an_epochs_last_step, tmp_path)
    assert (run.status, saved_steps(tmp_path / "checkpoints"), run.evals) == ("interrupted", [9], [])


def train_with_a_signal_during_the_last_save(folder):
    save, close, closing = Checkpointer._write, Checkpointer.close, threading.Event()

    def late_save(*args):
        closing.wait()
        os.kill(os.getpid(), signal.SIGTERM)
        save(*args)

    Checkpointer._write, Checkpointer.close = late_save, lambda *args: closing.set() or close(*args)
    return fit(tiny("train.stop_at_step=2", f"run.dir={folder}"), quiet=True)


def test_a_signal_lets_the_last_save_finish(tmp_path):
    result = Child(train_with_a_signal_during_the_last_save, tmp_path).result()
    assert (result.status, result.signal, saved_steps(tmp_path / "checkpoints")) == ("stopped", signal.SIGTERM, [2])


def test_a_dead_rank_ends_the_others(tmp_path):
    ranks = start_world(2, train, tmp_path, "run.log_every=1")
    wait_for_steps(tmp_path, 3)
    ranks[1].process.kill()
    with pytest.raises(RunError, match="lost contact"):
        ranks[0].result()


DIES_ONCE = """
import os, signal, sys
from xbench.cli import main
from xbench.train.evaluator import Evaluator
from xbench.train.stepper import Stepper

step = Stepper.__call__
def call(self, batch, lr):
    if batch.step == 7 and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, batch, lr)
Stepper.__call__ = call
sys.exit(main(["train", *sys.argv[1:]]))
"""


def test_max_restarts_recovers_by_itself(tmp_path):
    (tmp_path / "dies_once.py").write_text(DIES_ONCE)
    settings = ("run.checkpoint_steps=3", "train.stop_at_step=10")
    command(*TORCHRUN, "--nproc_per_node=2", "--max-restarts=1", "dies_once.py", *TINY, *settings, cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()  # even with no run.dir
    assert [leg["start_step"] for leg in Run.open(folder).legs] == [0, 6]
    assert_same_bits(Run.open(folder), train_on(2, tmp_path / "straight", *settings))


def train_with_a_poisoned_step(folder, what, *overrides):
    """Only the last rank goes wrong, at step 5."""
    original = Stepper.__call__

    def call(self, batch, lr):
        if batch.step != 4 or self.backend.world.rank != self.backend.world.size - 1:
            return original(self, batch, lr)
        head = self.model.head
        poison = head.register_forward_hook if what == "loss" else head.weight.register_hook
        with poison(lambda *args: args[-1] * float("inf")):
            return original(self, batch, lr)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "__call__", call)
        return train(folder, "run.checkpoint_steps=3", "train.stop_at_step=9", *overrides)


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_non_finite_values_stop_all_ranks_and_spare_the_checkpoint(tmp_path, what):
    for rank in start_world(2, train_with_a_poisoned_step, tmp_path, what):
        with pytest.raises(RunError, match=f"the {what} is .* at step 5,"):
            rank.result()
    run = Run.open(tmp_path)
    assert (run.status, saved_steps(tmp_path / "checkpoints"), run.steps[-1]["grad_norm"]) == ("failed", [3], None)
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


def test_weights_that_overflow_in_the_last_update_are_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("xbench.train.schedule.Schedule.__call__", lambda self, step: 1e39)
    huge = (
        "schedule.warmup_steps=0",
        "optim.name=sgd",
        "optim.clip_norm=null",
        "train.stop_at_step=1",
    )
    with pytest.raises(RunError, match="not finite after step 1"):
        train(tmp_path, *huge)
    assert not (tmp_path / "weights.safetensors").exists()


def check_a_skipped_fp16_step(folder, runner, *overrides):
    settings = ("device.precision=amp_fp16", "run.checkpoint_steps=1", "run.keep_checkpoints=9", *overrides)
    run = runner(train_with_a_poisoned_step, folder, "gradient", *settings)
    before, after, last = (read_checkpoint(folder / "checkpoints" / f"step-{n:08d}.safetensors") for n in (4, 5, 9))
    assert run.steps[4]["grad_norm"] is None
    assert all(torch.equal(before.tensors[name], after.tensors[name]) for name in before.tensors)
    assert after.state["loss_scale"]["scale"] == before.state["loss_scale"]["scale"] / 2
    assert not torch.equal(last.tensors["model/head.weight"], after.tensors["model/head.weight"])

    runner(train, folder, *settings, "train.stop_at_step=10")
    resumed = read_checkpoint(folder / "checkpoints" / "step-00000010.safetensors")
    assert resumed.state["loss_scale"]["scale"] <= last.state["loss_scale"]["scale"]


def test_fp16_skips_an_overflowing_step_on_all_ranks(tmp_path):
    check_a_skipped_fp16_step(tmp_path, lambda *args: in_world(2, *args)[0])


def train_unlike_the_other_rank(folder):
    return train(folder, f"augment.hflip=0.{os.environ['RANK']}", "train.stop_at_step=1")


def test_ranks_check_that_they_hold_the_same_recipe(tmp_path):
    for rank in start_world(2, train_unlike_the_other_rank, tmp_path / "run"):
        with pytest.raises(UserError, match=r"augment\.hflip: 0\.0 -> 0\.1"):
            rank.result()
    assert not (tmp_path / "run").exists()


def train_own_module(folder):
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, 10))
    return train(folder, "device.exact=true", "train.stop_at_step=3", model=model)


def test_replicas_start_equal_whatever_the_global_rng_held(tmp_path):
    assert_same_bits(in_world(2, train_own_module, tmp_path / "two")[0], train_own_module(tmp_path / "one"))
