import contextlib
import csv
import io
import json
import os
import shutil

import pytest
import timm
import torch
from PIL import Image

from tests.data.support import write_folder
from tests.support import ROOT, in_world, on_xla, train
from xbench.cli import main
from xbench.rundir.tensors import read_tensors
from xbench.train.stepper import Stepper

SAMPLE = os.environ.get("XBENCH_TEST_IMAGES")


def evaluate(*args):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["eval", *map(str, args), "--json"]) == 0
    return json.loads(output.getvalue() or "null")


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its val/ lacks a class, and has 5 images: fewer than 8 devices, and not a multiple of 3."""
    root = tmp_path_factory.mktemp("photos")
    for split, count in (("train", 8), ("val", 3)):
        write_folder(root / split, per_class=count)
        (root / split / "Zebra").rename(root / split / "=Zebra")
    shutil.rmtree(root / "val" / "class2")
    next((root / "val" / "class10").iterdir()).unlink()
    settings = (
        "train.global_batch=8",
        "train.epochs=3",
        "train.ema_decay=0.5",
        "data.crop_pct=0.8",
        "data.std=[0.2,0.3,0.4]",
    )
    return train(tmp_path_factory.mktemp("run"), f"data.root={root}", *settings)


def timm_predictions(model, root):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(root.glob("*/*"))
    with torch.no_grad():
        scores = model.eval()(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])).softmax(1)
    return {str(path.relative_to(root)): row for path, row in zip(paths, scores, strict=True)}


def test_eval_repeats_the_runs_own_last_line(run):
    line = {key: value for key, value in run.evals[-1].items() if not key.startswith("ema_")}
    assert line["count"] == 5
    for source in (run.dir, run.dir / "weights.safetensors", run.dir / "checkpoints" / "step-00000009.safetensors"):
        assert evaluate(source, "device.backend=cpu") == pytest.approx(line)
    assert evaluate(run.dir, "--ema", "device.backend=cpu")["loss"] == pytest.approx(run.evals[-1]["ema_loss"])


@pytest.mark.parametrize("processes", [3, 6])
def test_each_image_counts_once_on_any_number_of_processes(run, processes):
    first, *others = in_world(processes, evaluate, run.dir, "device.backend=cpu")
    assert first == pytest.approx(evaluate(run.dir, "device.backend=cpu"))
    assert others == [None] * (processes - 1)


@pytest.mark.xla
def test_and_on_more_xla_devices_than_images(run):
    assert on_xla(8, evaluate, run.dir) == pytest.approx(evaluate(run.dir, "device.backend=cpu"), abs=1e-5)


@pytest.mark.parametrize("ema", [[], ["--ema"]])
def test_plain_timm_loads_an_export_and_predicts_the_same(run, tmp_path, ema):
    assert main(["export", str(run.dir), "--out", str(tmp_path / "model"), *ema]) == 0
    model = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True)
    names = model.pretrained_cfg["label_names"]
    saved = read_tensors(run.dir / ("weights_ema.safetensors" if ema else "weights.safetensors"))[0]
    assert names == run.classes and torch.equal(model.head.weight, saved["head.weight"])

    tables = ("--predictions", tmp_path / "p.csv", "--per-class", tmp_path / "c.csv")
    line = evaluate(run.dir, *ema, *tables, "device.backend=cpu")
    expected = timm_predictions(model, ROOT / run.config.data.root / "val")
    rows = read_csv(tmp_path / "p.csv")
    assert len(rows) == 5
    for row in rows:
        (scores,) = (scores for name, scores in expected.items() if row["image"].endswith(name))
        assert row["prediction"].lstrip("'") == names[scores.argmax()]
        assert float(row["confidence"]) == pytest.approx(scores.max().item(), abs=1e-5)
    classes = read_csv(tmp_path / "c.csv")
    assert {row["class"]: row["count"] for row in classes} == {"'=Zebra": "3", "class10": "2"}  # never a formula
    assert sum(float(row["top1"]) * int(row["count"]) for row in classes) / 5 == pytest.approx(line["top1"], abs=1e-3)

    exported = (
        f"model.name=local-dir:{tmp_path / 'model'}",
        "model.pretrained=true",
        f"data.root={run.config.data.root}",
    )
    assert evaluate(*exported, "device.backend=cpu")["loss"] == pytest.approx(line["loss"])
    assert main(["export", str(run.dir), "--out", str(tmp_path / "model")]) == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["model.name=resnet18", "data.root=demo"], "there are no weights"),
        (["resnet18"], "no run or file resnet18"),
        (["{run}", "data.root=demo"], "none is known to be the class"),
        (["{run}", "--predictions", "{run}/no/such.csv"], "cannot write"),
    ],
)
def test_mistakes(run, capsys, args, message):
    assert main(["eval", *(arg.format(run=run.dir) for arg in args)]) == 2
    assert message in capsys.readouterr().err


def test_training_goes_on_in_training_mode(tmp_path, run, monkeypatch):
    modes, original = [], Stepper.__call__

    def call(self, batch, lr):
        modes.append(all(module.training for module in self.model.modules()))
        return original(self, batch, lr)

    monkeypatch.setattr(Stepper, "__call__", call)
    settings = (f"data.root={run.config.data.root}", "train.global_batch=12", "train.epochs=3", "train.eval_every=1")
    train(tmp_path, *settings, "train.stop_at_step=3")
    assert len(train(tmp_path, *settings).evals) == 3
    assert modes == [True] * 6


@pytest.mark.skipif(not SAMPLE, reason="XBENCH_TEST_IMAGES does not name the 200 ImageNet images")
def test_a_pretrained_model_on_some_synset_folders(tmp_path):
    (tmp_path / "val").symlink_to(os.path.abspath(SAMPLE))
    line = evaluate(
        "model.name=resnet18.a1_in1k", "model.pretrained=true", f"data.root={tmp_path}", "device.backend=cpu"
    )
    assert (line["top1"], line["top5"], line["count"]) == (82.5, 94.5, 200)
