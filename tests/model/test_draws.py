"""Whatever a model draws, in whatever layout, is keyed; and has the distribution of torch's own function."""

import copy
import random

import numpy as np
import pytest
import timm
import torch
from scipy import stats
from timm.layers import DropBlock2d, PatchDropout
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import DROPOUT, assert_lockstep, on_xla, train
from xbench.model.cuts import try_two_cuts
from xbench.model.keying import key_model
from xbench.model.recomputation import unkey_what_is_recomputed_wrongly


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


# Six tokens, a count that is easily taken for one of samples.
TOKENS = torch.randn(1000, 6, 8, generator=torch.Generator().manual_seed(0))


def tokens(rows):
    return TOKENS[list(rows)]


def keyed(module, inputs=tokens):
    def forward(rows):
        return module(inputs(rows))

    model, _ = key_model(module, forward)
    unkey_what_is_recomputed_wrongly(model, forward)
    return model, try_two_cuts(model, forward)


def run(model, slots, step=0, inputs=tokens):
    model.samples.begin(model.samples.draw(0, step, slots), None)
    return model.module(inputs(slots))


def tokens_first(x, layer):
    return layer(x.transpose(0, 1)).transpose(0, 1)


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, **options)


LAYOUTS = {
    "tokens first": lambda: Calls(tokens_first, nn.Dropout()),
    "samples last": lambda: Calls(lambda x: F.dropout(x.permute(1, 2, 0)).permute(2, 0, 1)),
    "samples merged": lambda: Calls(lambda x, drop: drop(x.flatten(0, 1)).view_as(x), nn.Dropout()),
    "tokens merged": lambda: Calls(tokens_first, Calls(lambda x, d: d(x.flatten(0, 1)).view(x.shape), nn.Dropout())),
    "a table": lambda: Calls(lambda x, drop: x + drop(torch.ones(6, 8)), nn.Dropout()),
    "a table of three rows": lambda: Calls(lambda x, drop: x + drop(torch.ones(3, 16)).view(6, 8), nn.Dropout()),
    "one number": lambda: Calls(lambda x: x * torch.rand(()) + torch.randint(1000, (1,)).item()),
    "a permutation": lambda: Calls(lambda x: x[:, torch.randperm(6)]),
    "patch dropout": lambda: PatchDropout(0.4),
    "DropBlock": lambda: Calls(lambda x, drop: drop(x[:, None])[:, 0], DropBlock2d(0.4, 2)),
    "encoder": lambda: encoder(batch_first=True),
    "encoder, tokens first": lambda: Calls(tokens_first, encoder()),
    "attention weights": lambda: Calls(lambda x, a: a(x, x, x)[0], nn.MultiheadAttention(8, 2, 0.3, batch_first=True)),
    "a distribution": lambda: Calls(lambda x: torch.distributions.Normal(x, 2).rsample()),
    "categorical": lambda: Calls(lambda x: torch.distributions.Categorical(logits=x).sample()),
    "gumbel": lambda: Calls(F.gumbel_softmax),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_draw_follows_the_step_and_the_slot_in_any_layout(name):
    model, cuts = keyed(LAYOUTS[name]())
    assert (model.unkeyed, cuts.cause) == ({}, None)
    before, whole = torch.get_rng_state(), run(model, range(9))
    torch.testing.assert_close(torch.cat([run(model, range(5)), run(model, range(5, 9))]), whole)
    assert not torch.equal(run(model, range(9), step=1), whole)
    assert torch.equal(torch.get_rng_state(), before)


WEIGHTS = torch.tensor([0.1, 0.0, 0.5, 0.15, 0.25])
FUNCTIONS = {
    "rand": lambda x: torch.rand(*x.shape),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.bfloat16).clamp(max=0.9),
    "randn": lambda x: torch.randn(size=x.shape, dtype=torch.float64),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-2, high=5, size=x.shape),
    "randint_like": lambda x: torch.randint_like(x, 7),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid() / 2),
    "bernoulli_": lambda x: x.bool().bernoulli_(0.2),
    "uniform_": lambda x: x.uniform_(-1, 3),
    "normal_": lambda x: x.normal_(1, std=3),
    "normal": lambda x: torch.normal(x, 2.0),
    "normal of a size": lambda x: torch.normal(3.0, 2.0, x.shape),
    "exponential_": lambda x: x.exponential_(3),
    "multinomial": lambda x: torch.multinomial(WEIGHTS.expand(len(x) * 6, 5), 2)[:, 1].view(-1, 6),
    "with replacement": lambda x: WEIGHTS.expand(len(x), 5).multinomial(40, replacement=True),
    "dropout in place": lambda x: (F.dropout(x, 0.3, inplace=True), x)[1],
    "dropout1d": lambda x: F.dropout1d(x, 0.3).sum(2),
    "dropout3d": lambda x: nn.Dropout3d(0.3)(x[..., None, None]).sum((2, 3, 4)),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True).mul(1000).round(),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x, 0.3, True).sum(2).mul(1000).round(),
    "rrelu": lambda x: F.rrelu(x, 0.1, 0.9, True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_keyed_function_has_torchs_distribution(name):
    model, _ = keyed(Calls(FUNCTIONS[name]))
    torch.manual_seed(1)
    ours, theirs = run(model, range(1000)), FUNCTIONS[name](tokens(range(1000)))
    assert (model.unkeyed, ours.shape, ours.dtype) == ({}, theirs.shape, theirs.dtype)
    assert stats.ks_2samp(ours.flatten().float(), theirs.flatten().float(), method="asymp").pvalue > 1e-3


MASK = torch.tensor([[1, 0, 1, 1, 0, 1], [0] * 6, *[[1] * 6] * 4]).bool()


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"attn_mask": MASK}, {"attn_mask": tokens([0])[0, :, :6], "scale": 2}, {"enable_gqa": True}],
    ids=["causal", "boolean", "added", "grouped"],
)
def test_attention_with_a_vanishing_dropout_is_torchs(options):
    def attend(x, rate=1e-12):
        query = x.view(-1, 6, 4, 2).transpose(1, 2)
        key = query[:, :2] if "enable_gqa" in options else query
        return F.scaled_dot_product_attention(query, key, key.cos(), dropout_p=rate, **options)

    model, _ = keyed(Calls(attend))
    assert len(model.samples.draws) == 1
    torch.testing.assert_close(run(model, range(5)), attend(tokens(range(5)), 0.0))


