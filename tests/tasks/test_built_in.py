"""The tasks of train.task, against torch's losses and scikit-learn's metrics."""

import csv
import json
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, random_split

import xbench
from tests.support import train
from tests.tasks.cases import MIXING, VAL_IMAGES, Colours, colours, network, small, train_small
from xbench import UserError
from xbench.cli import main
from xbench.compare.report.page import render
from xbench.data.order import order_of
from xbench.tasks import BUILT_IN_TASKS
from xbench.train.parts import Parts
from xbench.train.trainer import Trainer


def column(dataset):
    return np.array([dataset[index][1] for index in range(len(dataset))])


def balanced_classes(dataset):
    return torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=column(dataset))).float()


def odds_against(dataset):
    return torch.tensor(1 / column(dataset).mean(0) - 1).float()


def smoothed_bce(logits, labels, dataset):
    return functional.binary_cross_entropy_with_logits(logits, labels * 0.9 + 0.05, pos_weight=odds_against(dataset))


def weighted_ce(logits, labels, dataset):
    rows = functional.one_hot(labels, 3).float()
    return functional.cross_entropy(logits, rows, balanced_classes(dataset), label_smoothing=0.1)


@pytest.mark.parametrize(
    ("kind", "settings", "torchs"),
    [
        ("classify", ("train.class_weights=balanced", *MIXING), weighted_ce),
        ("multilabel", ("train.pos_weight=balanced", *MIXING), smoothed_bce),
        ("regress", ("augment.label_smoothing=0.1",), lambda x, y, _: functional.mse_loss(x, y)),
        ("regress", ("train.loss=l1",), lambda x, y, _: functional.l1_loss(x, y)),
    ],
)
def test_the_loss_is_torchs(kind, settings, torchs):
    """These losses are linear in the target where it is mixed, so mixing targets is mixing losses."""
    parts = colours(kind) | {"model": nn.Sequential(nn.Flatten(), nn.Linear(432, 2 if kind == "regress" else 3))}
    with Trainer.ready(small(f"train.task={kind}", *settings), Parts(**parts)) as trainer:
        with trainer.batches(range(1)) as batches:
            (batch,) = batches
        loss = trainer.step(batch, 0.0)[0]
    mean, std = (torch.tensor(values) for values in (trainer.config.data.mean, trainer.config.data.std))
    logits = parts["model"](((batch.images / 255 - mean) / std).permute(0, 3, 1, 2))
    expected = [
        lam * torchs(row[None], label[None], parts["train_set"])
        + (1 - lam) * torchs(row[None], partner[None], parts["train_set"])
        for row, label, partner, lam in zip(logits, batch.labels, batch.partner_labels, batch.lam, strict=True)
    ]
    assert (batch.lam < 1).any() == (kind != "regress")
    assert loss.item() == pytest.approx(torch.stack(expected).mean().item(), rel=1e-5)


@pytest.mark.filterwarnings("ignore:No positive class", "ignore:y_pred contains classes")
def test_ties_and_absent_classes_are_scored_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    logits, rows = rng.integers(-2, 3, (50, 4)).astype(np.float32), rng.random((50, 4)) < [0.5, 0.1, 0, 1]
    summary = BUILT_IN_TASKS["multilabel"](small().train, 4).summarize({"logits": logits, "targets": rows}, {})
    assert summary["map"] == pytest.approx(100 * metrics.average_precision_score(rows, logits))
    assert summary["f1"] == pytest.approx(100 * metrics.f1_score(rows, logits > 0, average="macro", zero_division=0))

    numbers = np.column_stack([rng.random(50), np.ones(50), np.ones(50)])
    predictions = np.column_stack([rng.random(50), rng.random(50), np.ones(50)])
    summary = BUILT_IN_TASKS["regress"](small().train, 3).summarize(
        {"predictions": predictions, "targets": numbers}, {}
    )
    assert summary["r2"] == pytest.approx(metrics.r2_score(numbers, predictions))

    task, labels = BUILT_IN_TASKS["classify"](small().train, 4), rng.choice([0, 3], 50)
    scores = task.scores(torch.tensor(logits), {"label": torch.tensor(labels)})
    summary = task.summarize({name: values.numpy() for name, values in scores.items()}, {})
    assert summary["mean_per_class"] == pytest.approx(100 * metrics.balanced_accuracy_score(labels, logits.argmax(1)))


