"""A script's parts are part of its run: resuming, `diff`, `stats` and the commands know when they change."""

import json
import linecache
import re
import runpy
import sys
from argparse import Namespace
from functools import partial

import pytest
import timm
import torch
from torch import nn
from torchvision.transforms import v2

import xbench
from examples.own_loss import focal_loss
from tests.support import command, train
from tests.tasks.cases import albumentations_pipeline, colours, network, torchvision_pipeline, train_case, train_small
from xbench import UserError
from xbench.cli import main
from xbench.compare.diff import diff
from xbench.fingerprint.walk import fingerprint
from xbench.train.parts import Parts

SCRIPT = """
import argparse, logging, os, torch
args, log = argparse.Namespace(gamma=2.0, shift=7, out="here"), logging.getLogger("first")
weights, calls = torch.tensor([1.0, 2.0]), []

def helper(x):
    return x.exp()

class Scaled(torch.nn.Module):
    power = 2
    def __init__(self, scale):
        super().__init__()
        self.scale, self.args = scale, args
    def forward(self, x):
        return self.scale * x**self.power - self.args.shift

def make(floor, unused="a"):
    scaled, pick = Scaled(3), [lambda x: x + 1, lambda x: x + 2][0]
    def loss(logits, targets, eps=1e-6):
        calls.append(os.environ.get("HOME"))
        log.debug("called")
        return pick(scaled(helper(logits)) ** args.gamma * weights).clamp(floor) + eps
    return loss

part = make(0.1)
"""