@pytest.mark.parametrize("block", [3, 4, 9])
def test_dropblock_has_the_scale_of_timms_on_a_large_batch(block):
    def ones(rows):
        return torch.ones(len(rows), 1, 7, 10)

    plain = DropBlock2d(0.2 if block < 9 else 0.02, block)
    ours = run(keyed(copy.deepcopy(plain), ones)[0], range(40_000), inputs=ones)
    torch.manual_seed(0)
    theirs = plain(ones(range(40_000)))
    assert ours.max().item() == pytest.approx(theirs.max().item(), rel=0.01) and ours.max() > 1.1
    torch.testing.assert_close(ours.mean(0), theirs.mean(0), atol=0.03, rtol=0)


def test_a_new_kind_of_draw_leaves_the_masks_of_dropout_alone():
    def model(first):
        return Calls(lambda x, drop: F.dropout(drop(x + 0 * first(x))), nn.Dropout())

    with_noise, without = (run(keyed(model(first))[0], range(4)) for first in (torch.randn_like, torch.ones_like))
    assert torch.equal(with_noise, without)


def scaled(x, weight):
    return (F.dropout(x * weight) * torch.rand_like(x)).square()


class Blocks(nn.Module):
    def __init__(self, how, recompute):
        super().__init__()
        self.weight, self.how, self.recompute = nn.Parameter(torch.ones(8)), how, recompute
        self.drop, self.layer = nn.Dropout(), Calls(lambda x: scaled(x, 1))

    def forward(self, x):
        blocks = {
            "a layer": [lambda x: self.layer(x * self.weight)],
            "a function": [lambda x: scaled(x, self.weight)],
            "a shared layer": [lambda x: self.drop(x * self.weight).square() + 1] * 2,
        }
        for block in blocks[self.how]:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return x


@pytest.mark.parametrize("how", ["a layer", "a function", "a shared layer"])
def test_a_checkpointed_block_is_recomputed_with_its_own_draws(how):
    model, _ = keyed(Blocks(how, recompute=True))
    assert bool(model.unkeyed) == (how != "a layer")
    gradients = []
    for model.module.recompute in (True, False):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(run(model, range(4)).sum(), model.module.weight)
    assert torch.equal(*gradients)


@pytest.mark.parametrize(
    ("function", "source"),
    [
        (lambda x: torch.poisson(x.abs()), "poisson"),
        (lambda x: torch.stack([row * torch.rand(()) for row in x]), "rand"),
        (lambda x: x * torch.tensor([random.random() < 1e-9 for _ in x])[:, None, None], "Python's"),
        (lambda x: x + torch.from_numpy(np.random.rand(*x.shape)), "Python's"),
        (lambda x: x + torch.rand(x.shape, generator=torch.Generator()), "rand"),
    ],
)
def test_what_cannot_be_keyed_is_found_with_its_layer(function, source):
    model, _ = keyed(nn.Sequential(nn.Dropout(), nn.Sequential(nn.ReLU(), Calls(function), nn.ReLU())))
    ((found, layer),) = model.unkeyed.items()
    assert found.startswith(source) and layer == "1.1"


def test_a_draw_from_python_that_all_samples_share_is_the_same_on_any_cut(tmp_path):
    def model():
        scale = Calls(lambda x: x * random.uniform(0, 2) + np.random.normal())
        return nn.Sequential(scale, nn.Flatten(), nn.Linear(3 * 28 * 28, 10))

    whole, cut = (
        train(tmp_path / f"{n}", "train.stop_at_step=3", f"train.micro_batch={n}", model=model) for n in (32, 8)
    )
    assert whole.legs[0]["plan"]["layout_notes"] == []
    assert_lockstep(cut, whole)


def test_the_table_of_a_relative_position_model_is_dropped_alike_for_all_samples():
    sizes = {"img_size": 32, "embed_dim": 16, "depth": 1, "num_heads": 2}
    model, cuts = keyed(
        timm.create_model("vit_relpos_small_patch16_224", **sizes), lambda r: torch.ones(len(r), 3, 32, 32)
    )
    assert [(draw.site.layer, draw.axis) for draw in model.samples.draws] == [("blocks.0.attn.rel_pos.mlp.drop1", None)]
    assert (model.unkeyed, cuts.cause) == ({}, None)


@pytest.mark.xla
@pytest.mark.tpu
def test_a_vit_with_patch_dropout_stays_in_lockstep_on_xla(tmp_path):
    settings = (*DROPOUT, "model.args.depth=1", "model.args.patch_drop_rate=0.4", "train.stop_at_step=10")
    on_devices = on_xla(2, train, tmp_path / "xla", *settings, "device.backend=xla", "device.precision=fp32")
    assert "traced once and replayed" in on_devices.legs[0]["plan"]["tracing"]
    assert_lockstep(on_devices, train(tmp_path / "cpu", *settings))
