import copy

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d, DropPath
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import on_xla, tiny, train
from xbench import UserError, open_backend
from xbench.model import keying
from xbench.model.batchnorm import take_statistics, update_running_statistics


def key_model(module, size, **options):
    return keying.key_model(module, lambda rows: module(torch.zeros(len(rows), 3, size, size)), **options)[0]


class Wrapped(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x).flatten(1)


def masks(layer, slots, seed=0, step=0, send=lambda *tensors: tensors):
    model = key_model(Wrapped(layer), 8)
    keys, ones = send(model.samples.draw(seed, step, slots), torch.ones(len(slots), 3, 8, 8))
    model.samples.begin(keys, None)
    return model.module(ones).cpu()


def test_dropout_has_its_rate_and_no_pattern():
    kept = masks(nn.Dropout(0.3), range(2000))
    assert kept.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (kept == 0).float().mean().item() == pytest.approx(0.3, abs=0.003)
    for matrix in (kept.T, kept[:192, :]):  # between elements, and between samples
        correlations = torch.corrcoef(matrix) - torch.eye(len(matrix))
        assert correlations.abs().max() < 5 / matrix.shape[1] ** 0.5


@pytest.mark.parametrize(("layer", "units"), [(DropPath(0.3), 1), (nn.Dropout2d(0.3), 3)])
def test_whole_samples_or_channels_are_dropped(layer, units):
    kept = masks(layer, range(4000)).view(4000, units, -1)
    assert (kept == kept[:, :, :1]).all()
    assert (kept == 0).float().mean().item() == pytest.approx(0.3, abs=0.025)


def test_a_mask_follows_the_seed_step_and_slot_alone():
    whole = masks(nn.Dropout(0.5), range(16))
    assert torch.equal(masks(nn.Dropout(0.5), range(5, 9)), whole[5:9])
    assert not torch.equal(masks(nn.Dropout(0.5), range(16), step=1), whole)
    assert not torch.equal(masks(nn.Dropout(0.5), range(16), seed=1), whole)


def test_a_shared_layer_draws_anew_at_each_call():
    layer = nn.Dropout(0.5)
    assert (masks(nn.Sequential(layer, layer), range(500)) > 0).float().mean().item() == pytest.approx(0.25, abs=0.01)


def masks_on(backend_name):
    with open_backend(tiny(f"device.backend={backend_name}")) as backend:
        return masks(nn.Sequential(nn.Dropout(0.3), DropPath(0.2)), range(64), send=backend.send).ne(0).tolist()


@pytest.mark.xla
@pytest.mark.tpu
def test_xla_draws_the_same_masks():
    assert on_xla(8, masks_on, "xla") == masks_on("cpu")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_vit", {"attn_drop_rate": 0.1, "proj_drop_rate": 0.1, "pos_drop_rate": 0.1}),
        ("test_efficientnet", {}),
        ("test_convnext", {}),
        (
            "swin_tiny_patch4_window7_224",
            {"attn_drop_rate": 0.1, "depths": (1, 1, 1, 1), "embed_dim": 24, "img_size": 160},
        ),
    ],
)
def test_timm_models_read_no_global_rng(name, arguments):
    plain = timm.create_model(name, drop_rate=0.2, drop_path_rate=0.2, **arguments)
    names = list(plain.state_dict())
    model, x = key_model(plain, 160), torch.rand(2, 3, 160, 160)
    assert (model.unkeyed, list(model.module.state_dict())) == ({}, names)

    def forward(step):
        model.samples.begin(model.samples.draw(0, step, range(2)), None)
        with model.functional:
            return model.module(x)

    assert torch.equal(forward(0), forward(0))
    assert not torch.equal(forward(0), forward(1))


def test_a_model_that_does_not_take_the_image_size(tmp_path):
    with pytest.raises(UserError, match=r"data\.image_size=28"):
        train(tmp_path, model=Wrapped(nn.Linear(5, 2)))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, BatchNormAct2d])
