"""What a run stores of its mistakes, and how the report shows them."""

import base64
import csv
import errno
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

import xbench
from tests.compare.fake_runs import write_run
from tests.compare.test_report import Page
from tests.support import assert_same_bits, in_world, tiny, train
from xbench.compare.report import page, render
from xbench.rundir import Run
from xbench.rundir.mistakes import MISTAKES, encode_mistakes
from xbench.train import mistake_keeper

CLASSES = ("<img src=x onerror=y>", 'a $\\frac{$ "b"', "猫 حصان")
# Two steps an epoch.
SMALL = ("train.global_batch=8", "train.epochs=3", "train.eval_every=1", "model.args.depth=1", "augment.policy=null")
SMALL += ("run.checkpoint_steps=1", "run.keep_checkpoints=9")


def colour(number):
    return tuple(np.random.default_rng(number).integers(0, 256, 3).tolist())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each image has one colour, which its name gives. The first validation image is unreadable."""
    root = tmp_path_factory.mktemp("photos")
    for split, numbers in (("train", range(16)), ("val", range(100, 160))):
        for number in numbers:
            (folder := root / split / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (300, 150), colour(number)).save(folder / f"{number}.png")
    (root / "val" / CLASSES[0] / "0.png").touch()
    return root


def train_from(root, folder, *settings, **parts):
    return train(folder, *SMALL, f"data.root={root}", *settings, **parts)


@pytest.fixture(scope="module")
def straight(root, tmp_path_factory):
    return train_from(root, tmp_path_factory.mktemp("straight"))


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They take most of a page's time."""
    monkeypatch.setattr(page, "plot_curves", lambda curves: "")
    monkeypatch.setattr(page, "plot_drift", lambda *arguments: "")


def stored(folder):
    return json.loads((folder / MISTAKES).read_bytes())


def matrix_in(html):
    """The text of each cell."""
    table = re.search(r'class="matrix".*?<table>(.*?)</table>', html)[1]
    return [[Page(cell).text for cell in re.findall("<t[hd].*?</t[hd]>", row)] for row in table.split("</tr>")[:-1]]


def test_the_page_agrees_with_scikit_learn_and_needs_no_data(root, straight, tmp_path):
    config = xbench.override(straight.config, {"model.checkpoint": straight.dir})
    xbench.evaluate(config, predictions=tmp_path / "all.csv")
    rows = list(csv.DictReader((tmp_path / "all.csv").read_text(encoding="utf-8").splitlines()))
    expected = confusion_matrix([row["class"] for row in rows], [row["prediction"] for row in rows], labels=CLASSES)
    wrong = sorted((row for row in rows if row["correct"] == "0"), key=lambda row: -float(row["confidence"]))
    assert len(wrong) > 24

    away = root.rename(root.with_name("away"))
    try:
        html = render([Run.open(shutil.copytree(straight.dir, tmp_path / "laptop"))])
    finally:
        away.rename(root)
    header, *table = matrix_in(html)
    assert header[1:4] == [row[0] for row in table] == list(CLASSES)
    assert [[int(cell or 0) for cell in row[1:4]] for row in table] == expected.tolist()
    assert f"The weights of step 6 get {len(wrong)} of 60 validation images wrong" in html

    figures = [Page(figure) for figure in re.findall("<figure><img.*?</figure>", html)]
    assert len(figures) == 24
    for figure, row in zip(figures, wrong, strict=False):
        assert (
            figure.text == f"{row['class']}taken for {row['prediction']}, {float(row['confidence']):.1%}{row['image']}"
        )
        jpeg = base64.b64decode(dict(figure.attributes)["src"].removeprefix("data:image/jpeg;base64,"))
        thumbnail, number = Image.open(io.BytesIO(jpeg)), int(re.search(r"(\d+)\.png", row["image"])[1])
        assert thumbnail.size == (128, 64) and thumbnail.getpixel((9, 9)) == pytest.approx(colour(number), abs=4)
    whole = Page(html)
    assert whole.tags.count("img") == 24 and "onerror" not in dict(whole.attributes)
    assert ("content", "default-src 'none'; style-src 'unsafe-inline'; img-src data:") in whole.attributes


class Killed(BaseException):
    pass


def fail_with(error):
    def fail(*arguments):
        raise error

    return fail


def test_a_kill_after_the_last_checkpoint_is_made_up_for(root, straight, tmp_path, monkeypatch):
    assert stored(train_from(root, tmp_path, "train.stop_at_step=4").dir)["step"] == 4
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(mistake_keeper, "find_mistakes", fail_with(Killed()))
        train_from(root, tmp_path)
    assert re.search("weights of step 4 .* has since gone on to step 6", render([Run.open(tmp_path)]))
    assert_same_bits(train_from(root, tmp_path), straight)
    for name in (MISTAKES, "evals.jsonl"):
        assert (tmp_path / name).read_bytes() == (straight.dir / name).read_bytes()


def test_going_back_to_an_earlier_checkpoint_discards_the_file(root, tmp_path):
    train_from(root, tmp_path, "train.stop_at_step=4")
    (tmp_path / "checkpoints/step-00000004.safetensors").unlink()
    assert train_from(root, tmp_path, "train.stop_at_step=5").saved_step == 5
    assert not (tmp_path / MISTAKES).exists()


