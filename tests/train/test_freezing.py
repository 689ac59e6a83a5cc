"""`model.freeze` against a plain loop, on every layout, and what it says of mistakes."""

from copy import deepcopy

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.layers import set_reentrant_ckpt
from torch import nn
from torch.nn import functional as F

from tests.data.support import write_folder
from tests.support import assert_close_weights, assert_same_bits, on_xla, open_step, tiny, train, train_on
from xbench import TrainLoader, UserError, open_split, resolve
from xbench.train.trainer import dry_run

STEPS = 4
RECIPE = ("model.name=test_resnet", "model.drop_path=0", "data.image_size=32", "data.mean=[0.5,0.5,0.5]")
RECIPE += ("data.std=[0.5,0.5,0.5]", "train.global_batch=12", "train.epochs=2", "train.eval_every=1")
RECIPE += ("optim.name=sgd", "optim.lr=0.02", "optim.lr_scaling=none", "optim.weight_decay=0.1", "optim.clip_norm=0.5")
RECIPE += ("schedule.name=constant", "schedule.warmup_steps=0", "train.ema_decay=0.8", "train.ema_warmup=false")
RECIPE += ("augment.mixup=0", "augment.cutmix=0", "augment.label_smoothing=0", "augment.policy=null")
EARLY = ("conv1", "bn1", "layer1", "layer2")
FREEZE_EARLY = "model.freeze=[conv1,bn1,'layer[12]']"


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Settings that start from a ResNet in which no weight or statistic has its initial value."""
    root = tmp_path_factory.mktemp("photos")
    write_folder(root / "train", 8)
    write_folder(root / "val", 1)
    torch.manual_seed(0)
    weights = timm.create_model("test_resnet", num_classes=3).state_dict()
    for tensor in weights.values():
        tensor += torch.rand(tensor.shape) / 4 if tensor.ndim == 1 else 0
    weights["bn1.bias"][0] = -0.0  # an average of it with itself is +0
    save_file(weights, root / "start.safetensors")
    return (*RECIPE, f"data.root={root}", f"model.checkpoint={root / 'start.safetensors'}")


def plain_loop(settings, frozen):
    config = resolve(tiny(*settings))
    model = timm.create_model("test_resnet", num_classes=3)
    model.load_state_dict(load_file(config.model.checkpoint))
    for name in frozen:
        model.get_submodule(name).requires_grad_(False).eval()
    training = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in training if (w.ndim > 1) == decays], "weight_decay": 0.1 * decays} for decays in (0, 1)
    ]
    optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.9, nesterov=True)
    average, norms = deepcopy(model.state_dict()), []
    with TrainLoader(config, open_split(config.data, "train"), range(STEPS), range(12), workers=0) as batches:
        for batch in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(batch.images.permute(0, 3, 1, 2) / 127.5 - 1), batch.labels).backward()
            norms.append(nn.utils.clip_grad_norm_(training, 0.5).item())
            optimizer.step()
            for name, value in model.state_dict().items():
                average[name] = 0.8 * average[name] + 0.2 * value if value.is_floating_point() else value
    return model.state_dict(), average, norms


def assert_untouched(run, frozen):
    """Those layers have their first bits in the weights and the EMA, and no optimiser state. All others have moved."""
    first, last = load_file(run.config.model.checkpoint), load_file(max((run.dir / "checkpoints").glob("step-*")))
    expected = {name for name in first if name.split(".")[0] in frozen}
    for prefix in ("model/", "ema/"):
        same = {name for name in first if last[prefix + name].numpy().tobytes() == first[name].numpy().tobytes()}
        assert same == expected
    with_state = {name.split("/")[1] for name in last if name.startswith("optimizer/")}
    assert with_state and not with_state & expected


def assert_as_the_plain_loop(run, settings, frozen):
    weights, average, norms = plain_loop(settings, frozen)
    assert [line["grad_norm"] for line in run.steps] == pytest.approx(norms, rel=1e-3) and max(norms) > 0.5
    assert_close_weights(run.weights(), weights, 1e-4)
    assert_close_weights(load_file(run.dir / "weights_ema.safetensors"), average, 1e-4)
    assert_untouched(run, frozen)


BACKBONE = (*EARLY, "layer3", "layer4")


def test_patterns_through_evaluation_checkpointing_and_a_resume(start, tmp_path):
    settings = (*start, FREEZE_EARLY, "train.grad_checkpointing=true")
    train(tmp_path, *settings, "train.stop_at_step=1")
    run = train(tmp_path, *settings)
    assert len(run.evals) == 2 and run.legs[-1]["plan"]["bn_group"] == 12
    assert_as_the_plain_loop(run, start, EARLY)


def test_a_frozen_backbone_on_two_processes_needs_no_batchnorm_group(start, tmp_path):
    run = train_on(2, tmp_path, *start, "model.freeze=backbone", "train.micro_batch=1", "model.bn_group=5")
    plan = run.legs[0]["plan"]
    assert (plan["bn_group"], plan["trainable_parameters"]) == (None, 96 * 3 + 3)
    assert not any("model.freeze" in note for note in plan["notes"])
    assert_as_the_plain_loop(run, start, BACKBONE)


def test_exact_mode_with_layer_decay_has_the_same_bits_on_two_processes(start, tmp_path):
    settings = (*start, FREEZE_EARLY, "device.exact=true", "model.bn_group=4", "optim.layer_decay=0.9")
    run = train_on(2, tmp_path / "two", *settings, "optim.name=adamw")
    assert_same_bits(run, train(tmp_path / "one", *settings, "optim.name=adamw"))
    assert_untouched(run, EARLY)


@pytest.mark.xla
@pytest.mark.parametrize(
    ("freeze", "frozen", "micro_batch"), [(FREEZE_EARLY, EARLY, 6), ("model.freeze=backbone", BACKBONE, 2)]
)
def test_the_replayed_step_on_xla(start, tmp_path, freeze, frozen, micro_batch):
    xla = ("device.backend=xla", "device.precision=fp32", f"train.micro_batch={micro_batch}")
    run = on_xla(2, train, tmp_path, *start, freeze, *xla)
    assert run.legs[0]["plan"]["tracing"] == "the step is traced once and replayed"
    assert_as_the_plain_loop(run, start, frozen)


@pytest.mark.parametrize(
    ("settings", "trainable"),
    [
        (("model.name=deit_tiny_distilled_patch16_224", "model.args.depth=1"), 2 * (192 * 10 + 10)),
        (("model.name=test_vit", "model.pretrained=true"), 64 * 10 + 10),
        # The published model has `norm`, and this one a new `fc_norm` in its place.
        (("model.name=test_vit", "model.pretrained=true", "model.args.global_pool=avg"), 64 * 10 + 10 + 2 * 64),
    ],
)
def test_a_dry_run_counts_all_that_is_new_in_the_head(settings, trainable):
    plan = dry_run(tiny(*settings, "data.image_size=32", "model.freeze=backbone"))
    assert plan.summary()["trainable_parameters"] == trainable
    assert f"training   {trainable:,} parameters; frozen: {plan.parameters - trainable:,}\n" in str(plan)
    assert ("warning: model.freeze keeps random weights" in str(plan)) == ("model.pretrained=true" not in settings)


def test_a_frozen_new_head_gets_a_warning(start):
    warning = "warning: model.freeze keeps 'fc.weight', 'fc.bias' untrained"
    assert warning in str(dry_run(tiny(*RECIPE, "model.pretrained=true", "model.freeze=fc")))
    for outputs in (3, 4):
        with open_step(*start, "model.freeze=fc", f"model.num_classes={outputs}") as (step, _):
            assert (warning in str(step.plan)) == (outputs == 4)


def own_model():
    torch.manual_seed(0)
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, affine=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = nn.Sequential()
    model.backbone, model.head = features, nn.Linear(4, 10)
    return model


@pytest.mark.parametrize("given_as", ["module", "function"])
def test_a_scripts_module_comes_back_as_trainable_as_it_was(tmp_path, given_as):
    model = own_model()
    given = model if given_as == "module" else lambda: model
    train(tmp_path, "model.freeze=backbone", "train.stop_at_step=2", model=given)
    before = own_model().state_dict()
    moved = [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])]
    assert moved == ["head.weight", "head.bias"]
    assert all(weight.requires_grad for weight in model.parameters())
    assert all(layer.training for layer in model.train().modules())


class Stubborn(nn.Sequential):
    def train(self, mode=True):
        for layer in self.modules():
            layer.training = mode
        return self


@pytest.mark.parametrize(
    ("freeze", "model", "message"),
    [
        ("block.0", None, "'block.0' matches no weight.*did you mean blocks.0"),
        ("blocks.", None, "matches no weight"),
        ("attn", None, r'did you mean .model.freeze="\*.attn"'),
        ("backbon", None, "did you mean backbone"),
        ("norm,head", None, r"model.freeze=\[norm,head\]"),
        ("[backbone,head]", None, "leaves no weight to train"),
        ("backbone", lambda: nn.Sequential(*own_model()), r"get_classifier\(\).*out of 0, 1"),
        ("0", lambda: Stubborn(*own_model()), "cannot hold the statistics of 0.1"),
    ],
)
def test_mistakes(freeze, model, message):
    with pytest.raises(UserError, match=message), open_step(f"model.freeze={freeze}", model=model):
        pass


def test_a_name_does_not_cover_a_longer_one():
    with open_step("model.args.depth=11", "model.freeze=[blocks.1,'*.qkv.bias']") as (step, _):
        for name, weight in step.model.named_parameters():
            assert weight.requires_grad != (name.startswith("blocks.1.") or name.endswith("qkv.bias"))


def test_checkpointing_that_would_lose_gradients_is_refused():
    set_reentrant_ckpt(True)
    try:
        with pytest.raises(UserError, match="TIMM_REENTRANT_CKPT"):
            dry_run(tiny("model.freeze=patch_embed", "train.grad_checkpointing=true"))
    finally:
        set_reentrant_ckpt(False)
