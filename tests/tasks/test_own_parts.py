"""A script's own loss, transform and task: what is refused, what is noted, and what they are handed."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.transforms import v2

import xbench
from examples import segmentation
from tests.support import assert_lockstep, assert_same_bits, in_world, on_xla
from tests.tasks.cases import (
    MIXING,
    VAL_IMAGES,
    Colours,
    albumentations_pipeline,
    colours,
    network,
    shapes,
    small,
    torchvision_pipeline,
    train_small,
)
from xbench import Array, Metric, Task, UserError
from xbench.train.parts import Parts
from xbench.train.trainer import Trainer


def cross_entropy(logits, targets):
    return functional.cross_entropy(logits, targets, reduction="none")


def test_a_loss_is_handed_the_mixed_smoothed_targets(tmp_path):
    recipe = train_small(tmp_path / "recipe", *MIXING, **colours())
    assert_lockstep(train_small(tmp_path / "own", *MIXING, loss=cross_entropy, **colours()), recipe, 1e-6)


CALLS = []


class Learnt(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, logits, targets):
        return cross_entropy(logits / self.temperature, targets)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.CrossEntropyLoss(), 'one number for the whole batch.*reduction="none"'),
        (nn.BCEWithLogitsLoss(reduction="none"), r"shape \(3, 3\) for 3 samples.*\.flatten\(1\)\.mean\(1\)"),
        (lambda x, y: (x - y).square().mean(0), r"shape \(3,\) for 2 samples"),
        (lambda x, y: 1.0, "returned a float"),
        (lambda x, y: (x.argmax(1) != y.argmax(1)).float(), "no gradient"),
        (Learnt(), "trainable tensors of its own"),
        (nn.CrossEntropyLoss, "must be a function or an object that can be called"),
    ],
)
def test_a_loss_that_cannot_work_says_what_to_change(tmp_path, loss, message):
    with pytest.raises(UserError, match=message):
        train_small(tmp_path / "run", loss=loss, **colours())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("loss", "note"),
    [
        (lambda x, y: cross_entropy(x - x.mean(0), y), "depends on the other samples"),
        (lambda x, y: cross_entropy(x, y) / cross_entropy(x, y).max().detach(), "depends on the other samples"),
        (lambda x, y: CALLS.append(1) or cross_entropy(x, y), "keeps state between calls"),
        (lambda x, y: cross_entropy(x + torch.randn_like(x), y), "randomness that xbench cannot key (randn_like)"),
    ],
)
def test_a_loss_that_depends_on_the_layout_is_named_in_the_plan(tmp_path, capsys, loss, note):
    train_small(tmp_path, "train.stop_at_step=1", loss=loss, quiet=False, **colours())
    assert note in capsys.readouterr().out.partition("step 1/")[0]


WEIGHTS = torch.tensor([1.0, 2.0, 0.5])


def by_the_targets_sum(logits, targets):
    """NaN for a row of zeros, as padding might be."""
    return -(targets * WEIGHTS * logits.log_softmax(1)).sum(1) / targets.sum(1)


def train_with_tensors_in_the_loss(folder, *overrides):
    losses = {"module": nn.CrossEntropyLoss(WEIGHTS, reduction="none"), "function": by_the_targets_sum}
    settings = ("train.task=multilabel", "train.micro_batch=4", "train.stop_at_step=3", *overrides)
    rows = [(image, [1, *labels[1:]]) for image, labels in Colours(range(66), "multilabel")]
    parts = {"model": network, "train_set": rows, "val_set": rows[:5]}
    return [train_small(folder / name, *settings, loss=loss, **parts) for name, loss in losses.items()]


@pytest.mark.xla
def test_a_losss_tensors_reach_the_device_and_padding_gives_no_nan(tmp_path):
    on_devices = on_xla(2, train_with_tensors_in_the_loss, tmp_path / "xla", "device.backend=xla")
    for run, reference in zip(on_devices, train_with_tensors_in_the_loss(tmp_path / "cpu"), strict=True):
        assert_lockstep(run, reference)
        assert run.legs[0]["plan"]["tracing"] == "the step is traced once and replayed"


def first_batch(transform, *overrides, slots=range(22), workers=0, step=0):
    config, source = xbench.resolve(small(*overrides)), xbench.from_dataset(Colours(range(88)))
    with xbench.TrainLoader(
        config, source, range(step, step + 1), slots, workers=workers, transform=transform
    ) as loader:
        return next(iter(loader))


def filled_with_draws(image, rng):
    draws = [rng.integers(256), random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))]
    return np.resize(np.array(draws, np.uint8), (12, 12, 3))


def test_every_generator_is_keyed_by_seed_step_and_slot_and_the_callers_are_left_alone():
    def draws(*overrides, **where):
        return first_batch(filled_with_draws, *overrides, **where).images.flatten(1)[:, :4]

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, whole = states(), draws()
    assert states() == before
    assert torch.equal(draws(slots=range(9, 22), workers=2), whole[9:])
    for other in (draws("seed=1"), draws(step=1), whole.roll(1, 0), whole.roll(1, 1)):
        assert (other == whole).float().mean(0).max() < 0.2


def test_mixup_and_cutmix_treat_normalised_floats_as_they_do_pixels():
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    normalise = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)])
    pixels, floats = first_batch(v2.Identity(), *MIXING), first_batch(normalise, *MIXING)
    assert len(pixels.lam.unique()) > 3 and torch.equal(pixels.lam, floats.lam)
    torch.testing.assert_close(
        (floats.images.permute(0, 2, 3, 1) * std + mean) * 255, pixels.images.float(), atol=0.51, rtol=0
    )


def test_albumentations_inside_a_function_is_keyed_too():
    pipeline = albumentations_pipeline()

    def transform(image):
        return pipeline(image=np.array(image))["image"]

    whole = first_batch(transform).images
    assert torch.equal(first_batch(transform, slots=range(5, 22), workers=2).images, whole[5:])
    assert not torch.equal(first_batch(v2.Identity()).images, whole)


class WithItsOwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, image):
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.rng.random() < 0.5 else image


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (WithItsOwnGenerator(), "another result when it is run again"),
        (v2.RandomCrop(8), r"shaped \(8, 8, 3\), but data.image_size=12"),
        (torchvision_pipeline(mean=(0.5, 0.5, 0.5)), r"Set data.mean=\[0.5,0.5,0.5\] data.std=\[0.229,0.224,0.225\]"),
        (v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]), "Add that Normalize"),
        (lambda image: np.array(image, np.float32), "Add that Normalize"),
        (lambda image: {"image": image}, "must return the image alone"),
    ],
)
def test_a_transform_that_cannot_work_says_what_to_change(tmp_path, transform, message):
    with pytest.raises(UserError, match=message):
        train_small(tmp_path, transform=transform, **colours())


def test_the_plan_says_which_settings_a_part_replaces(tmp_path):
    settings = ("augment.policy=3a", "train.class_weights=balanced", "train.stop_at_step=1")
    run = train_small(tmp_path, *settings, transform=v2.Identity(), loss=cross_entropy, **colours())
    assert run.legs[0]["plan"]["notes"] == [
        "your own loss takes the place of train.class_weights",
        "your own transform takes the place of augment.policy",
    ]


def test_the_segmentation_example_learns(tmp_path):
    config = xbench.override(xbench.Config(), [*segmentation.SETTINGS, "train.epochs=2", f"run.dir={tmp_path}"])
    result = xbench.fit(config, quiet=True, **segmentation.PARTS)
    assert result.last_eval["miou"] > 80  # all background would score below 30
    parts = {name: segmentation.PARTS[name] for name in ("model", "val_set", "task")}
    again = xbench.evaluate(xbench.override(config, {"model.checkpoint": tmp_path}), **parts)
    assert again.line == pytest.approx(result.last_eval, rel=1e-3)


def paired_by_albumentations():
    import albumentations as A

    return A.Compose([A.RandomCrop(24, 24), A.HorizontalFlip()])


def paired_by_torchvision():
    from torchvision import tv_tensors

    pipeline = v2.Compose([v2.ToImage(), v2.RandomCrop(24), v2.RandomHorizontalFlip()])
    return lambda item: pipeline({"image": item["image"], "mask": tv_tensors.Mask(item["mask"])})


@pytest.mark.parametrize("make", [lambda: segmentation.crop_and_flip, paired_by_albumentations, paired_by_torchvision])
def test_an_image_and_its_mask_are_moved_together(make):
    labels = np.random.default_rng(0).integers(0, 3, (32, 32))
    items = [{"image": np.dstack([labels] * 3).astype(np.uint8), "mask": labels}] * 30
    parts = Parts(**shapes() | {"train_set": items, "transform": make()})
    with (
        Trainer.ready(small("data.image_size=24", "data.eval_size=32"), parts) as trainer,
        trainer.batches(range(1)) as batches,
    ):
        (batch,) = batches
    assert torch.equal(batch["image"][..., 1].long(), batch["mask"]) and len(batch["mask"].unique(dim=0)) > 15


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.main, self.aux = network(8), nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x):
        features = self.body(x)
        return self.main(features), self.aux(features)


class BothHeads(Task):
    """It keeps xbench's own batches, and has a score of which it does not say whether higher is better."""

    def losses(self, output, batch):
        return cross_entropy(output[0], batch["target"]) + 0.4 * cross_entropy(output[1], batch["target"])

    def scores(self, output, batch):
        return {"aux_right": output[1].argmax(1) == batch["label"]}


