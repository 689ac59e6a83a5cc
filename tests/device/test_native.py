import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from tests.support import DROPOUT, RESNET, Child, assert_close_updates, assert_lockstep, in_world, tiny, train
from xbench import UserError, open_backend
from xbench.device import native
from xbench.rundir.checkpoints import read_checkpoint


def rounded_products(backend_name):
    """A convolution, a linear layer and their gradients: emulated, rounded by hand, and not rounded."""
    generator = torch.Generator().manual_seed(0)
    shapes = ((2, 3, 4, 4), (5, 3, 3, 3), (2, 5, 2, 2), (6, 8), (7, 8), (6, 7))
    image, kernel, image_grad, rows, matrix, rows_grad = (torch.randn(s, generator=generator) for s in shapes)

    def products(prepare):
        x, k, r, m = (
            prepare(t).requires_grad_() for t in (image.clone(), kernel.clone(), rows.clone(), matrix.clone())
        )
        outputs = F.conv2d(x, k), F.linear(r, m)
        gradients = torch.autograd.grad(outputs, (x, k, r, m), (prepare(image_grad), prepare(rows_grad)))
        return [t.detach().cpu().flatten().tolist() for t in (*outputs, *gradients)]

    config = tiny(f"device.backend={backend_name}", "device.precision=bf16_matmul")
    with open_backend(config) as backend, backend.precision.arithmetic():
        ours = products(lambda t: t.to(backend.device))
    return ours, products(lambda t: t.bfloat16().float()), products(lambda t: t)


def test_bf16_matmul_rounds_operands_forward_and_backward():
    for got, wanted, plain in zip(*rounded_products("cpu"), strict=True):
        assert got == pytest.approx(wanted, abs=1e-5)
        assert got != pytest.approx(plain, abs=1e-3)


@pytest.mark.parametrize("model", [(), RESNET], ids=["vit", "resnet"])
@pytest.mark.parametrize("precision", ["bf16_matmul", "amp_bf16", "pure_bf16"])
def test_each_precision_rounds_a_little_updates_the_weights_and_keeps_its_types(tmp_path, precision, model):
    settings = (*model, "train.stop_at_step=2", "train.ema_decay=0.9", "run.checkpoint_steps=1")
    settings += ("schedule.warmup_steps=1", "optim.lr=2")  # a second update too large for bf16 to round away
    run, exact = train(tmp_path / "a", *settings, f"device.precision={precision}"), train(tmp_path / "b", *settings)
    assert_lockstep(run, exact, 0.03)
    assert_close_updates(run, exact, 1, 2, 0.15)
    assert run.steps[0]["loss"] != exact.steps[0]["loss"]
    assert run.steps[0]["grad_norm"] == pytest.approx(exact.steps[0]["grad_norm"], rel=0.05)
    tensors = read_checkpoint(run.dir / "checkpoints" / "step-00000002.safetensors").tensors
    types = {tensor.dtype for tensor in tensors.values() if tensor.ndim}
    assert types == {torch.bfloat16 if precision == "pure_bf16" else torch.float32}
    assert run.legs[0]["plan"]["precision"] == precision


def test_an_absent_gpu_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"device\.backend=cuda, but"):
        Child(train, tmp_path, "device.backend=cuda", CUDA_VISIBLE_DEVICES="").result()


def test_auto_precision_by_gpu_generation():
    capabilities = {"P100": (6, 0), "V100": (7, 0), "T4": (7, 5), "A100": (8, 0), "H100": (9, 0)}
    assert [*map(native.auto_precision, capabilities.values())] == ["fp32", *["amp_fp16"] * 2, *["amp_bf16"] * 2]


def test_which_gpus_a_build_has_kernels_for():
    build = ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"]
    gpus = [(7, 0), (7, 5), (8, 9), (9, 0), (10, 0), (13, 0)]
    assert [native.has_kernels(gpu, build) for gpu in gpus] == [False, True, True, True, False, True]


def count_reductions(folder):
    reductions, replicate = [], native.CpuBackend.replicate

    def counted(state, bucket):
        reductions.append(bucket.index())
        return dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future().then(lambda done: done.value()[0])

    def hooked(self, module, **kwargs):
        replica = replicate(self, module, **kwargs)
        replica.register_comm_hook(None, counted)
        return replica

    native.CpuBackend.replicate = hooked
    train(folder, "train.micro_batch=4", "train.stop_at_step=3")
    return reductions


def test_accumulating_passes_do_not_reduce(tmp_path):
    assert in_world(2, count_reductions, tmp_path) == [[0, 0, 0]] * 2  # 3 steps of 4 passes


def compiled_graphs(folder, *overrides):
    """Traced and differentiated by torch.compile, but with no C++ compiler in the way."""
    from functools import partialmethod

    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    torch.nn.Module.compile = partialmethod(torch.nn.Module.compile, backend=counter, fullgraph=True)
    return train(folder, *overrides, "device.compile=true"), counter.frame_count


@pytest.mark.parametrize("model", [(*DROPOUT, "train.grad_checkpointing=true"), RESNET], ids=["vit", "resnet"])
def test_torch_compile_makes_one_graph(tmp_path, model):
    settings = (*model, "train.stop_at_step=3", "train.micro_batch=16")
    run, graphs = Child(compiled_graphs, tmp_path / "compiled", *settings).result()
    assert graphs == 1
    assert_lockstep(run, train(tmp_path / "eager", *settings))