def test_balanced_sampling_draws_each_class_equally_often_and_goes_round_its_images():
    source = xbench.from_dataset(Colours(range(90)))
    order, labels = order_of(small("train.sampling=balanced", "train.global_batch=30"), source), source.labels
    assert np.bincount(labels).min() < 15 < 45 < np.bincount(labels).max()
    epochs = [np.concatenate([order.indices(step, np.arange(30)) for step in range(s, s + 3)]) for s in range(0, 60, 3)]
    for drawn in epochs:
        assert np.bincount(labels[drawn]).tolist() == [30, 30, 30]
        for label in range(3):
            times = np.bincount(drawn, minlength=90)[labels == label]
            assert times.max() - times.min() <= 1
    assert len(Counter(np.concatenate(epochs).tolist())) == 90


@pytest.mark.parametrize("kind", ["multilabel", "regress"])
def test_it_learns_and_every_tool_shows_its_metrics(tmp_path, capsys, kind):
    name, label, good = {"multilabel": ("map", "mAP", (90, 100)), "regress": ("mae", "MAE", (0, 0.2))}[kind]
    settings = (f"train.task={kind}", "train.epochs=10", "train.eval_every=5", "run.tensorboard=true")
    runs = [
        train_small(tmp_path / "runs" / str(s), *settings, f"seed={s}", quiet=False, **colours(kind)) for s in (0, 1)
    ]
    score, shown = runs[0].evals[-1][name], runs[0].metrics[0].format(runs[0].evals[-1][name])
    assert good[0] < score <= good[1]
    assert f"epoch 10  {label} {shown}" in capsys.readouterr().out

    main(["diff", str(runs[0].dir), str(runs[1].dir)])
    assert f"last {label}" in (printed := capsys.readouterr().out) and shown in printed
    assert main(["stats", str(tmp_path / "runs"), "--json"]) == 0
    stats = json.loads(capsys.readouterr().out)
    assert (stats["metric"], stats["groups"][0]["values"][0]) == (name, score)
    page = render(runs)
    assert f"Final {label}" in page and f"<figcaption>{label}" in page and "op-1" not in page

    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logged = events.EventAccumulator(str(runs[0].dir / "tensorboard")).Reload().Scalars(f"val/{name}")
    assert logged[-1].value == pytest.approx(score)

    parts, tables = colours(kind), {"per_class": tmp_path / "c.csv", "predictions": tmp_path / "p.csv"}
    config = xbench.override(runs[0].config, {"model.checkpoint": runs[0].dir})
    assert xbench.evaluate(config, model=parts["model"], val_set=parts["val_set"], **tables).line[
        name
    ] == pytest.approx(score)
    by_class, by_image = (list(csv.DictReader(path.open())) for path in tables.values())
    assert np.mean([float(row["ap" if name == "map" else name]) for row in by_class]) == pytest.approx(score, abs=1e-3)
    assert [row["image"] for row in by_image] == [f"item {index}" for index in range(VAL_IMAGES)]

    assert main(["eval", str(runs[0].dir)]) == 2
    assert (
        "xbench.evaluate(config, model=..., val_set=...)" in (message := capsys.readouterr().err) and shown in message
    )