def train_two_heads(folder, *overrides):
    parts = colours() | {"model": TwoHeads}
    return [
        train_small(folder / str(n), *MIXING, *overrides, task=t, **parts) for n, t in enumerate([None, BothHeads()])
    ]


@pytest.mark.parametrize(
    "elsewhere",
    [
        lambda folder: in_world(2, train_two_heads, folder)[0],
        pytest.param(lambda folder: on_xla(2, train_two_heads, folder, "device.backend=xla"), marks=pytest.mark.xla),
    ],
    ids=["two-processes", "xla"],
)
def test_a_model_with_an_auxiliary_head_trains_on_any_layout(tmp_path, elsewhere):
    first_only, both = train_two_heads(tmp_path / "one")
    for run, reference in zip(elsewhere(tmp_path / "other"), (first_only, both), strict=True):
        assert_lockstep(run, reference)
        assert run.evals[-1] == pytest.approx(reference.evals[-1], abs=1e-4)
    assert "leaves out some of the model's 2 outputs" in first_only.legs[0]["plan"]["notes"][0]
    assert not torch.equal(first_only.weights()["aux.weight"], both.weights()["aux.weight"])
    assert [(metric.name, metric.higher_is_better) for metric in both.metrics] == [("loss", False), ("aux_right", None)]


