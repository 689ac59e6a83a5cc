"""Any layout gives the same rows in the same order."""

import json
import os

import numpy as np
import pytest

from tests.prediction.support import predict
from tests.support import in_world, on_xla
from xbench.cli import main


@pytest.fixture
def paths(new, tmp_path):
    (tmp_path / "empty.jpg").touch()
    return [*new[1][:5], tmp_path / "empty.jpg", new[0]]


def with_features(run, paths, file, *settings, backend="cpu"):
    return predict(run, *paths, "--top-k", 2, "--features", file, *settings, backend=backend)


@pytest.mark.parametrize(("processes", "setting"), [(2, "train.micro_batch=4"), (3, "train.micro_batch=null")])
def test_processes_and_workers_give_the_same_bytes(resnet, paths, tmp_path, processes, setting):
    alone = with_features(resnet.dir, paths, tmp_path / "alone.npy", setting)
    first, *others = in_world(
        processes, with_features, resnet.dir, paths, tmp_path / "f.npy", setting, "data.workers=1"
    )
    assert first.out == alone.out and len(first.rows) == 16 and first.err.count("Cannot read") == 1
    assert (tmp_path / "f.npy").read_bytes() == (tmp_path / "alone.npy").read_bytes()
    assert [done.out + done.err for done in others] == [""] * (processes - 1)


def with_its_own_images(run, files):
    return predict(run, files[int(os.environ["RANK"])], status=2).err


def test_processes_that_see_other_images_stop(resnet, new):
    assert all("found different images" in errors for errors in in_world(2, with_its_own_images, resnet.dir, new[1]))


def printing_to(file, *args):
    """Through the descriptor, where native libraries print too."""
    os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    return main([*map(str, args), "device.backend=cpu", "data.workers=0"])


def test_several_processes_print_nothing_but_the_result(resnet, photos, new, tmp_path):
    in_world(2, printing_to, tmp_path / "rows", "predict", resnet.dir, new[0])
    assert (tmp_path / "rows").read_text() == predict(resnet.dir, new[0]).out
    in_world(2, printing_to, tmp_path / "line", "eval", resnet.dir, f"data.root={photos}", "--json")
    assert json.loads((tmp_path / "line").read_text()) == pytest.approx(resnet.evals[-1])


def counting_compiles(*args):
    from torch_xla.debug import metrics

    done = with_features(*args, backend="xla")
    return done, metrics.metric_data("CompileTime")[0]


@pytest.mark.xla
@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_xla_agrees_and_compiles_once(name, request, paths, tmp_path):
    run = request.getfixturevalue(name)
    on_cpu = with_features(run.dir, paths, tmp_path / "cpu.npy")
    done, compiles = on_xla(3, counting_compiles, run.dir, paths, tmp_path / "xla.npy", "train.micro_batch=2")
    assert compiles == 1
    for ours, theirs in zip(done.rows, on_cpu.rows, strict=True):
        assert (ours["image"], ours["prediction"]) == (theirs["image"], theirs["prediction"])
        assert float(ours["confidence"]) == pytest.approx(float(theirs["confidence"]), abs=1e-5)
    np.testing.assert_allclose(np.load(tmp_path / "xla.npy"), np.load(tmp_path / "cpu.npy"), atol=1e-4)
