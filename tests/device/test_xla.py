"""Real XLA, on its CPU devices."""

import re
import sys

import pytest
import torch

from tests.device.test_native import rounded_products
from tests.support import DROPOUT, ROOT, Child, assert_close_updates, assert_lockstep, on_xla, open_step, tiny, train
from xbench import Run, UserError, fit, load_config, open_backend
from xbench.config.load import RECIPES
from xbench.device import preview
from xbench.device.launch import runtime_device
from xbench.device.precision import Precision
from xbench.train.stepper import Stepper


def watched_fit(config):
    """After each step: compilations and transfers to the host so far. Then the operations that fell back."""
    import torch_xla.debug.metrics as metrics

    def counts():
        return metrics.counter_value("UncachedCompile"), (metrics.metric_data("TransferFromDeviceTime") or [0])[0]

    seen, original = [], Stepper.__call__

    def call(self, batch, lr):
        result = original(self, batch, lr)
        seen.append(counts())
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "__call__", call)
        result = fit(config, quiet=True)
    return [*seen, counts()], metrics.executed_fallback_ops(), result


@pytest.mark.xla
@pytest.mark.tpu
def test_flat_compile_count_no_fallback_and_no_reads_between_logging_points(tmp_path):
    """Through warm-up, decay, accumulation, EMA, three evaluations and their checkpoints."""
    settings = ("train.global_batch=900", "train.micro_batch=60", "train.epochs=3", "train.eval_every=1")
    settings += ("model.args.depth=1", "model.args.patch_size=14", "train.ema_decay=0.9", "run.log_every=5")
    settings += (*DROPOUT, "augment.policy=null", "optim.layer_decay=0.5", "schedule.min_lr=0", "optim.lr=2e-5")
    settings += ("device.precision=fp32",)
    seen, fallbacks, result = on_xla(
        8, watched_fit, tiny(*settings, "device.backend=xla", f"run.dir={tmp_path / 'xla'}")
    )
    compiles, reads = zip(*seen, strict=True)
    assert compiles == (2,) * 10 + (3,) * 21  # a pass and the update; then evaluation
    assert [step for step in range(1, 31) if reads[step] != reads[step - 1]] == [5, 10, 15, 20, 25, 30]
    assert fallbacks == []
    assert result.last_eval == pytest.approx(train(tmp_path / "cpu", *settings).evals[-1], abs=0.2)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(28, 28), torch.nn.Linear(28, 28)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x.mean((1, 2))).tanh())


def train_tied(folder, *overrides):
    return train(folder, "train.stop_at_step=4", "optim.lr=0.1", *overrides, model=Tied)


@pytest.mark.xla
def test_tied_weights_stay_tied(tmp_path):
    assert_lockstep(on_xla(2, train_tied, tmp_path / "xla", "device.backend=xla"), train_tied(tmp_path / "cpu"))


def small_recipe(name, folder, teacher, *overrides):
    config = load_config(name)
    model = config.model.name
    shrunk = ["model.args.depth=1", "model.args.embed_dim=24", "model.args.num_heads=3"]
    if "patch16" not in model:
        resnet = ["model.args.layers=[1,1,1,1]", "model.args.channels=[8,8,8,8]"]
        shrunk = resnet if "resnet" in model else ["model.args.depth_multiplier=0.1"]
    taught = ["distill.teacher=test_vit", f"distill.teacher_checkpoint={teacher}", "distill.teacher_args.depth=1"]
    sizes = ["data.root=demo", "data.image_size=32", "data.workers=0", "train.global_batch=8", "model.bn_group=4"]
    run = ["model.pretrained=false", "schedule.warmup_steps=4", "schedule.per=step", "schedule.lag_epochs=0"]
    run += ["train.stop_at_step=7", "device.precision=fp32", f"run.dir={folder / name}"]
    return load_config(name, [*shrunk, *(taught if config.distill.teacher else []), *sizes, *run, *overrides])


NAMES = sorted(path.stem for path in RECIPES.glob("*.yaml") if path.stem != "demo")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    shape = ("model.name=test_vit", "model.args.depth=1", "data.image_size=32")
    return train(tmp_path_factory.mktemp("teacher"), *shape, "train.stop_at_step=2").dir


@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_steps_on_the_cpu(name, teacher, tmp_path):
    run = Run.open(fit(small_recipe(name, tmp_path, teacher, "device.backend=cpu"), quiet=True).dir)
    assert len(run.steps) == 7 and all(line["loss"] > 0 and line["grad_norm"] > 0 for line in run.steps)


