"""What depends on the layout is named before the first step, and what the note still promises holds."""

import random
import runpy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from tests.model.test_draws import Calls
from tests.support import ROOT, assert_close_weights, assert_lockstep, assert_same_bits, in_world, open_step, train
from xbench import UserError
from xbench.compare.diff import diff


def zeroed(layer):
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def around(*layers):
    """The layers sit in a branch that starts at zero, so the model's output does not show them."""
    branch = nn.Sequential(*layers, zeroed(nn.Conv2d(4, 4, 1)))
    return nn.Sequential(nn.Conv2d(3, 4, 7, 7), Calls(lambda x, f: x + f(x), branch), nn.Flatten(), nn.Linear(64, 10))


class OwnNorm(nn.BatchNorm2d):
    pass


class Counts(nn.Module):
    def __init__(self, gain, start=0):
        super().__init__()
        self.calls, self.gain = start, gain

    def forward(self, x):
        self.calls += 1
        return x * self.gain(self.calls)


class Centres(nn.Module):
    """Each process moves this buffer by its own samples, and the next step uses it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, x):
        centred = x - self.centre.clone()
        if self.training:
            self.centre.lerp_(x.detach().std(), 0.5)
        return centred


def noise():
    return Calls(lambda x: x + torch.poisson(x.abs()) * sum(random.random() for _ in x))


CUT = "gives a sample another result when the batch is cut differently. The results change with the layout"
STILL = "on one layout the run still repeats and resumes"
NAMED = {
    "mean": (lambda: [Calls(lambda x: x - x.mean(0))], f"the layer 1.layers.0.0 (Calls) {CUT}; {STILL}"),
    "neighbour": (lambda: [nn.ReLU(), Calls(lambda x, f: f(x + x.roll(1, 0)), nn.ReLU())], f"0.1 (Calls) {CUT}"),
    "length": (lambda: [Calls(lambda x: x / len(x))], CUT),
    "shuffle": (lambda: [Calls(lambda x: x + x[torch.randperm(len(x))] * torch.rand_like(x))], CUT),
    "subclass": (lambda: [OwnNorm(4)], "the layer 1.layers.0.0 (OwnNorm) changes its buffer running_mean"),
    "no statistics": (lambda: [nn.BatchNorm2d(4, track_running_stats=False)], f"(BatchNorm2d) {CUT}"),
    "spectral": (lambda: [spectral_norm(nn.Conv2d(4, 4, 3, padding=1))], "(_SpectralNorm) changes its buffer _"),
    "noise": (lambda: [noise()], "(Calls) draws randomness that xbench cannot key (poisson, Python's"),
    "counter": (lambda: [Counts(lambda calls: calls)], "even on one layout a resumed run differs"),
    "behind a zero": (lambda: [zeroed(nn.Conv2d(4, 4, 1)), Calls(lambda x: x - x.mean(0))], f"0.1 (Calls) {CUT}"),
    "needs three": (
        lambda: [Calls(lambda x, d: d(x + x[2]) if d.training else x, nn.Identity())],
        "could not be tried",
    ),
    "counting tensor": (lambda: [Counts(lambda calls: calls < 99, torch.zeros(()))], "changes its attribute"),
    "late counter": (lambda: [Counts(lambda calls: calls < 99)], "changes its attribute 1.layers.0.0.calls in every"),
}


def plan_of(*overrides, **parts):
    with open_step(*overrides, **parts) as (step, _):
        return step.plan


@pytest.mark.parametrize("name", NAMED)
def test_the_plan_names_the_layer(name):
    layers, words = NAMED[name]
    (note,) = plan_of(model=lambda: around(*layers())).layout_notes
    assert words in note


def hooked(x):
    x.register_hook(torch.clone)
    return x


def frozen(x, layer):
    with torch.inference_mode():
        y = layer(x)
    return x + y.clone()


class WithAMean(nn.Sequential):
    def forward(self, x):
        logits = super().forward(x)
        return logits, logits.mean(0)


HARMLESS = {
    "sort": lambda: around(Calls(lambda x: torch.sort(x, axis=1).values)),
    "hook": lambda: around(Calls(lambda x, drop: drop(hooked(x) if drop.training else x), nn.Dropout())),
    "inference mode": lambda: around(Calls(frozen, nn.Tanh())),
    "vmap": lambda: around(Calls(lambda x, layer: torch.vmap(layer)(x), nn.Tanh())),
    "an output that is not trained": lambda: WithAMean(around()),
    "lazy": lambda: around(nn.LazyConv2d(4, 1), nn.LazyBatchNorm2d()),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_only_unusual_gets_no_note(name):
    assert plan_of("device.exact=true", model=HARMLESS[name]).layout_notes == ()


def test_the_trial_leaves_weights_at_zero_and_a_lazy_layer_follows_the_seed():
    def weights(seed):
        with open_step(f"seed={seed}", model=HARMLESS["lazy"]) as (step, _):
            return [layer.weight for layer in step.model[1].layers[0]]

    lazy, _, zeros = weights(0)
    assert torch.equal(lazy, weights(0)[0]) and not torch.equal(lazy, weights(1)[0]) and not zeros.any()


def skipping(chance):
    def layer(x, block):
        return x if block.training and chance() < 0.5 else x + block(x)

    blocks = (nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(4))
    return around(*(Calls(layer, block) for block in blocks))


def skip_blocks(folder, *overrides):
    settings = ("train.stop_at_step=6", "model.bn_group=8", "optim.lr=0.02", *overrides)
    chances = {"torch": lambda: torch.rand(()), "python": lambda: random.random()}
    return [train(folder / name, *settings, model=lambda c=chance: skipping(c)) for name, chance in chances.items()]


def test_blocks_that_are_skipped_by_chance_are_the_same_on_any_layout(tmp_path):
    for ours, theirs in zip(in_world(2, skip_blocks, tmp_path / "2")[0], skip_blocks(tmp_path / "1"), strict=True):
        assert ours.legs[0]["plan"]["layout_notes"] == []
        assert_lockstep(ours, theirs)
        assert_close_weights(
            *({n: t for n, t in r.weights().items() if "running_var" in n} for r in (ours, theirs)), 1e-4
        )
        assert all(0 < count < 6 for name, count in ours.weights().items() if name.endswith("num_batches_tracked"))


def test_rounding_that_a_network_blows_up_is_not_taken_for_a_cause():
    def rounds_by_length(x):
        return x * (1 + len(x) * 2.0**-24)

    def model():
        return around(Calls(rounds_by_length), Calls(lambda x: (x * 1e5).sin()))

    assert plan_of(model=model).layout_notes == ()


EVONORM = ("model.name=test_efficientnet", "model.args.norm_layer=evonormb0", "train.stop_at_step=1")


def test_the_note_is_stored_and_is_the_first_cause_of_a_difference(tmp_path):
    whole, cut = (train(tmp_path / f"{rows}", *EVONORM, f"train.micro_batch={rows}") for rows in (32, 8))
    assert "Most likely to matter: the layer bn1 (EvoNorm2dB0) changes its buffer" in diff(whole, cut).verdict


def test_exact_mode_refuses_it():
    with pytest.raises(UserError, match=r"same bits on any layout, but the layer bn1 \(EvoNorm2dB0\) .*exact=false"):
        plan_of(*EVONORM, "device.exact=true")


def test_a_draw_in_evaluation_is_noted():
    (note,) = (note for note in plan_of(model=lambda: around(Calls(torch.rand_like))).notes if "evaluation" in note)
    assert "draws randomness in evaluation (rand_like)" in note


def test_a_draw_that_begins_after_the_trial_is_reported_and_stored(tmp_path):
    def model():
        return around(Calls(lambda x: sum(torch.rand_like(x) for _ in range(1 + (len(x) > 4))) * x))

    (note,) = train(tmp_path, "train.stop_at_step=2", model=model).legs[0]["plan"]["layout_notes"]
    assert note.startswith("by step 2, the model has drawn randomness in code that the trial")


def unruly():
    return nn.Sequential(noise(), Centres(), around(spectral_norm(nn.Conv2d(4, 4, 1))))


def straight_and_resumed(folder):
    images = np.random.default_rng(0).integers(0, 256, (48, 28, 28, 3), np.uint8)
    data = [(image, index % 10) for index, image in enumerate(images)]
    settings = ("train.epochs=1", "train.global_batch=12", "train.micro_batch=2", "model.num_classes=10")
    runs = []
    for name, stop in (("straight", "null"), ("resumed", 2), ("resumed", "null")):
        random.seed(), torch.seed()
        parts = {"model": unruly, "train_set": data, "val_set": data[:12]}
        runs.append(train(folder / name, *settings, f"train.stop_at_step={stop}", **parts))
    return runs[0], runs[-1]


@pytest.mark.parametrize("processes", [1, 3])
def test_what_is_named_still_repeats_and_resumes_on_one_layout(tmp_path, processes):
    straight, resumed = in_world(processes, straight_and_resumed, tmp_path)[0]
    assert all(STILL in note for note in straight.legs[0]["plan"]["layout_notes"])
    assert_same_bits(resumed, straight)
    assert resumed.evals == straight.evals != []


def test_unkeyed_noise_is_new_in_every_pass_and_the_scripts_generators_are_left_alone(tmp_path):
    seen = []
    layer = Calls(
        lambda x: seen.append((torch.poisson(torch.full((len(x),), 1e6))[0].item(), *(random.random() for _ in x))) or x
    )
    with open_step("train.micro_batch=16", steps=2, model=lambda: around(layer)) as (step, batches):
        seen.clear()
        before = random.getstate(), torch.get_rng_state().tolist()
        for batch in batches:
            step(batch, 0.1)
        assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert len({draws[0] for draws in seen}) == len({draws[1] for draws in seen}) == 4

    model = around(layer)
    before = random.getstate()
    train(tmp_path, "train.stop_at_step=2", model=model)
    assert random.getstate() == before


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("vit_relpos_small_patch16_224 model.args.depth=1 model.args.embed_dim=24", "agrees"),
        ("test_vit model.args.patch_drop_rate=0.3", "agrees"),
        ("test_resnet model.args.drop_block_rate=0.1", "agrees"),
        ("optim:lookahead_adam", "agrees"),
        ("optim:kron", "named"),
    ],
)
def test_a_few_of_the_sweep(name, verdict):
    check = runpy.run_path(str(ROOT / "scripts" / "sweep_models.py"))["check"]
    with torch.compiler.set_stance("force_eager"):  # Kron compiles its update for each shape
        outcome = check(name)
    assert outcome.verdict == verdict, outcome.detail
