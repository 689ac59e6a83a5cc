"""An ONNX file under onnxruntime against the exported folder under plain timm."""

import json
import os
import re

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from tests.data.support import CLASSES, write_folder
from tests.support import tiny, train
from xbench import UserError, resolve
from xbench.cli import main
from xbench.model import onnx_file
from xbench.model.export import export_model, export_onnx
from xbench.model.trained import Trained

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or using it sends reports to a server
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

RECIPE = ("data.image_size=32", "data.crop_pct=0.8", "data.mean=[0.4,0.5,0.6]", "data.std=[0.2,0.3,0.4]")
RECIPE += ("data.interpolation=bicubic", "data.crop_mode=center", "train.global_batch=6", "train.epochs=2")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_folder(root / "train", 2)
    write_folder(root / "val", 2)
    return root


def export(*args):
    return main(["export", *map(str, args)])


def assert_as_plain_timm(file, folder, photos):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    session = onnxruntime.InferenceSession(file)
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    keys = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")
    ours = timm.data.create_transform(**{key: about[key] for key in keys})
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    images = [Image.open(path) for path in sorted(photos.glob("val/*/*"))]
    for batch in (images[:1], images):
        (logits,) = session.run(["logits"], {"images": np.stack([ours(image) for image in batch])})
        with torch.no_grad():
            np.testing.assert_allclose(logits, model(torch.stack([theirs(image) for image in batch])), atol=1e-5)
    assert np.ptp(logits, axis=0).min() > 1e-4  # so the comparison could tell the images apart
    assert os.fsencode(os.path.dirname(timm.__file__)) not in file.read_bytes()
    return about


def test_a_vit_as_one_file(photos, tmp_path, capsys):
    run = train(tmp_path / "run", *RECIPE, f"data.root={photos}", "model.args.depth=1")
    file = tmp_path / "new" / "vit.onnx"
    assert export(run.dir, "--onnx", "--out", file) == export(run.dir, "--out", tmp_path / "folder") == 0
    assert "max_side" not in capsys.readouterr().out
    assert assert_as_plain_timm(file, tmp_path / "folder", photos) == {
        "format_version": 1,
        "class_names": list(CLASSES),
        "task": "classify",
        "input_size": [3, 32, 32],
        "mean": [0.4, 0.5, 0.6],
        "std": [0.2, 0.3, 0.4],
        "interpolation": "bicubic",
        "crop_pct": 0.8,
        "crop_mode": "center",
        "max_side": None,
        "apply_exif": True,
    }
    content = file.read_bytes()
    assert export(run.dir, "--onnx", "--out", file) == 2
    assert export(run.dir, "--out", tmp_path / "other.onnx") == 0 and (tmp_path / "other.onnx").is_dir()
    assert re.search(r"already exists.*\n.*will be a folder.*add --onnx", capsys.readouterr().err)
    assert list(file.parent.iterdir()) == [file] and file.read_bytes() == content


def test_a_resnet_inside_the_folder(photos, tmp_path, capsys):
    settings = ("model.name=test_resnet", "data.max_side=64", "data.apply_exif=false", "train.task=multilabel")
    run, folder = train(tmp_path / "run", *RECIPE, f"data.root={photos}", *settings), tmp_path / "folder"
    assert export(run.dir, "--onnx", "--out", folder) == 0
    assert "shorter side of 64 px" in capsys.readouterr().out
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.onnx", "model.safetensors"]
    expected = {"task": "multilabel", "max_side": 64, "apply_exif": False}
    assert expected.items() <= assert_as_plain_timm(folder / "model.onnx", folder, photos).items()
    assert json.loads((folder / "config.json").read_text())["xbench"] == {"version": 1, **expected}


class Tiny(nn.Module):
    def __init__(self, change=lambda logits: logits):
        super().__init__()
        self.change, self.weight = change, nn.Parameter(torch.linspace(-1, 1, 300).view(3, 100))

    def forward(self, images):
        return self.change(images.mean((2, 3)) @ self.weight)


def as_trained(module):
    return Trained(module.eval(), resolve(tiny()), 100, None, None, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda logits: logits if logits.sum() > 0 else -logits, "torch cannot convert it"),
        (lambda logits: logits + torch.rand_like(logits), "other logits than torch"),
        (lambda logits: logits * 2 if logits.shape[0] == 1 else logits, "other logits than torch for a batch of 1"),
        (lambda logits: logits / 0, "not finite"),
    ],
)
def test_a_model_that_does_not_convert_gets_one_line_and_no_file(tmp_path, capfd, change, message):
    with pytest.raises(UserError, match=message) as refusal:
        export_onnx(as_trained(Tiny(change)), tmp_path / "model.onnx")
    assert "\n" not in str(refusal.value) and capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_appears_during_the_export_is_kept(tmp_path):
    def another_writer(logits):
        if not (tmp_path / "model.onnx").exists():
            (tmp_path / "model.onnx").write_text("theirs")
        return logits

    with pytest.raises(UserError, match="already exists"):
        export_onnx(as_trained(Tiny(another_writer)), tmp_path / "model.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_a_model_too_large_for_one_file_goes_into_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_ONE_FILE_BYTES", 1000)
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=28, patch_size=7, depth=0)
    with pytest.raises(UserError, match="Give --out a folder"):
        export_onnx(as_trained(model), tmp_path / "model.onnx")
    export_model(as_trained(model), tmp_path / "folder", with_onnx=True)
    assert (tmp_path / "folder/model.onnx.data").is_file()
    images = torch.randn(4, 3, 28, 28)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "folder/model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, model(images).detach(), atol=1e-5)