def fingerprint_of(source, path):
    path.write_text(source)
    return fingerprint(runpy.run_path(str(path))["part"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ eps", "- eps"),
        ("eps=1e-6", "eps=1e-5"),
        ("gamma=2.0", "gamma=1.5"),
        ("[1.0, 2.0]", "[1.0, 2.01]"),
        ("shift=7", "shift=8"),
        ("x.exp()", "x.abs()"),
        ("make(0.1)", "make(0.2)"),
        ("Scaled(3)", "Scaled(4)"),
        ("power = 2", "power = 3"),
        ("self.scale * x", "self.scale + x"),
        ("2][0]", "2][1]"),
    ],
)
def test_a_change_of_code_or_of_a_value_that_it_reads_shows(tmp_path, old, new):
    assert fingerprint_of(SCRIPT, tmp_path / "a.py") != fingerprint_of(SCRIPT.replace(old, new), tmp_path / "b.py")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def helper(x):", '\n\n# why\ndef helper(x: torch.Tensor):  # note\n    """What it does."""'),
        ("x.exp()", "(\n        x.exp( )\n    )"),
        ('out="here"', 'out="there"'),
        ('unused="a"', 'unused="b"'),
        ('"first"', '"second"'),
        (", []", ", [1, 2]"),
        ("[1.0, 2.0]", "[1.0, 2.0000002]"),
        ("x + 2", "x + 3"),
    ],
)
def test_comments_layout_and_what_it_does_not_read_do_not(tmp_path, old, new):
    assert old in SCRIPT
    assert fingerprint_of(SCRIPT, tmp_path / "a.py") == fingerprint_of(SCRIPT.replace(old, new), tmp_path / "b.py")


@pytest.mark.parametrize(
    "template",
    [
        "import functools\n@functools.lru_cache\ndef scale(): return N\ndef part(x): return scale() * x",
        "import functools\nclass A:\n    @functools.cached_property\n    def s(self): return N\npart = A()",
        "import enum\nclass E(enum.Enum):\n    A = N\ndef part(x, e=E.A): return x * e.value",
        "from fractions import Fraction\ndef part(x, f=Fraction(1, N)): return x * f",
        "import typing\nclass A(typing.NamedTuple):\n    def __call__(self): return N\npart = A()",
        "import numpy\npart = numpy.array([None, N])",
        "import torch\npart = torch.ones(1, requires_grad=True)\npart.register_hook(lambda g: g * N)",
        "get = {0: N}.get\ndef part(x): return get(x)",
        "import torch\n@torch.jit.script\ndef part(x): return x * N",
        "import torch\npart = torch.eye(2).to_sparse() * N",
        "class Bag(dict):\n    __getattr__ = dict.__getitem__\nclass C:\n    def __getattr__(s, n): return {}[n]\n"
        "part = [Bag(a=N), C()]",
        "part = [N]\nfor _ in range(3000): part.append([part.pop() if len(part) > 1 else 0])",
    ],
    ids=range(12),
)
def test_a_change_shows_in_less_usual_code_too(tmp_path, template):
    files = (("a.py", "2"), ("b.py", "2"), ("c.py", "3"))
    first, again, other = (fingerprint_of(re.sub(r"\bN\b", n, template), tmp_path / name) for name, n in files)
    assert first == again != other


def test_an_import_inside_a_function_is_followed_and_an_edited_file_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    script, prints = "def part(x):\n    from my_losses import scaled\n    return scaled(x)", []
    for factor in (2, 30):
        (tmp_path / "my_losses.py").write_text(f"def scaled(x): return {factor} * x")
        linecache.clearcache()
        prints.append(fingerprint_of(script, tmp_path / "a.py"))
        stale = sys.modules.pop("my_losses").scaled
    assert prints[0] != prints[1]
    (tmp_path / "my_losses.py").write_text("def scaled(x): return 2 * x")
    linecache.clearcache()
    assert fingerprint(stale) != fingerprint(runpy.run_path(str(tmp_path / "my_losses.py"))["scaled"])


class Configured(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.scale, self.head = args, torch.tensor(args.scale), nn.LazyLinear(3)

    def forward(self, x):
        return self.head(x.flatten(1)) * self.scale


def test_a_models_constants_count_but_not_its_weights_or_settings_that_it_only_keeps(tmp_path):
    def record(**args):
        return Parts(model=Configured).records(Configured(Namespace(**args)))

    assert record(scale=1.0, workers=2) == record(scale=1.0, workers=8) != record(scale=2.0, workers=2)
    assert train_small(tmp_path, **colours() | {"model": Configured(Namespace(scale=1.0))}).status == "finished"


def test_code_without_a_file_and_a_declared_identity():
    def typed(text):
        return eval(text)

    assert (
        fingerprint(typed("lambda x: x + 1"))
        == fingerprint(typed("lambda x:x+1"))
        != fingerprint(typed("lambda x: x + 2"))
    )
    first, second = typed("lambda x: x + 1"), typed("lambda x: x + 2")
    first.identity = second.identity = "version 1"
    assert fingerprint(first) == fingerprint(second)


def library_parts():
    return [
        torchvision_pipeline(),
        albumentations_pipeline(),
        nn.CrossEntropyLoss(torch.ones(3)),
        partial(focal_loss, gamma=1),
    ]


def test_a_librarys_objects_are_known_by_their_settings_in_any_process():
    ours = list(map(fingerprint, library_parts()))
    code = "from tests.tasks.test_identity import *; print(*map(fingerprint, library_parts()))"
    assert command("-c", code, PYTHONHASHSEED="7").stdout.split() == ours
    others = (
        torchvision_pipeline((0, 0, 0)),
        albumentations_pipeline(0.4),
        nn.CrossEntropyLoss(torch.ones(3) * 2),
        focal_loss,
    )
    assert not {*ours} & {*map(fingerprint, others)}


def test_using_a_pipeline_does_not_change_what_it_is(tmp_path):
    transform = albumentations_pipeline()
    train_small(tmp_path, "train.stop_at_step=2", transform=transform, **colours())
    assert train_small(tmp_path, transform=transform, **colours()).status == "finished"


def with_relu():
    model = network()
    model[1] = nn.ReLU()
    return model


CHANGES = {
    "loss": ("own loss", {"loss": partial(focal_loss, gamma=1.0)}),
    "transform": ("albumentations", {"transform": albumentations_pipeline(flip=0.1)}),
    "model": ("own loss", {"model": with_relu}),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_changed_part_is_refused_on_resume_named_by_diff_and_kept_apart_by_stats(tmp_path, capsys, part):
    case, changes = CHANGES[part]
    first, second = train_case(case, tmp_path / "a"), train_case(case, tmp_path / "b", **changes)
    assert main(["diff", str(first.dir), str(second.dir)]) == 1
    assert f"Most likely to matter: own {part}, " in capsys.readouterr().out

    other_seed = train_case(case, tmp_path / "c", "seed=1", **changes)
    assert main(["stats", str(second.dir), str(other_seed.dir)]) == 0
    assert main(["stats", str(first.dir), str(other_seed.dir)]) == 2
    assert f"differ in the {part}, so they are not seeds" in capsys.readouterr().err

    train_case(case, tmp_path / "d", "train.stop_at_step=2")
    with pytest.raises(UserError, match=rf"the {part}: \w+ \(\w+\) -> \w+ \(\w+\)\n.*accept_changed_parts"):
        train_case(case, tmp_path / "d", **changes)
    mixed = train_case(case, tmp_path / "d", "run.accept_changed_parts=true", **changes)
    assert " then " in diff(first, mixed).findings[0].b and not mixed.config.run.accept_changed_parts


def test_a_part_that_is_added_or_left_out(tmp_path):
    own = train_small(tmp_path / "own", "train.stop_at_step=1", loss=focal_loss, **colours())
    plain = train_small(tmp_path / "plain", "train.stop_at_step=1", **colours())
    assert [(f.title, f.b) for f in diff(own, plain).findings] == [("own loss", "the recipe's")]
    with pytest.raises(UserError, match=r"the loss: focal_loss \(\w+\) -> the recipe's"):
        train_small(own.dir, **colours())
    with pytest.raises(UserError, match="the transform: the recipe's -> Identity"):
        train_small(plain.dir, transform=v2.Identity(), **colours())


def flat():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, 10))


def test_no_command_builds_the_configs_model_in_place_of_your_own(tmp_path, capsys):
    xbench.fit(
        xbench.load_config("demo", ["train.stop_at_step=1", "data.workers=0", f"run.dir={tmp_path}"]), model=flat
    )
    assert capsys.readouterr().out.startswith("model      your own Sequential, 23,530 parameters")
    for words in (["train"], ["train", "--dry-run"], ["parity", "--on=cpu", "--on=cpu:2"], ["sweep", "--dry-run"]):
        assert main([*words, "--config", str(tmp_path)]) == 2
        assert "its own model" in capsys.readouterr().err
    assert main(["train", f"run.dir={tmp_path}"]) == 2
    assert main(["train", "--dry-run", "--config", str(tmp_path), "model.name=test_resnet"]) == 0


def test_model_checkpoint_is_loaded_into_your_own_model(tmp_path):
    source = train(tmp_path / "source", "train.stop_at_step=3", model=flat)
    frozen = ("train.stop_at_step=1", "schedule.warmup_lr=0", f"model.checkpoint={source.dir}", "seed=5")
    torch.testing.assert_close(
        train(tmp_path / "next", *frozen, model=flat).weights(), source.weights(), rtol=0, atol=0
    )
    with pytest.raises(UserError, match="does not fit the model"):
        train(tmp_path / "other", *frozen, model=lambda: nn.Sequential(nn.Identity(), *flat()))


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.poisson(torch.ones_like(x)) if self.training else x


def test_diff_gives_the_plans_note_of_unkeyed_randomness_as_the_first_cause(tmp_path):
    def noisy(rows, *overrides):
        settings = ("train.stop_at_step=3", f"train.micro_batch={rows}", *overrides)
        return train(tmp_path / str(rows), *settings, model=lambda: nn.Sequential(Noise(), *flat()))

    a, b = noisy(32), noisy(8)
    assert "matter: weight decay" in diff(a, noisy(4, "optim.weight_decay=0.5")).verdict
    result = diff(a, b)
    assert "likely to matter: the layer 0 (Noise) draws randomness that xbench cannot key (poisson)" in result.verdict
    assert not result.agree and not any("changes no input" in finding.why for finding in result.findings)


def a_vit():
    sizes = {"img_size": 28, "patch_size": 7, "depth": 1, "embed_dim": 16, "num_heads": 2}
    return timm.create_model("vit_tiny_patch16_224", num_classes=10, drop_path_rate=0.1, **sizes)


def a_changed_resnet():
    model = timm.create_model("test_resnet", num_classes=10)
    model.layer1[0].act1 = nn.Tanh()
    return model


@pytest.mark.parametrize("build", [a_vit, partial(timm.create_model, "test_resnet", num_classes=10)])
def test_an_unmodified_timm_model_is_exported_and_evaluated(tmp_path, capsys, build):
    model = build()
    run = train(tmp_path / "run", "train.stop_at_step=2", model=model)
    assert main(["export", str(run.dir), "-o", str(tmp_path / "out")]) == 0
    exported, images = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True), torch.randn(2, 3, 28, 28)
    assert torch.equal(exported.eval()(images), model.eval()(images))
    capsys.readouterr()
    assert main(["eval", str(run.dir), "--json", "data.workers=0"]) == 0
    line = json.loads(capsys.readouterr().out)
    assert line["loss"] == pytest.approx(xbench.evaluate(run.config, model=model).line["loss"])


def test_a_modified_one_is_not(tmp_path, capsys):
    run = train(tmp_path / "run", "train.stop_at_step=1", model=a_changed_resnet)
    assert main(["export", str(run.dir), "-o", str(tmp_path / "out")]) == 2
    assert "your own ResNet" in capsys.readouterr().err


def test_assess_takes_a_val_set_and_matches_its_classes_by_name(tmp_path):
    run = train(tmp_path, "train.stop_at_step=20")
    config = xbench.override(run.config, {"model.checkpoint": tmp_path})
    source, whole = xbench.open_split(config.data, "val"), xbench.assess(config)

    class Reversed(list):
        classes = source.classes[::-1]

    scores = xbench.assess(config, val_set=Reversed((source.read(i), 9 - source.label(i)) for i in range(50))).scores
    assert scores.labels.tolist() == source.labels[:50].tolist()
    assert scores.losses == pytest.approx(whole.scores.losses[:50], abs=1e-5)
