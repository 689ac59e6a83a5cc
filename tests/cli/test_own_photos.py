"""The two commands that open the README's section on fine-tuning, and `eval` on what they leave."""

import json
import os
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.data.support import encoded, picture
from tests.prediction.support import by_timm, rows_of, xbench
from tests.support import ROOT, assert_lockstep, in_world, on_xla
from xbench import Metric, Run, load_config, resolve
from xbench.model.build import build_model
from xbench.train.leaderboard import Leaderboard

COLOURS = {"blå bär": (20, 30, 200), "crème brûlée": (230, 200, 90), "sea lion": (20, 160, 60)}
SMALL = ("model.name=test_resnet", "model.pretrained=false", "data.image_size=32", "data.workers=0", "train.epochs=8")
SMALL += ("optim.lr=0.01", "train.eval_every=4", "data.max_side=40")


def readme_commands():
    block = re.search(r"^## Fine-tun.*\n\n```\n((?s:.*?))```", (ROOT / "README.md").read_text(), re.MULTILINE)[1]
    return [shlex.split(line)[1:] for line in block.splitlines()]


def photo(name, seed):
    return encoded((picture(seed, 90, 120) // 4 + np.array(COLOURS[name]) * 3 // 4).astype(np.uint8))


def write_photos(home):
    for number, name in enumerate(COLOURS):
        (home / "photos" / name).mkdir(parents=True)
        (home / "new-photos" / name).mkdir(parents=True)
        for seed in range(100 * number, 100 * number + 14):
            folder = "photos" if seed % 100 < 12 else "new-photos"
            (home / folder / name / f"Foto nº {seed}.jpg").write_bytes(photo(name, seed))


def follow_the_readme(home, backend, weights_of_another):
    """Returns what the training printed."""
    os.chdir(home)
    training, predicting = readme_commands()
    printed = xbench(*training, *SMALL, f"device.backend={backend}").out
    here = f"device.backend={backend}", "data.workers=0"
    xbench(*predicting, *here)
    xbench("predict", weights_of_another, "new-photos", "--best", "--out", "of another.csv", *here)
    return printed


def rows(path):
    return rows_of(path.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    write_photos(home := tmp_path_factory.mktemp("home"))
    (printed,) = in_world(1, follow_the_readme, home, "cpu", "runs/mine")
    assert "no validation split, so data.val_fraction holds out 10%: 3 of 36 images" in printed
    return home


def test_new_photos_get_their_classes(home):
    assert (home / "predictions.csv").read_text(encoding="utf-8").startswith("image,prediction,confidence\n")
    predicted = {row["image"]: row["prediction"] for row in rows(home / "predictions.csv")}
    assert predicted == {str(path.relative_to(home)): path.parent.name for path in home.glob("new-photos/*/*")}


@pytest.mark.parametrize("layout", ["two processes", pytest.param("xla", marks=pytest.mark.xla)])
def test_other_layouts_train_alike_and_predict_the_same(layout, home, tmp_path):
    write_photos(tmp_path)
    if layout == "xla":
        on_xla(2, follow_the_readme, tmp_path, "xla", home / "runs/mine")
    else:
        in_world(2, follow_the_readme, tmp_path, "cpu", home / "runs/mine")
    assert_lockstep(Run.open(tmp_path / "runs/mine"), Run.open(home / "runs/mine"), tolerance=2e-3)
    expected = rows(home / "predictions.csv")
    for own, same_weights, row in zip(
        *map(rows, (tmp_path / "predictions.csv", tmp_path / "of another.csv")), expected, strict=True
    ):
        assert (own["image"], own["prediction"]) == (row["image"], row["prediction"])
        assert (same_weights["image"], same_weights["prediction"]) == (row["image"], row["prediction"])
        assert float(same_weights["confidence"]) == pytest.approx(float(row["confidence"]), abs=1e-5)


def test_predictions_follow_the_reduction_of_large_photos(home, tmp_path):
    xbench("export", home / "runs/mine", "--best", "--out", tmp_path / "model")
    reduced = []
    for number, row in enumerate(rows(home / "predictions.csv")):
        image = Image.open(home / row["image"])
        image.draft(None, (40, 40))
        reduced.append(tmp_path / f"{number}.png")
        image.resize((53, 40), Image.Resampling.BICUBIC).save(reduced[-1])
    expected = by_timm(tmp_path / "model", reduced)[0].softmax(1).amax(1).tolist()
    for model in (home / "runs/mine", "--best"), (tmp_path / "model",):
        done = xbench("predict", *model, home / "new-photos", "device.backend=cpu", "data.workers=0")
        assert [float(row["confidence"]) for row in done.rows] == pytest.approx(expected, abs=2e-6)


def test_eval_scores_the_hold_out_of_the_runs_photos_and_all_of_others(home, tmp_path):
    def count(*settings):
        done = xbench("eval", home / "runs/mine", "--json", "device.backend=cpu", "data.workers=0", *settings)
        return done.lines[0]["count"], done.err

    moved = shutil.copytree(home / "photos", tmp_path / "moved")
    assert count()[0] == count(f"data.root={moved}")[0] == 3
    images, said = count(f"data.root={home / 'new-photos'}")
    assert images == 6
    assert "all of its 6 images are scored" in said
    assert "warning" not in said
    xbench("pack", home / "new-photos", tmp_path / "pack")
    assert count(f"data.root={tmp_path / 'pack'}")[0] == 6

    for seed in range(900, 904):
        (moved / f"sea lion/{seed}.jpg").write_bytes(photo("sea lion", seed))
    assert "33 of the 40 validation images are also trained on" in count(f"data.root={moved}")[1]
    assert "15 of the 18 validation images are also trained on" in count("data.val_fraction=0.5")[1]


def test_eval_warns_if_the_runs_photos_have_changed(tmp_path):
    write_photos(tmp_path)
    settings = *SMALL, "device.backend=cpu", "train.stop_at_step=1", f"data.root={tmp_path / 'photos'}"
    xbench("train", "--config", "finetune", *settings, f"run.dir={tmp_path / 'run'}")
    shutil.copytree(tmp_path / "new-photos", tmp_path / "photos", dirs_exist_ok=True)
    for path in sorted(tmp_path.glob("photos/*/*"))[:8]:
        path.unlink()
    assert "may have been trained on" in xbench("eval", tmp_path / "run", "device.backend=cpu").err


@pytest.mark.parametrize("task", ["multilabel", "regress"])
def test_a_table_trains_the_other_tasks(task, home, tmp_path):
    table = "".join(
        f"{path.stem};{int('b' in path.parent.name)};{int('è' in path.parent.name)}\n"
        for path in home.glob("photos/*/*")
    )
    (tmp_path / "labels.csv").write_text(f"Image;B;Accent\n{table}", encoding="utf-8")
    data = f"data.root={home / 'photos'}", f"data.labels={tmp_path / 'labels.csv'}", "data.label_column=[b,accent]"
    run = f"run.dir={tmp_path / 'run'}", "device.backend=cpu", "augment.label_smoothing=0", "train.epochs=20"
    trained = xbench("train", "--config", "finetune", "--json", *SMALL, *data, *run, f"train.task={task}").lines[0]
    assert xbench("eval", tmp_path / "run", "--json", "device.backend=cpu").lines[0] == pytest.approx(
        trained["last_eval"]
    )
    found = xbench("predict", tmp_path / "run", home / "new-photos", "device.backend=cpu", "data.workers=0").rows[::2]
    if task == "multilabel":
        assert [row["prediction"] for row in found] == ["B", "B;Accent", ""]
        assert "no image has the label 'Accent'" in xbench("eval", tmp_path / "run", "data.label_column=[b]").err
        assert "add train.task=multilabel" in xbench("eval", tmp_path / "run", "--config", "finetune", status=2).err
    else:
        numbers = [[float(row[f"prediction_{name}"]) > 0.5 for name in ("B", "Accent")] for row in found]
        assert numbers == [[1, 0], [1, 1], [0, 0]]


def test_an_output_never_replaces_a_table_of_labels_or_a_runs_file(home, tmp_path):
    (table := tmp_path / "labels.csv").write_text("kept")
    for file, why in ((table, "one of the inputs"), (home / "runs/mine/mistakes.json", "belongs to the run")):
        content = file.read_bytes()
        for flag in ("--predictions", "--per-class"):
            assert why in xbench("eval", home / "runs/mine", f"data.labels={table}", flag, file, status=2).err
        assert file.read_bytes() == content
    assert "would hold CSV" in xbench("predict", home / "runs/mine", home, "--out", tmp_path / "p.tsv", status=2).err


def test_an_export_of_bare_weights_does_not_claim_a_task(home, tmp_path):
    shutil.copy(home / "runs/mine/weights.safetensors", tmp_path)
    xbench("export", tmp_path / "weights.safetensors", "model.name=test_resnet", "--out", tmp_path / "model")
    assert "task" not in json.loads((tmp_path / "model/config.json").read_text())["xbench"]


def test_an_export_keeps_its_head_only_for_its_own_classes(home, tmp_path):
    xbench("export", home / "runs/mine", "--out", tmp_path / "model")
    config, exported = (
        load_config("finetune", [f"model.name=local-dir:{tmp_path / 'model'}"]),
        Run.open(home / "runs/mine").weights(),
    )
    for classes, keeps_head in ((list(COLOURS), True), (list(COLOURS)[::-1], False)):
        built = build_model(resolve(config), classes)
        weights = built.module.state_dict()
        assert [name for name in exported if not weights[name].equal(exported[name])] == (
            [] if keeps_head else ["fc.bias", "fc.weight"]
        )
        assert bool(built.notes) != keeps_head


def test_an_export_of_a_model_that_is_published_without_a_head(home, tmp_path):
    model = "model.name=vit_small_patch14_dinov2", "model.args={depth: 1, embed_dim: 12}", "data.image_size=28"
    settings = *SMALL, *model, "device.backend=cpu", "train.stop_at_step=1", f"data.root={home / 'photos'}"
    xbench("train", "--config", "finetune", *settings, f"run.dir={tmp_path / 'run'}")
    xbench("export", tmp_path / "run", "--out", tmp_path / "model")
    assert by_timm(tmp_path / "model", [next(home.glob("new-photos/*/*"))])[0].shape == (1, len(COLOURS))


def test_of_evaluations_that_tie_the_lower_loss_is_best():
    board = Leaderboard(Metric("top1"))
    scores = [(90, 0.1), (100, 0.8), (100, 0.3), (100, 0.3), (100, 0.5), (float("nan"), 0.0)]
    assert [board.add({"top1": top1, "loss": loss}) for top1, loss in scores] == [True] * 3 + [False] * 3
