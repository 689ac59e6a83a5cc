import json
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models import VisionTransformer
from timm.scheduler import CosineLRScheduler, StepLRScheduler

from tests.support import TINY
from xbench import Schedule, UserError, load_config, override, scale_lr
from xbench.cli import main
from xbench.config import Config
from xbench.config.batching import bn_group, cut_batch
from xbench.config.scaling import scale
from xbench.train import trainer

SMALL_DEIT = ("--config", "deit_small", "model.args.depth=1")


def dry_run(capsys, *args):
    assert main(["train", "--dry-run", *args]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("backend", "precision"), [("cuda", "amp_"), ("xla", "amp_bf16"), ("cpu", "fp32")], ids=["cuda", "xla", "cpu"]
)
def test_a_dry_run_needs_neither_data_nor_devices(capsys, backend, precision):
    text = dry_run(capsys, *SMALL_DEIT, "data.root=/nowhere", f"device.backend={backend}", "--devices", "4")
    assert "5e-4 x 1024/512 = 1e-3, linear" in text
    assert "1024 = 4 x 128 x 2" in text
    assert f"precision  {precision}" in text


@pytest.mark.parametrize("name", ["vit_large_patch16_224", "resnet50", "convnext_tiny"])
def test_a_dry_run_makes_no_weights(name):
    plan, model = dry_run_and_its_model(name)
    assert {parameter.device.type for parameter in model.parameters()} == {"meta"}
    assert plan.parameters == {"vit": 304_326_632, "res": 25_557_032, "con": 28_589_128}[name[:3]]  # timm's tables


def test_a_model_that_needs_values_is_still_planned(monkeypatch):
    forward = VisionTransformer.forward
    monkeypatch.setattr(VisionTransformer, "forward", lambda self, x: forward(self, x + x.max().item()))
    _, model = dry_run_and_its_model("test_vit")
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}


def dry_run_and_its_model(name):
    with patch.object(trainer, "build_optimizer", wraps=trainer.build_optimizer) as build:
        plan = trainer.dry_run(load_config("deit_small", [f"model.name={name}"]))
    return plan, build.call_args.args[1]


def test_a_run_starts_with_the_dry_runs_plan(capsys, tmp_path):
    args = (*TINY, "train.stop_at_step=1", f"run.dir={tmp_path / 'run'}")
    plan = dry_run(capsys, *args)
    assert not (tmp_path / "run").exists()
    assert main(["train", *args]) == 0
    output = capsys.readouterr().out
    assert output.startswith(plan)
    assert "images/s" in output and "data wait" in output and "left" in output and "\x1b" not in output


def test_the_adam_and_ema_rules_are_shown(capsys):
    text = dry_run(capsys, *SMALL_DEIT, "optim.scale_adam=true", "optim.scale_ema=true", "optim.lr_scaling=sqrt")
    assert "5e-4 x sqrt(1024/512) = 7.071e-4, sqrt" in text
    assert "1 - 1024/512 x (1 - 0.9) = 0.8, 1 - 1024/512 x (1 - 0.999) = 0.998" in text
    assert "1e-8 / sqrt(1024/512) = 7.071e-9" in text
    assert "0.99996 ^ (1024/512) = 0.99992" in text


def test_a_run_too_short_for_its_ema_is_warned_of(capsys):
    notes = json.loads(dry_run(capsys, "train.ema_decay=0.9998", "train.ema_warmup=false", "--json"))["notes"]
    assert any("EMA is still 88% the initial weights" in note for note in notes)  # 0.9998 ** 630


@pytest.mark.parametrize(
    "item", ["model.args.dept=3", "optim.name=adamx", "optim.args.nope=1", "augment.policy=auto", "train.epoch=1"]
)
def test_a_mistake_is_one_message_and_status_2(capsys, item):
    assert main(["train", "--dry-run", item]) == 2
    error = capsys.readouterr().err
    assert error.startswith("xbench: error:") and item.split("=")[0].rsplit(".", item.count("args"))[0] in error


def test_scaling_counts_the_global_batch_not_the_micro_batch():
    config = load_config("deit_small", ["train.global_batch=2048", "train.micro_batch=16"])
    assert (scale(config).peak_lr, scale(config).warmup_lr, scale(config).min_lr) == (2e-3, 1e-6, 1e-5)
    floors = scale(override(config, ["optim.scale_warmup_and_min_lr=true"]))
    assert (floors.warmup_lr, floors.min_lr) == (4e-6, 4e-5)
    assert [scale_lr(1.0, 1024, 256, rule) for rule in ("linear", "sqrt", "none")] == [4, 2, 1]
    with pytest.raises(UserError, match=r"up to train\.global_batch=5120"):
        scale(override(config, ["optim.scale_adam=true", "train.global_batch=8192"]))


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("name", ["cosine", "step"])
def test_per_step_schedules_equal_timms(name, prefix):
    keys = ["train.epochs=10", "schedule.warmup_epochs=2", "schedule.min_lr=1e-5", "schedule.decay_epochs=3"]
    config = override(Config(), [*keys, f"schedule.name={name}", f"schedule.warmup_prefix={prefix}"])
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    warmup = {"warmup_t": 14, "warmup_lr_init": 1e-6, "warmup_prefix": prefix}
    theirs = {
        "cosine": CosineLRScheduler(optimizer, 70 - 14 * prefix, lr_min=1e-5, **warmup),
        "step": StepLRScheduler(optimizer, 21, 0.1, **warmup),
    }[name]
    assert [*map(Schedule(config, 7), range(70))] == pytest.approx([theirs._get_lr(t)[0] for t in range(70)], rel=1e-9)