class Sums(Task):
    """No images at all."""

    metrics = (Metric("error", higher_is_better=False),)

    def arrays(self, size):
        return {"terms": Array((4,)), "sum": Array(())}

    def forward(self, model, batch):
        return {"sum": model(batch["terms"])[:, 0], "terms": batch["terms"]}

    def losses(self, output, batch):
        return (output["sum"] - batch["sum"]).square()

    def scores(self, output, batch):
        return {"error": (output["sum"] - batch["sum"]).abs()}


def sums(count=VAL_IMAGES):
    return [(terms, terms.sum()) for terms in np.random.default_rng(count).normal(size=(count, 4))]


def train_sums(folder, *overrides, task=None, **changes):
    parts = {"model": lambda: nn.Linear(4, 1), "train_set": sums(88), "val_set": sums(), "task": task or Sums()}
    return train_small(folder, *overrides, **parts | changes)


class SomeUnreadable(list):
    def __getitem__(self, index):
        if index == 4:
            raise xbench.data.Unreadable("it is gone")
        return super().__getitem__(index)


def test_a_task_of_any_arrays_learns_and_leaves_out_what_cannot_be_read(tmp_path):
    sets = {"train_set": SomeUnreadable(sums(88)), "val_set": SomeUnreadable(sums())}
    run = train_sums(tmp_path, "train.epochs=20", "optim.lr=0.2", "optim.weight_decay=0", **sets)
    terms, weights = np.delete([terms for terms, _ in sums()], 4, 0), run.weights()
    errors = terms @ weights["weight"][0].numpy() + weights["bias"].item() - terms.sum(1)
    assert run.evals[-1]["count"] == VAL_IMAGES - 1 and run.evals[-1]["error"] < 0.05
    assert run.evals[-1]["error"] == pytest.approx(np.abs(errors).mean(), abs=1e-6)
    assert (tmp_path / "unreadable.jsonl").read_text().count("item 4: it is gone") == 2


