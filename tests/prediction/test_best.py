"""`--best`, and the line that says which weights were taken."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.prediction.support import by_timm, predict, xbench
from tests.support import ROOT

FORMAT_1 = ROOT / "tests" / "train" / "fixtures" / "run-v1"


def edited(run, copy, edit):
    shutil.copytree(run, copy)
    manifest = json.loads((copy / "manifest.json").read_text())
    edit(manifest)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


def assert_holds(export, run, step, prefix):
    saved = load_file(run / "checkpoints" / f"step-{step:08d}.safetensors")
    for name, tensor in load_file(export / "model.safetensors").items():
        assert torch.equal(tensor, saved[prefix + name]), name


@pytest.fixture
def best(vit):
    line = min(vit.evals, key=lambda line: line["loss"])
    assert line["step"] != vit.evals[-1]["step"]
    return line


def test_each_command_takes_the_best_and_says_so(vit, best, photos, new, tmp_path):
    said = f"weights: the best of {vit.dir}, from step {best['step']} (not EMA), chosen by loss {best['loss']:.4f}\n"
    assert said in xbench("export", vit.dir, "--best", "--out", tmp_path / "model").out
    assert_holds(tmp_path / "model", vit.dir, best["step"], "model/")

    done = xbench("eval", vit.dir, "--best", "--json", f"data.root={photos}", "device.backend=cpu")
    assert done.lines == [pytest.approx({key: value for key, value in best.items() if not key.startswith("ema_")})]
    assert said in done.err

    done = predict(vit.dir, new[0], "--best")
    expected = by_timm(tmp_path / "model", new[1])[0].softmax(1).amax(1).tolist()
    assert [float(row["confidence"]) for row in done.rows] == pytest.approx(expected, abs=2e-6)
    assert said in done.err


def test_the_last_weights_point_to_the_best(vit, best, photos, new, tmp_path):
    hint = f"--best takes those of step {best['step']}, with loss {best['loss']:.4f}\n"
    said = f"weights: the last of {vit.dir}, from step 4 (not EMA); {hint}"
    assert said in xbench("export", vit.dir, "--out", tmp_path / "model").out
    assert said in xbench("eval", vit.dir, f"data.root={photos}").err
    assert said.replace("not EMA", "EMA") in predict(vit.dir, new[0], "--ema").err
    assert (
        f"weights: {vit.best_checkpoint}, from step {best['step']} (not EMA)\n"
        in predict(vit.best_checkpoint, new[0]).err
    )


def test_a_best_by_an_ema_metric_is_the_ema_weights(vit, best, tmp_path):
    def chosen_by_ema_and_resumed(manifest):
        (leg,) = manifest["legs"]
        later = {**leg, "start_step": best["step"]}  # its metric came too late to choose that step
        manifest["legs"] = [{**leg, "plan": {**leg["plan"], "best_by": "ema_loss"}}, later]

    run = edited(vit.dir, tmp_path / "run", chosen_by_ema_and_resumed)
    done = xbench("export", run, "--best", "--out", tmp_path / "model")
    assert f"(EMA), chosen by EMA loss {best['ema_loss']:.4f}" in done.out
    assert_holds(tmp_path / "model", run, best["step"], "ema/")


def test_a_run_of_format_1(new, tmp_path):
    assert "has saved no evaluation" in predict(FORMAT_1, new[0], "--best", status=2).err
    run = edited(FORMAT_1, tmp_path / "run", lambda manifest: manifest.update(best_step=6))
    assert "from step 6 (not EMA), chosen by top-1" in xbench("export", run, "--best", "-o", tmp_path / "model").out
    assert_holds(tmp_path / "model", run, 6, "model/")
    assert predict(run, new[0], "--best").out == predict(FORMAT_1, new[0]).out
    shutil.rmtree(run / "checkpoints")
    assert "is gone" in predict(run, new[0], "--best", status=2).err


def test_only_a_run_has_a_best(vit, export, new):
    assert f"give {vit.dir} in place" in predict(vit.dir / "weights.safetensors", new[0], "--best", status=2).err
    assert "give a run directory" in predict(export, new[0], "--best", status=2).err