def test_a_constant_schedule_per_epoch():
    keys = ["schedule.name=constant", "schedule.per=epoch", "schedule.warmup_epochs=2", "schedule.warmup_lr=0"]
    assert [*map(Schedule(override(Config(), keys), 2), range(8))] == [0, 0, 5e-4, 5e-4, *[1e-3] * 4]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    groups=st.integers(4, 40),
    group=st.sampled_from([1, 3, 8]),
    processes=st.integers(1, 4),
    local=st.sampled_from([None, 1, 4, 8]),
    limit=st.none() | st.integers(8, 50),
)
def test_every_slot_is_in_exactly_one_pass(groups, group, processes, local, limit):
    """`local` is an XLA host's device count, so this covers the slicing of a multi-host TPU."""
    config = override(Config(), {"train.global_batch": groups * group, "train.micro_batch": limit})
    cut = cut_batch(config, processes, processes * (local or 1), static=bool(local), group=group)
    passes = [slots for own in cut.passes for slots in own]
    assert [slot for slots in passes for slot in slots] == list(range(groups * group))
    assert all(slots.start % group == 0 and len(slots) % group == 0 and len(slots) <= cut.rows for slots in passes)
    assert cut.micro_batch <= (limit or cut.rows)
    if local:
        assert len(set(map(len, cut.passes))) == 1
        assert cut.padded_rows % local == cut.padded_rows % group == 0
    else:
        assert all(passes)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    groups=st.integers(1, 6),
    group=st.sampled_from([2, 7, 30, 32]),
    processes=st.integers(1, 20),
    local=st.sampled_from([None, 1, 4]),
    limit=st.none() | st.integers(1, 40),
)
def test_a_group_that_spans_processes_is_in_one_pass_of_one_team(groups, group, processes, local, limit):
    config = override(Config(), {"train.global_batch": groups * group, "train.micro_batch": limit})
    try:
        cut = cut_batch(config, processes, processes * (local or 1), static=bool(local), group=group)
    except UserError:
        assert local or groups * group < processes or (limit and (limit == 1 or limit * processes < group))
        return
    assert sorted(slot for rank in range(processes) for slot in cut.slots(rank)) == list(range(groups * group))
    assert all(cut.slots(rank) for rank in range(processes)) and cut.micro_batch <= (limit or cut.rows)
    alone = [range(rank, rank + 1) for rank in range(processes)]
    is_shared = local and any(len(slots) % group for own in cut.passes for slots in own)
    for team in [range(processes)] if is_shared else cut.teams or alone:
        for parts in zip(*(cut.passes[rank] for rank in team), strict=True):
            together = [slot for slots in parts for slot in slots]
            assert together == list(range(parts[0].start, parts[0].start + len(together)))
            assert len(together) % group == parts[0].start % group == 0
            assert not cut.teams or (len(together) == group and all(parts))


@pytest.mark.parametrize(
    ("recipe", "devices", "line"),
    [("resnet50", 16, "256 = 16 x 16 x 1"), ("finetune", 4, "32 = 4 x 8 x 1"), ("resnet50", 12, "in 12 x at most 32")],
)
def test_shipped_recipes_take_more_processes_than_they_have_groups(capsys, recipe, devices, line):
    text = dry_run(capsys, "--config", recipe, "device.backend=cuda", "--devices", str(devices))
    assert line in text and "BatchNorm over groups of 32 that span up to" in text


def test_batchnorm_groups_that_cannot_be_kept_are_refused():
    sizes = [bn_group(override(Config(), {"train.global_batch": batch})) for batch in (256, 50, 37, 8)]
    assert sizes == [32, 25, 37, 8]
    with pytest.raises(UserError, match="keep the recipe, use 2 devices, or raise it to 32 "):
        cut_batch(override(Config(), ["train.micro_batch=16"]), 1, 1, group=32)
    assert cut_batch(override(Config(), ["train.micro_batch=16"]), 2, 2, group=32).micro_batch == 16
    with pytest.raises(UserError, match="runs on 1 to 1 processes"):
        cut_batch(override(Config(), ["train.global_batch=32", "device.exact=true"]), 2, 2, group=32)
    with pytest.raises(UserError, match="must divide"):
        bn_group(override(Config(), ["model.bn_group=24"]))