@pytest.mark.xla
@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_steps_on_xla_as_on_the_cpu_with_a_flat_compile_count(name, teacher, tmp_path):
    settings = ("run.checkpoint_steps=1", "run.keep_checkpoints=7")
    if "patch16" not in load_config(name).model.name:
        # BatchNorm over a few values, a high LR and a ReLU's kink blow rounding up, even from CPU to CPU.
        settings += ("data.image_size=64", "optim.lr=1e-4", "model.args.act_layer=silu")
    seen, fallbacks, result = on_xla(
        2, watched_fit, small_recipe(name, tmp_path / "xla", teacher, *settings, "device.backend=xla")
    )
    run = Run.open(result.dir)
    assert len({compiles for compiles, _ in seen}) == 1
    assert run.legs[0]["plan"]["tracing"] == "the step is traced once and replayed"
    assert fallbacks == []

    config = small_recipe(name, tmp_path, teacher, *settings, "device.backend=cpu", "train.stop_at_step=3")
    on_cpu = Run.open(fit(config, quiet=True).dir)
    losses = [line["loss"] for line in run.steps[:3]]
    assert losses == pytest.approx([line["loss"] for line in on_cpu.steps], rel=5e-5)
    assert_close_updates(run, on_cpu, 1, 3, 5e-3)


@pytest.mark.xla
@pytest.mark.parametrize("activation", ["relu", "relu6"])
def test_the_convolutional_recipes_own_activations_do_not_fall_back(activation, tmp_path):
    settings = (f"model.args.act_layer={activation}", "device.backend=xla", "train.stop_at_step=2")
    seen, fallbacks, _ = on_xla(2, watched_fit, small_recipe("resnet50", tmp_path, None, *settings))
    assert (len({compiles for compiles, _ in seen}), fallbacks) == (1, [])


def traced_step(*overrides):
    """The HLO of one whole step's measurements, and of the state that it leaves. Nothing is compiled."""
    import torch_xla

    from xbench.device import xla_private

    def show(outputs, donated):
        raise LookupError(*map(torch_xla._XLAC._get_xla_tensors_hlo, (outputs[-1:], outputs[:-1])))

    xla_private.compile_graph = show
    settings = ("device.backend=xla", "model.args.depth=1", "train.ema_decay=0.9", *overrides)
    with open_step(*settings, steps=1) as (step, (batch,)), pytest.raises(LookupError) as shown:
        step(batch, 1e-3)
    return *shown.value.args, str(step.plan)


def result_types(hlo, *operations):
    return set(re.findall(rf"= \(?(\w+)\[[^=]* (?:{'|'.join(operations)})\(", hlo))


def state_types(hlo):
    return set(re.findall(r"(\w+)\[", re.findall(r"ROOT \S+ = \((.*)\) tuple\(", hlo)[-1]))


@pytest.mark.xla
@pytest.mark.parametrize(
    ("precision", "switch", "products", "norms", "state"),
    [
        ("fp32", None, "f32", "f32", "f32"),
        ("bf16_matmul", None, "f32", "f32", "f32"),
        ("amp_bf16", None, "bf16", "f32", "f32"),
        ("pure_bf16", None, "bf16", None, "bf16"),
        ("auto", "XLA_USE_BF16", "bf16", None, "bf16"),
        ("auto", "XLA_DOWNCAST_BF16", "bf16", None, "bf16"),
    ],
)
def test_the_hlo_has_the_promised_types(precision, switch, products, norms, state):
    loss, update, plan = on_xla(2, traced_step, f"device.precision={precision}", **({switch: 1} if switch else {}))
    assert result_types(update, "dot", "convolution") == {products}
    assert state_types(update) == {state}
    if norms:
        assert result_types(update, "rsqrt", "log") == {norms}
        assert state_types(loss) == {"f32"}
    # The dilated convolutions are gradients, which have a test of their own.
    multiplies = [line for line in re.findall(r" (?:dot|convolution)\(.*", update) if "_dilate" not in line]
    assert {"highest" in line for line in multiplies} == {precision == "fp32"}
    assert ("bf16" in update) == (precision != "fp32")
    assert ("caps accuracy" in plan) == (state == "bf16")
    assert not switch or f"pure_bf16 (from {switch})" in plan


@pytest.mark.xla
def test_emulated_rounding_survives_the_compiler():
    ours, expected, unrounded = on_xla(1, rounded_products, "xla")
    for got, wanted, plain in zip(ours, expected, unrounded, strict=True):
        assert got == pytest.approx(wanted, abs=1e-4)
        assert got != pytest.approx(plain, abs=1e-3)


def convolution_gradients_on_a_tpu():
    """Their relative errors with a TPU's rounding emulated underneath: as torch_xla leaves them, and under fp32."""
    generator = torch.Generator().manual_seed(0)
    *operands, grad = (torch.randn(s, generator=generator) for s in ((2, 6, 4, 4), (4, 3, 3, 3), (4,), (2, 4, 2, 2)))

    def gradients(device):
        inputs = [operand.to(device, copy=True).requires_grad_() for operand in operands]
        return [g.cpu() for g in torch.autograd.grad(torch.conv2d(*inputs, groups=2), inputs, grad.to(device))]

    def errors(found):
        return [((g - exact).norm() / exact.norm()).item() for g, exact in zip(found, wanted, strict=True)]

    with open_backend(tiny("device.backend=xla")) as backend:
        wanted = gradients("cpu")
        with Precision("bf16_matmul", "xla").arithmetic():
            plain = errors(gradients(backend.device))
            with Precision("fp32", "xla", hardware_rounds=True).arithmetic():
                return plain, errors(gradients(backend.device))