def test_a_failure_costs_only_the_file(root, straight, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(mistake_keeper, "encode_mistakes", fail_with(OSError(errno.ENOSPC, "No space left")))
    assert xbench.fit(tiny(*SMALL, f"data.root={root}", f"run.dir={tmp_path}")).status == "finished"
    assert f"warning: {MISTAKES} was not written" in "".join(capsys.readouterr())
    assert_same_bits(Run.open(tmp_path), straight)
    assert "No mistakes are stored" in render([Run.open(tmp_path)])


def test_two_processes_store_the_whole_validation_set(root, straight, tmp_path):
    in_world(2, train_from, root, tmp_path)
    assert stored(tmp_path)["counts"] == stored(straight.dir)["counts"]


class Squares:
    """Hands out the images that it holds. With `loses_images`, the first two can be read only once."""

    targets = (0, 1, 0, 1) * 2

    def __init__(self, loses_images):
        self.images, self.read = [Image.new("RGB", (200, 200), colour(0)) for _ in self.targets], set()
        self.loses_images = loses_images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        if self.loses_images and index in self.read and index < 2:
            raise FileNotFoundError(errno.ENOENT, "gone")
        self.read.add(index)
        return self.images[index], self.targets[index]


def test_a_scripts_images_are_shown_and_left_as_they_are(tmp_path):
    val_set = Squares(loses_images=True)
    run = train(tmp_path, *SMALL, "train.eval_every=0", "train.epochs=6", train_set=Squares(False), val_set=val_set)
    shown = Page(render([run]))  # the images are all alike, so half of them are mistakes
    assert (shown.tags.count("img"), shown.text.count("could not be read"), shown.text.count("item ")) == (3, 1, 4)
    assert {image.size for image in val_set.images} == {(200, 200)}


def fake_run(folder, seed=0, *overrides, classes=("x", "y"), **fields):
    write_run(folder, seed, 70.0, *overrides)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["data"]["classes"] = list(classes)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    example = {"image": "a.jpg", "label": 0, "prediction": 1, "confidence": 0.9, "thumbnail": '"><script>'}
    mistakes = {"step": 2, "images": 9, "counts": [[0, 1, 9]], "examples": [example], **fields}
    (folder / MISTAKES).write_bytes(encode_mistakes(mistakes, manifest.get("run_hash")))
    return Run.open(folder)


def test_of_1000_classes_the_most_confused_are_shown(tmp_path):
    labels, rng = np.arange(50_000) % 1000, np.random.default_rng(0)
    predictions = np.where(rng.random(50_000) < 0.8, labels, rng.integers(0, 1000, 50_000))
    predictions[517:30_000:1000] = 134
    expected = confusion_matrix(labels, predictions)
    counts = [[*pair, expected[*pair].item()] for pair in np.argwhere(expected).tolist()]
    html = render([fake_run(tmp_path / "run", classes=map(str, range(1000)), images=50_000, counts=counts)])
    header, *table = matrix_in(html)
    shown = list(map(int, header[1:-3]))
    assert shown[:2] == [517, 134] and len(shown) == 20 and len(html) < 40_000
    for label, row in zip(shown, table, strict=True):
        cells = expected[label, shown].tolist()
        assert [int(cell or 0) for cell in row[:-1]] == [label, *cells, 50 - sum(cells), 50]


def test_many_runs_show_a_few_and_other_tasks_nothing(tmp_path):
    runs = [fake_run(tmp_path / f"{i}-{seed}", seed, f"optim.lr=0.{i + 1}") for i in range(5) for seed in range(2)]
    shown = Page(render(runs))
    assert shown.tags.count("img") == 4 and "the mistakes of 6 more runs" in shown.text
    assert "script" not in shown.tags
    assert "istakes" not in render([Run.open(write_run(tmp_path / "r", 0, 70.0, "train.task=multilabel"))]).replace(
        str(tmp_path), ""
    )


@pytest.mark.parametrize(
    ("fields", "edit", "note"),
    [
        ({}, lambda text: text[:50], "is damaged"),
        ({}, lambda text: "[" * 100_000, "is damaged"),
        ({}, lambda text: text.replace("a.jpg", "b.jpg"), "is not as the run wrote it"),
        ({"images": "<b>"}, str, "is not as the run wrote it"),
        ({"format_version": 2}, str, "has format version 2"),
        ({"run_hash": "theirs"}, str, "is another run's"),
        ({"step": 3}, str, "is of step 3, which the run has not saved"),
        ({"counts": [[2, 0, 1]]}, str, "holds values"),
        ({"counts": [[0, 1]]}, str, "holds values"),
    ],
)
def test_a_file_that_cannot_be_trusted_gives_a_note(tmp_path, fields, edit, note):
    run = fake_run(tmp_path / "run", **fields)
    (run.dir / MISTAKES).write_text(edit((run.dir / MISTAKES).read_text()))
    shown = Page(render([run]))
    assert f"{MISTAKES} {note}" in shown.text and "img" not in shown.tags