def changed(**methods):
    return {"task": type("Changed", (Sums,), methods)()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            changed(arrays=lambda s, size: {"terms": Array((5,)), "sum": Array(())}),
            r"'terms' of training item .* shaped \(4,\)",
        ),
        (changed(arrays=lambda s, size: {"terms": Array((4,), "int32"), "sum": Array(())}), "is float64, but .* int32"),
        (changed(arrays=lambda s, size: {"terms": Array((4,), "float64")}), "one of the types uint8"),
        (changed(arrays=lambda s, size: {"terms": (4,)}), "needs a shape and a type"),
        (changed(arrays=lambda s, size: {"terms": Array((4,))}), "is a tuple of 2, but the task declares terms"),
        (changed(forward=lambda s, model, batch: model(batch["terms"]).sum()), "samples on axis 0"),
        (changed(losses=Task.losses), "needs a method losses"),
        (changed(scores=lambda s, output, batch: {"error": output["sum"].mean()}), "belongs in counts"),
        (changed(summarize=lambda s, scores, counts: {"error": scores["error"]}), "single numbers"),
        (changed(summarize=lambda s, scores, counts: {"errors": 1}), "metrics name 'error'"),
        (changed(summarize=lambda s, scores, counts: {"error": 1, "step": 1}), "rename it"),
        ({"task": type("Both", (nn.Module, Sums), {})()}, "list xbench.Task before nn.Module"),
        ({"task": Sums}, "an instance of a subclass"),
        ({"loss": cross_entropy}, "not both"),
        ({"val_set": [(np.zeros(3), 0)]}, "'terms' of validation item 0"),
    ],
)
def test_a_task_that_cannot_work_says_what_to_change_before_the_first_step(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train_sums(tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_an_integer_that_a_tpu_could_not_hold_is_refused_everywhere(tmp_path):
    task = changed(arrays=lambda s, size: {"terms": Array((4,)), "sum": Array((), "int64")})
    with pytest.raises(UserError, match="does not fit 32 bits"):
        train_sums(tmp_path, **task, train_set=[(np.zeros(4), 2**31)])


def test_a_data_sets_own_draws_are_keyed_for_a_task(tmp_path):
    class Noisy(list):
        def __getitem__(self, index):
            terms, total = super().__getitem__(index)
            return terms + np.random.normal(size=4), total

    one, two = (train_sums(tmp_path / str(n), f"data.workers={n}", train_set=Noisy(sums(88))) for n in (0, 2))
    assert_same_bits(one, two)


def test_so_are_those_of_a_data_set_of_images(tmp_path):
    class Flipping(Colours):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image[::-1] if random.random() < 0.5 else image, label

    parts = colours() | {"train_set": Flipping(range(88)), "val_set": Flipping(range(9)), "transform": v2.Identity()}
    one, two = (train_small(tmp_path / str(n), f"data.workers={n}", "augment.repeats=3", **parts) for n in (0, 2))
    assert_same_bits(one, two)
    assert one.evals == two.evals


def test_a_transform_and_a_task_may_edit_what_they_are_handed(tmp_path):
    def cut_out(item, rng):
        item[0][rng.integers(4)] = 0
        return item

    def losses(self, output, batch):
        return (output["sum"] - batch["sum"].mul_(2)).square()

    items = sums(88)
    run = train_sums(tmp_path, "train.ema_decay=1e-9", transform=cut_out, train_set=items, **changed(losses=losses))
    assert all(terms.all() for terms, _ in items)
    assert run.evals[-1]["ema_loss"] == pytest.approx(run.evals[-1]["loss"])


class Sometimes(Sums):
    """A second head that only rare samples train."""

    def forward(self, model, batch):
        return {"sum": model[0](batch["terms"])[:, 0], "rare": model[1](batch["terms"])[:, 0]}

    def losses(self, output, batch):
        losses, is_rare = super().losses(output, batch), batch["sum"] > 2.5
        return losses + is_rare * (output["rare"] - 3).square() if is_rare.any() else losses


def train_branching(folder):
    def model():
        return nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])

    layouts = {"exact": "device.exact=true", "passes": "train.micro_batch=3"}
    return [train_sums(folder / name, setting, task=Sometimes(), model=model) for name, setting in layouts.items()]


def test_a_loss_that_branches_on_its_samples_is_the_same_on_two_processes(tmp_path):
    (exact, passes), (exact_on_two, passes_on_two) = (
        train_branching(tmp_path),
        in_world(2, train_branching, tmp_path / "2")[0],
    )
    assert_same_bits(exact_on_two, exact)
    assert_lockstep(passes_on_two, passes)
    assert_lockstep(passes, exact)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        (changed(scores=lambda s, o, b: {"error": o["sum"] - o["sum"].mean()}), "score 'error' depends on the other"),
        (changed(counts=lambda s, o, b: {"mean": o["sum"].mean()}), "count 'mean' does not add up"),
        ({"transform": lambda item: (item[0], -item[1])}, "the transform left terms unchanged"),
    ],
)
def test_what_is_likely_a_mistake_is_noted(changes, note):
    def notes(**parts):
        with Trainer.ready(small(), Parts(lambda: nn.Linear(4, 1), sums(), sums(), **parts)) as trainer:
            return trainer.plan.all_notes

    assert notes(task=Sums()) == ()
    assert note in notes(**{"task": Sums()} | changes)[0]


def test_raw_pixels_are_not_passed_off_as_floats(tmp_path):
    task = changed(arrays=lambda s, size: {"image": Array((3, 4, 4))})
    with pytest.raises(UserError, match="is uint8, but the task declares float32"):
        train_sums(tmp_path, **task, train_set=[{"image": torch.zeros(3, 4, 4, dtype=torch.uint8)}])


def test_changed_float_targets_are_another_data_set(tmp_path):
    train_sums(tmp_path, "train.stop_at_step=1")
    with pytest.raises(UserError, match="the train images"):
        train_sums(tmp_path, train_set=[(terms, total * 1.01) for terms, total in sums(88)])
