"""What the plan makes of the machine: its accelerators, its cores and its name."""

import os
import socket

import pytest
import torch

from tests.support import TINY, start_world, tiny, train
from xbench import UserError, open_backend
from xbench.cli import main
from xbench.data.pool import Pool
from xbench.device import launch, preview
from xbench.train.stepper import Stepper

AUTO = ("train", "--dry-run", *TINY, "device.backend=auto")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver"


@pytest.fixture
def attach(tmp_path, monkeypatch):
    """Put a device on the PCI bus of a machine on which CUDA does not work."""
    monkeypatch.setattr(launch, "_PCI", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def attach(vendor, device, kind):
        (tmp_path / device).mkdir()
        for name, value in (("vendor", vendor), ("device", device), ("class", kind)):
            (tmp_path / device / name).write_text(f"{value}\n")

    return attach


def first_line(capsys, *args):
    assert main(list(args)) == 0
    return capsys.readouterr().out.splitlines()[0]


def test_auto_warns_when_it_takes_the_cpu_beside_a_gpu(attach, monkeypatch, capsys):
    def refuse():
        raise RuntimeError(OLD_DRIVER)

    attach("0x10de", "0x1aef", "0x040300")  # a sound card by the same maker
    assert first_line(capsys, *AUTO).startswith("model")
    attach("0x10de", "0x1db5", "0x030200")
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    warning = first_line(capsys, *AUTO)
    assert warning.startswith("warning") and "too old (found version 11040)" in warning and "CUDA 12.8" in warning
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "Install a CUDA build" in first_line(capsys, *AUTO)
    assert first_line(capsys, *AUTO, "device.backend=cpu").startswith("model")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert first_line(capsys, *AUTO).startswith("model")


def test_a_run_on_the_cpu_of_a_tpu_vm_warns_and_stores_it(attach, monkeypatch, tmp_path_factory):
    attach("0x1ae0", "0x0027", "0xff0000")
    monkeypatch.delenv("PJRT_DEVICE")
    run = train(tmp_path_factory.mktemp("run"), "device.backend=auto", "train.stop_at_step=1")
    assert "has a TPU" in (warning := run.legs[0]["plan"]["notes"][0]) and "python launch_xla.py" in warning


@pytest.mark.parametrize(
    ("backend", "devices", "cores", "shown"),
    [
        ("xla", 4, 240, "192 workers"),  # a TPU v4 host
        ("xla", 8, 96, "95 workers"),
        ("cuda", 1, 240, "48 workers"),
        ("cuda", 8, 96, "11 workers for each process"),
        ("cpu", 1, 2, "no workers"),
    ],
)
def test_the_workers_are_capped_for_each_device(monkeypatch, capsys, backend, devices, cores, shown):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    main(["train", "--dry-run", f"device.backend={backend}", "--devices", str(devices)])
    assert f"\nloader     {shown}" in capsys.readouterr().out
    assert preview(tiny(f"device.backend={backend}", "data.workers=3"), devices).workers == 3


def test_evaluation_has_workers_only_while_it_runs(tmp_path, monkeypatch):
    start, close, step, pools, seen = Pool.__init__, Pool.close, Stepper.__call__, set(), []
    monkeypatch.setattr(Pool, "__init__", lambda self, *args: pools.add(self) or start(self, *args))
    monkeypatch.setattr(Pool, "close", lambda self: pools.remove(self) or close(self))
    monkeypatch.setattr(Stepper, "__call__", lambda *args: seen.append(len(pools)) or step(*args))
    settings = ("train.global_batch=4500", "train.epochs=2", "train.eval_every=1", "augment.policy=null")
    run = train(tmp_path, *settings, "model.args.patch_size=28", "data.workers=1")
    assert (seen, [line["count"] for line in run.evals]) == ([1] * 4, [1500] * 2)


def join_from_a_debian_host(names, interface):
    """Each host's own name is 127.0.1.1, as in Debian's /etc/hosts."""
    name, look_up = names[int(os.environ["RANK"])], socket.getaddrinfo
    socket.gethostname = lambda: name
    socket.getaddrinfo = lambda host, *args, **kwargs: look_up("127.0.1.1" if host == name else host, *args, **kwargs)
    if not interface:
        del os.environ["GLOO_SOCKET_IFNAME"]
    with open_backend(tiny()) as backend:
        return backend.world.size


def test_nodes_that_gloo_could_not_reach_are_named_on_every_rank():
    for rank in start_world(2, join_from_a_debian_host, ["one", "two"], False):
        with pytest.raises(UserError, match=r"on one, two, .* set GLOO_SOCKET_IFNAME"):
            rank.result()
    for names, interface in ((["one", "two"], True), (["one", "one"], False)):
        assert [rank.result() for rank in start_world(2, join_from_a_debian_host, names, interface)] == [2, 2]
