"""The rows are what plain timm says of the exported folder."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from timm.models._hub import save_for_hf

import xbench as library
from tests.data.support import picture
from tests.prediction.support import CLASSES, by_timm, edited_export, predict, rows_of, xbench
from tests.support import ROOT, train
from xbench.prediction.subject import choose_model


def close(values):
    return pytest.approx(values.tolist(), abs=2e-6)


def column(rows, name):
    return [float(row[name]) for row in rows]


def entry(**settings):
    return {"version": 1, "task": "classify", "max_side": None, "apply_exif": True} | settings


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_predictions_confidences_and_features_are_timms(name, request, new, tmp_path):
    run, (folder, files) = request.getfixturevalue(name), new
    logits, features = by_timm(run.dir.with_name("export"), files)
    confidences, labels = logits.softmax(1).max(1)
    done = predict(
        run.dir, folder, "train.micro_batch=4", "--out", tmp_path / "p.csv", "--features", tmp_path / "f.npy"
    )
    text = (tmp_path / "p.csv").read_text()
    assert done.out == "" and text.startswith("image,prediction,confidence\n")
    rows = rows_of(text)
    assert [row["image"] for row in rows] == list(map(str, files))
    assert [row["prediction"] for row in rows] == [CLASSES[label].replace("=", "'=") for label in labels]
    assert column(rows, "confidence") == close(confidences) and confidences.std() > 1e-3
    ours = np.load(tmp_path / "f.npy")
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, features, atol=1e-5)


def test_every_way_to_name_the_weights_gives_the_same_rows(vit, export, new, tmp_path):
    expected = predict(vit.dir, new[0]).out
    for model in (export, f"local-dir:{export}", export / "model.safetensors", vit.dir / "weights.safetensors"):
        assert predict(model, new[0]).out == expected
    shutil.copy(vit.dir / "weights.safetensors", tmp_path / "a=b.safetensors")
    assert predict(tmp_path / "a=b.safetensors", new[0], "--config", vit.dir).out == expected


def test_top_k_in_csv_json_and_python(vit, export, new):
    probabilities, labels = by_timm(export, new[1])[0].softmax(1).topk(3)
    done = predict(vit.dir, new[0], "--top-k", 3, "--json")
    for place, suffix in enumerate(["", "_2", "_3"]):
        assert [line[f"prediction{suffix}"] for line in done.lines] == [CLASSES[label] for label in labels[:, place]]
        assert column(done.lines, f"confidence{suffix}") == close(probabilities[:, place])
    header = predict(vit.dir, new[0], "--top-k", 9).out.partition("\n")[0]
    assert header == "image,prediction,confidence," + ",".join(f"prediction_{k},confidence_{k}" for k in (2, 3, 4))
    result = library.predict(vit.dir, new[0], {"device.backend": "cpu"}, top_k=3, quiet=True)
    assert (result.rows, result.count, result.unreadable) == (done.lines, 11, {})


def test_a_multi_label_export(export, new, tmp_path):
    model = edited_export(
        export, tmp_path / "model", xbench=entry(task="multilabel"), label_names=["a;b", "c", "d", "e"]
    )
    probabilities = by_timm(model, new[1])[0].sigmoid()
    present = [[name for name, p in zip(["a;b", "c", "d", "e"], row, strict=True) if p > 0.5] for row in probabilities]
    assert max(map(len, present)) > 1
    rows = predict(model, new[0], "--top-k", 1).rows
    assert [row["prediction"] for row in rows] == ["|".join(names) for names in present]
    assert column(rows, "confidence") == close(torch.maximum(probabilities, 1 - probabilities).amin(1))
    assert column(rows, "confidence_1") == close(probabilities.amax(1))
    assert [line["prediction"] for line in predict(model, new[0], "--json").lines] == present


def test_a_regression_export_gives_its_numbers_as_they_are(export, new, tmp_path):
    model = edited_export(export, tmp_path / "model", xbench=entry(task="regress"))
    numbers, rows = by_timm(model, new[1])[0], predict(model, new[0]).rows
    assert list(rows[0]) == ["image", *(f"prediction_{name}" for name in CLASSES)] and numbers.min() < 0
    for name, expected in zip(CLASSES, numbers.T, strict=True):
        assert column(rows, f"prediction_{name}") == close(expected)
    assert "leave it out" in predict(model, new[0], "--top-k", 2, status=2).err


def test_a_scripts_regression_on_its_own_data_set(new, tmp_path):
    items = [(picture(seed, 28, 28), seed / 8) for seed in range(8)]
    settings = ("train.task=regress", "train.global_batch=8", "train.stop_at_step=1")
    run = train(tmp_path / "run", *settings, train_set=items, val_set=items)
    xbench("export", run.dir, "--out", tmp_path / "model")
    rows = predict(run.dir, new[0]).rows
    assert list(rows[0]) == ["image", "prediction"]
    assert column(rows, "prediction") == close(by_timm(tmp_path / "model", new[1])[0][:, 0])
    older = edited_export(tmp_path / "model", tmp_path / "older", xbench=None)
    assert "train.task=regress" in predict(older, new[0], status=2).err
    assert predict(older, new[0], "train.task=regress").rows == rows


def test_an_exports_settings_are_followed_unless_overridden(export, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "val" / "dog").mkdir(parents=True)
    Image.fromarray(picture(7)).save(turned := tmp_path / "val" / "dog" / "turned.jpg", exif=exif)
    as_stored = by_timm(export, [turned])[0].softmax(1)[0]  # timm never turns an image
    model = edited_export(export, tmp_path / "model", xbench=entry(apply_exif=False))
    assert column(predict(model, turned).rows, "confidence") == close(as_stored.max()[None])
    assert column(predict(model, turned, "data.apply_exif=true").rows, "confidence") != close(as_stored.max()[None])
    for source in ([model], [f"model.name=local-dir:{model}", "model.pretrained=true"]):
        (line,) = xbench("eval", *source, f"data.root={tmp_path}", "device.backend=cpu", "--json").lines
        assert line["loss"] == pytest.approx(-as_stored[CLASSES.index("dog")].log().item(), abs=1e-5)


def test_an_exports_reduction_reaches_the_config_and_no_cache_is_kept(export, tmp_path):
    model = edited_export(export, tmp_path / "model", xbench=entry(max_side=64))
    data = choose_model(model, ["data.cache_decoded_gb=2"], recipe=None, best=False, ema=False).config.data
    assert (data.max_side, data.cache_decoded_gb) == (64, 0)


@pytest.mark.parametrize(
    ("stored", "message"), [(entry(version=2), "upgrade"), (entry(task="detect"), "damaged"), ([], "damaged")]
)
def test_an_export_that_is_not_understood_is_refused(export, new, tmp_path, stored, message):
    model = edited_export(export, tmp_path / "model", xbench=stored)
    assert message in predict(model, new[0], status=2).err
    assert message in xbench("eval", model, "data.root=demo", status=2).err


def test_outputs_without_names(export, new, tmp_path):
    ranked = by_timm(export, new[1])[0][0].argsort(descending=True).tolist()

    def names(model, *settings):
        (line,) = predict(model, new[1][0], "--json", "--top-k", 4, *settings).lines
        given = [value for key, value in line.items() if key.startswith("prediction")]
        return [given[ranked.index(label)] for label in range(4)]

    few = edited_export(export, tmp_path / "few", label_names=["3", "2"])
    assert names(few) == ["3", "2", "output 2", "output 3"]
    bare = edited_export(export, tmp_path / "bare", label_names=None)
    assert names(bare) == ["0", "1", "2", "3"]
    (class_map := tmp_path / "classes.txt").write_text("w\nx\ny\nz\n")
    assert names(bare, f"data.class_map={class_map}") == ["w", "x", "y", "z"]
    assert "already names" in predict(export, new[0], f"data.class_map={class_map}", status=2).err
    class_map.write_text("w\nx\n")
    assert "one name for each" in predict(bare, new[0], f"data.class_map={class_map}", status=2).err


def test_a_timm_name_and_another_trainers_checkpoint(new, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet.r160_in1k")
    save_for_hf(model, tmp_path / "model", safe_serialization=True)
    torch.save({"model": model.state_dict()}, tmp_path / "checkpoint.pth")
    confidences, labels = by_timm(tmp_path / "model", new[1][:2])[0].softmax(1).max(1)
    published = load_file(tmp_path / "model" / "model.safetensors")
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *args, **kwargs: published)
    imagenet = timm.data.ImageNetInfo()
    for source in (["test_resnet.r160_in1k"], [tmp_path / "checkpoint.pth", "model.name=test_resnet.r160_in1k"]):
        done = predict(*source, *new[1][:2], "--json")
        assert [line["prediction"] for line in done.lines] == [imagenet.index_to_label_name(i) for i in labels]
        assert done.lines[0]["description"] == imagenet.index_to_description(labels[0])
        assert column(done.lines, "confidence") == close(confidences)
        assert ("presumed" in done.err) == (len(source) == 2)
    assert predict("test_resnet.r160_in1k", new[1][0]).out.startswith("image,prediction,confidence\n")


def test_a_model_without_a_classifier_gives_only_features(new, tmp_path):
    torch.manual_seed(0)
    save_for_hf(timm.create_model("test_resnet", num_classes=0), tmp_path / "model", safe_serialization=True)
    assert "--features" in predict(tmp_path / "model", new[0], status=2).err
    rows = predict(tmp_path / "model", *new[1][:2], "--features", tmp_path / "f.npy").rows
    assert rows == [{"image": str(file)} for file in new[1][:2]]
    np.testing.assert_allclose(np.load(tmp_path / "f.npy"), by_timm(tmp_path / "model", new[1][:2])[0], atol=1e-5)


def test_weights_that_give_nan_give_no_rows(export, new, tmp_path):
    model = timm.create_model(f"local-dir:{export}", pretrained=True)
    model.head.bias.data[1] = torch.nan
    save_for_hf(model, tmp_path / "model", safe_serialization=True)
    done = predict(tmp_path / "model", new[0], status=2)
    assert done.out == "" and "not finite" in done.err.splitlines()[-1]


class Mine(library.Task):
    def losses(self, output, batch):
        return output.square().mean(1)


def test_a_run_with_a_scripts_model_or_task_is_refused(new, tmp_path):
    run = train(tmp_path, "train.stop_at_step=1", task=Mine())
    assert "your own Mine, which this command cannot rebuild. Load its" in predict(run.dir, new[0], status=2).err
    assert "your own Sequential" in predict(ROOT / "tests/train/fixtures/run-v1-own", new[0], status=2).err