@pytest.mark.xla
def test_fp32_holds_for_a_convolutions_gradients_on_a_tpu():
    plain, split = on_xla(1, convolution_gradients_on_a_tpu)
    assert min(plain) > 1e-4 and max(split) < 1e-6


def rows_of_two_hosts():
    """One process plays both hosts, whose devices are interleaved as on a TPU slice."""
    from xbench.device import World

    with open_backend(tiny("device.backend=xla")) as backend:
        from xbench.device.xla_shards import Shards

        backend._shards, backend.world = Shards([["CPU:0", "CPU:2"], ["CPU:1", "CPU:3"]]), World(0, 2)
        first, second = torch.arange(8.0).view(2, 2, 2, 1)  # a host's rows, two for each of its devices
        (sent,) = backend.send(torch.cat([first[0], second[0], first[1], second[1]]))
        rows = []
        for rank in range(2):
            backend.world = World(rank, 2)
            rows.append(backend.fetch_samples(sent + 10).flatten().tolist())
        return rows


@pytest.mark.xla
def test_each_host_gets_back_the_rows_that_it_sent():
    assert on_xla(4, rows_of_two_hosts) == [[10, 11, 12, 13], [14, 15, 16, 17]]


@pytest.mark.parametrize(
    ("environment", "override", "message"),
    [
        ({"XLA_USE_BF16": "1"}, "device.precision=fp32", "unset XLA_USE_BF16"),
        ({"XLA_DOWNCAST_BF16": "true"}, "device.precision=amp_bf16", "unset XLA_DOWNCAST_BF16"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "seed=0", "python launch_xla.py --num-devices 2 train.py"),
        ({}, "device.exact=true", "device.backend=cpu or cuda"),
        ({}, "device.precision=amp_fp16", "use amp_bf16"),
        ({"XBENCH_XLA_DEVICES": "8"}, "device.backend=cpu", "add device.backend=xla"),
    ],
)
def test_what_xla_cannot_do_is_refused(monkeypatch, environment, override, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=re.escape(message)):
        open_backend(tiny("device.backend=xla", override))


def test_a_switch_that_is_off_changes_nothing(monkeypatch):
    monkeypatch.setenv("XLA_USE_BF16", "0")
    monkeypatch.setenv("PJRT_DEVICE", "TPU")  # a preview starts no runtime
    assert preview(tiny("device.backend=xla")).precision == "amp_bf16"


def planned_and_real_bf16():
    import torch_xla

    graph = torch_xla._XLAC._get_xla_tensors_text([torch.ones(2).to("xla") * 3])
    return preview(tiny("device.backend=xla")).precision == "pure_bf16", "bf16" in graph


@pytest.mark.xla
@pytest.mark.parametrize("value", ["false", "True", "-1"])
def test_a_switch_is_read_as_torch_xla_reads_it(value):
    planned, real = on_xla(1, planned_and_real_bf16, XLA_USE_BF16=value)
    assert planned == real


@pytest.mark.xla
def test_the_device_count_is_checked(tmp_path):
    with pytest.raises(UserError, match="--num-devices is 8, but there are 4"):
        Child(train, tmp_path, "device.backend=xla", CPU_NUM_DEVICES=4, XBENCH_XLA_DEVICES=8).result()


def xla_after_the_cpu(folder):
    train(folder / "cpu", "train.stop_at_step=1")
    train(folder / "xla", "device.backend=xla")


@pytest.mark.xla
def test_xla_after_a_backward_pass_elsewhere_is_explained(tmp_path):
    with pytest.raises(UserError, match="run on XLA first"):
        Child(xla_after_the_cpu, tmp_path).result()


def test_a_tpu_is_recognised_by_its_pci_ids(tmp_path):
    for name, ids in {"nic": ("0x1ae0", "0x0042"), "tpu": ("0x1ae0", "0x0027")}.items():
        assert runtime_device(tmp_path) == "CPU"
        (tmp_path / name).mkdir()
        for file, value in zip(("vendor", "device"), ids, strict=True):
            (tmp_path / name / file).write_text(f"{value}\n")
    assert runtime_device(tmp_path) == "TPU"


def test_only_the_device_layer_imports_torch_xla():
    users = [
        p for p in (ROOT / "xbench").rglob("*.py") if re.search(r"(import|from) torch_xla|torch\.cuda", p.read_text())
    ]
    assert {path.parent for path in users} == {ROOT / "xbench" / "device"}


def without_torch_xla(folder):
    sys.modules["torch_xla"] = None  # makes importing it fail, as when it is not installed
    steps = train(folder / "cpu", "train.stop_at_step=1").steps
    with pytest.raises(UserError, match="`xla` extra"):
        train(folder / "xla", "device.backend=xla")
    return len(steps)


def test_without_torch_xla_the_cpu_works_and_xla_is_an_error(tmp_path):
    assert Child(without_torch_xla, tmp_path).result() == 1
