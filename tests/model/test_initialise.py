import numpy as np
import pytest
import timm
import torch
from scipy import stats
from torch import nn

from tests.support import ROOT, command, tiny
from xbench import resolve
from xbench.model.build import build_keyed, build_model
from xbench.rundir.tensors import digest

MODELS = {
    "vit": (),
    "resnet": ("model.name=resnet10t",),
    "mobilenet": ("model.name=mobilenetv2_035",),
    "sincos": ("model.sincos_positions=true", "model.args.weight_init=jax"),
}
# The same on torch 2.9 and 2.14. A change here breaks the promise that a seed gives the same run.
GOLDEN = {
    "vit": "914b6a32c84c9708",
    "resnet": "c2d49930a8d78149",
    "mobilenet": "8b20da71de12ad6f",
    "sincos": "deb1785ea0f96e0d",
    "own": "68f51a46f2a3a9b0",
}


def built(*overrides):
    return build_model(resolve(tiny(*overrides)), range(10)).module


def hashes():
    def own():
        layer = nn.Linear(300, 300)
        nn.init.trunc_normal_(layer.weight, std=0.02, a=-0.04, b=0.04)  # torch changed its algorithm
        return layer

    modules = {**{name: built(*overrides) for name, overrides in MODELS.items()}, "own": build_keyed(own, 0).module}
    return {name: digest(module.state_dict())[:16] for name, module in modules.items()}


def test_golden_weights_whatever_the_global_rng_held():
    torch.manual_seed(123)
    before = torch.get_rng_state()
    assert hashes() == GOLDEN
    assert torch.equal(torch.get_rng_state(), before)


def test_the_same_without_vector_instructions():
    code = "from tests.model.test_initialise import hashes; print(hashes())"
    plain = {"ATEN_CPU_CAPABILITY": "default", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-AVX512F"}
    assert command("-c", code, cwd=ROOT, **plain).stdout.strip() == str(GOLDEN)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "mobilenetv2_035"])
def test_each_tensor_keeps_timms_distribution(name):
    ours = build_keyed(lambda: timm.create_model(name), 0).module.state_dict()
    torch.manual_seed(0)
    tested = 0
    for key, theirs in timm.create_model(name).state_dict().items():
        if theirs.unique().numel() == 1:
            assert torch.equal(ours[key], theirs)
        else:
            assert stats.ks_2samp(ours[key].flatten(), theirs.flatten(), method="asymp").pvalue > 1e-4, key
            tested += 1
    assert tested > 10


def test_unkeyed_initialisation_is_reported():
    assert "randperm" in build_keyed(lambda: nn.Embedding.from_pretrained(torch.randperm(9)[None].float()), 0).notes[0]


def test_sincos_positions_are_fixed_and_follow_the_formula():
    table = built("model.sincos_positions=true").pos_embed
    assert not table.requires_grad
    row, column, omega = 2, 3, 1 / 10_000 ** (np.arange(8) / 7)
    expected = [*np.sin(column * omega), *np.cos(column * omega), *np.sin(row * omega), *np.cos(row * omega)]
    assert table[0, 1 + 4 * row + column].tolist() == pytest.approx(expected, abs=1e-7)
