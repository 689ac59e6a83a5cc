"""Finding backends by name, and what an outside one inherits."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import xbench
from tests.support import ROOT, TINY, tiny, train
from xbench import UserError, open_backend, register_backend
from xbench.cli import main
from xbench.device import registry, survey
from xbench.device.native import CpuBackend

HOST = "own_backend:HostBackend"


@pytest.fixture(autouse=True)
def example_importable_and_nothing_registered(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(registry, "_registered", {})


@pytest.mark.parametrize("command", [["train"], ["train", "--dry-run"], ["doctor"]], ids=" ".join)
def test_an_unknown_name_is_refused_with_the_known_ones(install_backends, tmp_path, monkeypatch, capsys, command):
    install_backends(host=HOST)
    monkeypatch.chdir(tmp_path)
    assert main([*command, "device.backend=hots"]) == 2
    assert "did you mean host? The known names are auto, cpu, cuda, xla, host" in capsys.readouterr().err
    assert os.listdir() == ["site"]


def test_a_config_cannot_name_code(tmp_path, monkeypatch):
    (tmp_path / "named_in_a_config.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "config.yaml").write_text("device: {backend: 'named_in_a_config:Backend'}")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"unknown device\.backend"):
        open_backend(xbench.load_config(tmp_path / "config.yaml"))
    assert not (tmp_path / "ran").exists()


class Unfinished(xbench.EagerBackend):
    name = "Unfinished"


@pytest.mark.parametrize(
    ("name", "cls", "message"),
    [
        ("cpu", CpuBackend, "cannot be replaced"),
        ("auto", CpuBackend, "cannot be replaced"),
        ("a:b", CpuBackend, "a name is a letter"),
        ("mine", HOST, "is not a subclass"),
        ("mine", xbench.Backend, "must define parallelize, preview, replicate, self_test"),
        ("mine", Unfinished, "must define device_type, collectives"),
    ],
)
def test_what_cannot_be_registered(name, cls, message):
    with pytest.raises(UserError, match=message):
        register_backend(name, cls)


def test_the_plan_and_the_manifest_name_an_outside_backend(install_backends, tmp_path, capsys):
    install_backends(host=HOST)
    assert main(["train", "--dry-run", "--devices", "4", *TINY, "device.backend=host"]) == 0
    assert "4 x Host processor (host)" in capsys.readouterr().out
    run = train(tmp_path / "run", "device.backend=host", "train.stop_at_step=1")
    assert run.legs[0]["plan"]["backend"] == "host"


def test_doctor_reports_each_installed_backend_whatever_the_others_do(install_backends, monkeypatch, capsys):
    install_backends(absent="no_such_module:Backend", cpu=HOST, host=HOST, other="json:loads", twice=HOST)
    install_backends("rival", twice=HOST)
    register_backend("raises", type("Raises", (CpuBackend,), {"self_test": classmethod(lambda cls: 1 / 0)}))
    # Starting XLA would change this process for later tests.
    monkeypatch.setattr(survey, "backend_names", lambda: [name for name in registry.backend_names() if name != "xla"])
    assert main(["doctor", "--json"]) == 0
    statuses = {status["name"]: status for status in json.loads(capsys.readouterr().out)["backends"]}
    assert statuses["host"]["works"] and "threads" in statuses["cpu"]["detail"]
    faults = {
        "absent": "does not import (ModuleNotFoundError",
        "other": "is not a subclass",
        "twice": "of the package rival; uninstall",
        "raises": "ZeroDivisionError",
        f"cpu = {HOST} of the package plugin": "cannot be replaced",
    }
    for name, fault in faults.items():
        assert not statuses[name]["works"] and fault in statuses[name]["detail"]


def test_parity_runs_an_outside_backend(install_backends, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [install_backends(host=HOST), ROOT / "examples", ROOT])))
    assert main(["parity", *TINY, "--steps", "1", "--on", "host:1:fp32", "--record", str(tmp_path / "recording")]) == 0
    assert "reference: host:1:fp32 (1 x Host processor" in capsys.readouterr().out


class OnMeta(xbench.EagerBackend):
    """The one device beside the CPU that every machine has. Moving to it unties weights, as moving to XLA does."""

    name, device_type, collectives = "Meta", "meta", "gloo"


def test_an_eager_backend_claims_the_device_of_its_local_rank(monkeypatch):
    with pytest.raises(UserError, match="finds no meta device"):
        OnMeta.claim_device()
    claimed = []
    runtime = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, set_device=claimed.append)
    monkeypatch.setattr(torch, "meta", runtime, raising=False)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert (OnMeta.claim_device(), claimed) == (torch.device("meta", 1), [1])
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(UserError, match="process 2 has no Meta of its own"):
        OnMeta.claim_device()


def test_an_eager_backend_moves_samples_and_tied_weights_to_its_device(monkeypatch):
    monkeypatch.setattr(OnMeta, "claim_device", classmethod(lambda cls: torch.device("meta")))
    register_backend("meta", OnMeta)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    with open_backend(tiny("device.backend=meta")) as backend:
        assert backend.send(torch.ones(2))[0].is_meta
        model = backend.place(model)
    assert model[0].weight.is_meta and model[1].weight is model[0].weight