def test_class_folders_train_and_evaluate_as_one_label_an_image(tmp_path, capsys):
    run = train(tmp_path, "train.task=multilabel", "train.global_batch=1000", "train.epochs=1", "train.stop_at_step=2")
    assert any("exactly one class" in note for note in run.legs[0]["plan"]["notes"])
    assert main(["eval", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("mAP ")


@pytest.mark.parametrize("name", ["mae", "r2", "loss", "ema_mae"])
def test_best_by_picks_the_checkpoint_that_is_kept(tmp_path, name):
    settings = ("train.task=regress", "train.epochs=8", "schedule.name=constant", "optim.lr=0.1", "train.ema_decay=0.5")
    settings += ("run.keep_checkpoints=1", f"train.best_by={name}")
    train_small(tmp_path, *settings, "train.stop_at_step=14", **colours("regress"))
    run = train_small(tmp_path, *settings, **colours("regress"))
    ranked = sorted(run.evals, key=lambda line: line[name], reverse=name == "r2")
    assert run.manifest["best_step"] == ranked[0]["step"] != ranked[-1]["step"]
    assert int(run.best_checkpoint.stem[5:]) == ranked[0]["step"] and run.best_checkpoint.exists()
    assert {int(path.stem[5:]) for path in (tmp_path / "checkpoints").iterdir()} == {ranked[0]["step"], 32}


def test_top5_is_not_shown_for_a_few_classes(tmp_path, capsys):
    run = train_small(tmp_path, quiet=False, **colours())
    printed = capsys.readouterr().out
    assert "top-1" in printed and "mean per class" in printed and "top-5" not in printed
    assert run.evals[-1]["top5"] == 100


class Listed(list):
    """(image, label) items with these labels."""

    def __init__(self, labels, classes=None):
        super().__init__((np.zeros((12, 12, 3), np.uint8), label) for label in labels)
        if classes:
            self.classes = classes


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ((), [0.5, 1.5], "train.task=classify needs one integer label.*train.task=regress"),
        (("train.task=multilabel",), [[0, 2, 1], [1, 1, 0]], "0 or 1 for every class, but item 0"),
        (("train.task=multilabel",), [[0, 2], [1]], "Several labels are a row with 0 or 1"),
        (("train.task=multilabel",), [[0, 1], [1, 1]], "3 outputs, but the data has 2 classes"),
        (("train.task=regress",), [1.0, float("nan")], "Item 1 .* not finite"),
        (("train.task=regress",), [20, 31], "3 outputs, but the data has 1 number"),
        (("train.class_weights=[1,2]",), [0, 1, 2], "lists 2 weights, but the model has 3 classes"),
        (("train.best_by=mae",), [0, 1, 2], "not among this run's metrics, which are top1, mean_per_class, loss"),
        (("train.best_by=ema_top1",), [0, 1, 2], "need train.ema_decay"),
    ],
)
def test_what_does_not_suit_the_task_is_refused_before_anything_is_written(tmp_path, settings, labels, message):
    with pytest.raises(UserError, match=message):
        train_small(tmp_path / "run", *settings, model=network, train_set=Listed(labels), val_set=Listed(labels))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.loss=mse"], "does not suit train.task=classify"),
        (["train.pos_weight=2"], "needs train.loss=bce"),
        (["train.task=regress", "train.sampling=balanced"], "needs one class an image"),
        (["train.task=multilabel", "train.class_weights=balanced"], "train.pos_weight"),
        (["train.class_weights=heavy"], "balanced, a number, or a list"),
        (["train.class_weights=[1,x]"], "balanced, a number, or a list"),
        (["train.task=regress"], "needs numbers for each image, and data.root holds classes"),
    ],
)
def test_settings_that_conflict(capsys, settings, message):
    assert main(["train", "--dry-run", *settings]) == 2
    assert message in capsys.readouterr().err


def test_the_plan_shows_what_is_done_for_rare_classes(capsys):
    assert main(["train", "--dry-run", "train.sampling=balanced", "train.class_weights=balanced"]) == 0
    plan = capsys.readouterr().out
    assert "loss ce, class weights balanced, balanced sampling;" in plan and "made up for twice" in plan


def test_columns_are_matched_by_name_and_a_wrapped_data_set_is_taken():
    train_set, val_set = Listed([[1.0, 2.0]], ["age", "size"]), Listed([[20.0, 10.0]], ["size", "age"])
    parts = Parts(train_set=xbench.from_dataset(train_set), val_set=xbench.from_dataset(val_set))
    with Trainer.open(small("train.task=regress"), parts) as trainer:
        assert trainer.splits.val.targets.tolist() == [[10, 20]]


def test_random_split_keeps_the_class_names(tmp_path):
    whole = Listed([0, 1, 2] * 10, ["red", "green", "blue"])
    train_set, val_set = random_split(whole, [24, 6], torch.Generator().manual_seed(0))
    assert train_small(tmp_path, model=network, train_set=train_set, val_set=val_set).classes == whole.classes
    first_two = Subset(whole, [index for index in range(30) if index % 3 < 2])
    assert xbench.from_dataset(first_two).classes == ("red", "green")
