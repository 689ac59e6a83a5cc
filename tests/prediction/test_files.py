"""Which images are read, in which order, and what becomes of the files that are written."""

import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prediction.support import predict, rows_of
from tests.support import Child
from xbench.cli import main
from xbench.data.sources.index import natural_key
from xbench.prediction.finding import _order
from xbench.prediction.output import Output
from xbench.prediction.source import UnlabelledSource


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def copies(image, *names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, name)


def images(done):
    return [row["image"] for row in done.rows]


def test_folders_are_read_at_any_depth_in_natural_order(vit, new, here):
    not_utf8 = os.fsdecode(b"in/z\xff.jpg")
    expected = ["in/2.jpg", "in/10.JPG", "in/a.png", "in/A 1/x/y=1.jpg", "in/a b/été.jpg", 'in/b,"\r.jpg', not_utf8]
    copies(new[1][0], *reversed(expected), "in/.hidden.jpg", "in/__MACOSX/2.jpg", "in/raw.cr2", "seed=1", "=x.jpg")
    Path("in/A 1/x/up").symlink_to(here / "in")
    Path("in/above").symlink_to(here)
    Path("in/itself").symlink_to("itself")
    done = predict(vit.dir, "seed=1", "in", "=x.jpg", "--out", "p.csv")
    written = rows_of(Path("p.csv").read_bytes().decode(errors="surrogateescape"))
    assert [row["image"] for row in written] == ["seed=1", *expected, "'=x.jpg"]
    assert "1 file without an image's extension: 'in/raw.cr2'" in done.err and "in/itself is a broken link" in done.err
    predict(vit.dir, "in", "--out", "p.jsonl")
    assert b'"in/z\\udcff.jpg"' in Path("p.jsonl").read_bytes()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.text("aAb019 _-.é", min_size=1, max_size=5), max_size=8))
def test_the_order_is_that_of_training(names):
    assert sorted(names, key=lambda name: _order(name, name)) == sorted(names, key=natural_key)


def test_a_table_keeps_its_names_and_order(vit, new, here):
    copies(new[1][0], "photos/b.jpg")
    copies(new[1][1], "photos/a.jpg")
    Path("list.csv").write_text("other,file\nb.jpg,a.jpg\nlost.jpg,a.jpg\na.jpg,b.jpg\n")
    direct = predict(vit.dir, "photos/b.jpg", "photos/a.jpg").rows
    done = predict(vit.dir, "list.csv", "data.root=photos", "data.image_column=other")
    assert done.rows == [{**row, "image": Path(row["image"]).name} for row in direct]
    assert "Cannot read lost.jpg" in done.err
    stored = shutil.copytree(vit.dir, here / "run") / "config.yaml"
    stored.write_text(stored.read_text().replace("image_column: null", "image_column: other"))
    assert images(predict("run", "list.csv", "data.root=photos")) == ["a.jpg", "a.jpg", "b.jpg"]


def test_bad_files_are_named_and_get_neither_a_row_nor_features(vit, new, here, monkeypatch):
    copies(new[1][0], "in/1.jpg")
    copies(new[1][1], "in/6.jpg")
    alone = predict(vit.dir, "in", "--features", "alone.npy")
    Path("in/2.jpg").write_bytes(new[1][0].read_bytes()[:700])
    Path("in/3.jpg").touch()
    Path("in/4.jpg").symlink_to("nowhere")
    os.mkfifo("in/5.jpg")
    monkeypatch.setattr("xbench.retry.time.sleep", lambda seconds: pytest.fail("it waits for a lost file"))
    done = predict(vit.dir, "in", "a=lost.jpg", "train.micro_batch=2", "--features", "f.npy")
    assert images(done) == images(alone) == ["in/1.jpg", "in/6.jpg"]
    np.testing.assert_allclose(np.load("f.npy"), np.load("alone.npy"), atol=1e-5)
    named = [line.split(": ")[1] for line in done.err.splitlines() if "Cannot read" in line]
    assert named == [f"Cannot read {name}" for name in ("in/2.jpg", "in/3.jpg", "in/4.jpg", "in/5.jpg", "a=lost.jpg")]
    assert "no row for 5 images" in done.err.splitlines()[-1]

    Path("p.csv").write_text("earlier")
    predict(vit.dir, "in/2.jpg", "in/3.jpg", "--out", "p.csv", "--features", "none.npy", status=2)
    assert Path("p.csv").read_text() == "earlier" and sorted(os.listdir()) == ["alone.npy", "f.npy", "in", "p.csv"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("run nowhere", "no file or folder nowhere"),
        ("run empty", "no images"),
        ("run seed=1", "give the images"),
        ("run in train.batch=4", "unknown key"),
        ("run in --top-k 0", "1 or more"),
        ("in run", "give the model first"),
        ("in/1.jpg in", "model.name"),
        ("runs/typo in", "there is no run"),
        ("resnet188 in", "did you mean resnet18"),
        ("run in --out in/1.jpg", "one of the inputs"),
        ("run list.csv --out link.csv", "one of the inputs"),
        ("run in --features run/weights.safetensors", "belongs to the run"),
        ("run in --out run/unreadable.jsonl", "belongs to the run"),
        ("run in --out run/checkpoints/p.csv", "belongs to the run"),
        ("model in --json --out model/config.json", "belongs to the exported model"),
        ("run in --out p --features ./p", "the same file"),
        ("run in --out no/p.csv", "a folder that exists"),
        ("run in --out pipe", "a plain file"),
        ("model in --ema", "one set of weights"),
    ],
)
def test_mistakes(vit, export, new, here, args, message):
    shutil.copytree(vit.dir, "run")
    shutil.copytree(export, "model")
    copies(new[1][0], "in/1.jpg")
    Path("empty").mkdir()
    Path("list.csv").write_text("image\nin/1.jpg\n")
    Path("link.csv").symlink_to("list.csv")
    os.mkfifo("pipe")
    done = predict(*args.split(), status=2)
    assert done.out == "" and done.err.count("\n") == 1 and message in done.err


def onto_a_full_disk(*args):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
    return predict(*args, status=2).err


def terminated_while_writing(*args):
    Output.write = lambda self, batches: os.kill(os.getpid(), signal.SIGTERM)
    tempfile.tempdir = str(Path(args[-1]).parent)
    with pytest.raises(SystemExit) as leaving:
        predict(*args)
    return leaving.value.code


def test_a_full_disk_or_a_signal_leaves_no_file(resnet, new, tmp_path):
    files = ("--out", tmp_path / "p.csv", "--features", tmp_path / "f.npy")
    errors = Child(onto_a_full_disk, resnet.dir, *[new[0]] * 8, *files, TMPDIR=tmp_path).result()
    assert f"cannot write {tmp_path}" in errors.splitlines()[-1]
    assert Child(terminated_while_writing, resnet.dir, new[0], *files).result() == 128 + signal.SIGTERM
    assert os.listdir(tmp_path) == []


def test_rows_come_as_they_are_made_and_stop_when_the_reader_leaves(vit, new, monkeypatch):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    reads, seen, read = [], [], UnlabelledSource.read

    def watched(self, index):
        reads.append(index)
        if index == 4:
            seen.append(os.read(reader, 10_000))
            os.close(reader)
        return read(self, index)

    monkeypatch.setattr(UnlabelledSource, "read", watched)
    with open(writer, "w") as stdout:
        monkeypatch.setattr("sys.stdout", stdout)
        assert main(["predict", str(vit.dir), str(new[0]), "data.workers=0", "train.micro_batch=2"]) == 0
    assert seen[0].count(b"\n") == 3 and max(reads) < 10