def test_grouped_batchnorm_equals_plain_batchnorm_group_by_group(kind, traced):
    torch.manual_seed(0)
    plain = kind(3, momentum=0.3)
    nn.init.normal_(plain.weight), nn.init.normal_(plain.bias)
    model = key_model(Wrapped(copy.deepcopy(plain)), 4, traced=traced)
    (grouped,) = model.module.layers
    x, upstream = (torch.randn(12, 3, 4, 4) * 2 + 1).requires_grad_(), torch.randn(12, 48)

    model.samples.begin(torch.zeros(12, 1), 4)
    ours = model.module(x)
    layers, (statistics,) = take_statistics(model.batch_norms, torch.full((12,), 1 / 12))
    update_running_statistics(layers, statistics)
    replicas = [copy.deepcopy(plain) for _ in range(3)]  # as on three GPUs
    theirs = torch.cat([replica(part) for replica, part in zip(replicas, x.chunk(3), strict=True)]).flatten(1)

    torch.testing.assert_close(ours, theirs)
    dx, dw = torch.autograd.grad(ours, [x, grouped.weight], upstream)
    expected_dx, *dws = torch.autograd.grad(theirs, [x, *(replica.weight for replica in replicas)], upstream)
    torch.testing.assert_close((dx, dw), (expected_dx, sum(dws)))
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        mean = torch.stack([getattr(replica, name).float() for replica in replicas]).mean(0)
        torch.testing.assert_close(getattr(grouped, name).float(), mean)
    plain.load_state_dict(grouped.state_dict())
    torch.testing.assert_close(grouped.eval()(x), plain.eval()(x))


class Copies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ("cat", "stack", "clone", "copy_", "_to_copy"):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batchnorm_groups_copy_no_activations(layout, dtype, affine):
    torch.manual_seed(0)
    plain = nn.BatchNorm2d(3, affine=affine)
    model = key_model(Wrapped(copy.deepcopy(plain)), 8)
    (grouped,) = model.module.layers
    x, upstream = ((torch.randn(16, 3, 8, 8) + 3).to(dtype, memory_format=layout) for _ in range(2))
    model.samples.begin(torch.zeros(16, 1), 4)
    with Copies() as copies:
        y = grouped(x.requires_grad_())
        ours = torch.autograd.grad(y, [x, *grouped.parameters()], upstream)
    assert copies.largest <= 4 * 2 * 3  # the statistics
    assert y.is_contiguous(memory_format=layout) and ours[0].is_contiguous(memory_format=layout)

    expected = torch.cat([plain(part) for part in x.float().chunk(4)])
    theirs = torch.autograd.grad(expected, [x, *plain.parameters()], upstream.float())
    tolerance = {"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close((y, *ours), (expected.to(dtype), *theirs), **tolerance)


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(2, 3),
    "samples inside": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "some channels": lambda x: torch.cat([x, x], 1)[:, :3],
    "expanded": lambda x: x[:, :, :1, :1].expand_as(x),
}


@pytest.mark.parametrize("of_gradient", LAYOUTS)
@pytest.mark.parametrize("of_input", LAYOUTS)
def test_batchnorm_groups_in_any_memory_layout(of_input, of_gradient):
    torch.manual_seed(0)
    x, upstream = (LAYOUTS[name](torch.randn(16, 3, 4, 4) + 3) for name in (of_input, of_gradient))
    ours, theirs = by_groups_and_by_hand(x, upstream)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_exact_mode_has_the_bits_of_plain_batchnorm():
    torch.manual_seed(0)
    with open_backend(tiny("device.exact=true")):
        ours, theirs = by_groups_and_by_hand(torch.randn(16, 3, 4, 4), torch.randn(16, 3, 4, 4))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def by_groups_and_by_hand(x, upstream):
    """Each way's output and gradients."""
    plain = nn.BatchNorm2d(3)
    model = key_model(Wrapped(copy.deepcopy(plain)), 4)
    (grouped,) = model.module.layers
    model.samples.begin(torch.zeros(16, 1), 4)
    x.requires_grad_()
    outputs = {grouped: grouped(x), plain: torch.cat([plain(part.contiguous()) for part in x.chunk(4)])}
    return [(y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)) for layer, y in outputs.items()]
