import io
import json
import shutil
import sys
from contextlib import redirect_stdout

import numpy as np
import pytest
from PIL import Image

from tests.data.support import PREPROCESSING
from tests.support import Child, on_xla
from xbench.cli import main
from xbench.device.survey import BackendStatus


@pytest.fixture(autouse=True)
def backends(monkeypatch):
    """Probing for real would start the XLA runtime inside the test process. A child process is not patched."""
    statuses = [BackendStatus("cpu", True, "2 threads"), BackendStatus("cuda", False, "no kernels for sm_120")]
    monkeypatch.setattr("xbench.cli.doctor.survey", lambda: statuses)


def doctor(root, *arguments):
    settings = [*PREPROCESSING, f"data.root={root}", "data.workers=0", "train.global_batch=16"]
    return main(["doctor", *settings, "--seconds", "0", "--sheet", str(root / "sheet.png"), *arguments])


def test_without_a_config(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"numpy {np.__version__}" in output
    assert "cuda: not available. no kernels for sm_120" in output


def surveyed_backends(*missing_packages):
    for name in missing_packages:
        sys.modules[name] = None  # makes importing it fail, as when it is not installed
    with redirect_stdout(io.StringIO()) as output:
        assert main(["doctor", "--json"]) == 0
    return {backend["name"]: backend for backend in json.loads(output.getvalue())["backends"]}


def test_the_real_survey_says_why_a_backend_does_not_work():
    found = Child(surveyed_backends, "torch_xla", CUDA_VISIBLE_DEVICES="").result()
    assert {name: backend["works"] for name, backend in found.items()} == {"cpu": True, "cuda": False, "xla": False}
    assert "threads" in found["cpu"]["detail"]
    assert "device.backend=cuda, but" in found["cuda"]["detail"]
    assert "`xla` extra" in found["xla"]["detail"]


@pytest.mark.xla
def test_the_real_survey_starts_xla_and_counts_its_devices():
    xla = on_xla(3, surveyed_backends, PJRT_DEVICE="CPU")["xla"]
    assert xla["works"], xla["detail"]
    assert xla["detail"].startswith("3 x CPU, torch_xla ")


def test_healthy_data(root, capsys):
    shutil.rmtree(root / "val/Zebra")
    (root / "train/Zebra/Zebra_0.jpg").unlink()
    assert doctor(root, "--json", "--check", "12") == 0
    report = json.loads(capsys.readouterr().out)
    expected = {"images": 23, "classes": 3, "smallest_class": 7, "largest_class": 8, "checked": 12, "unreadable": []}
    assert report["splits"]["train"].items() >= expected.items()
    assert report["splits"]["val"]["empty_classes"] == ["Zebra"]
    assert report["loader"]["images_per_second"] > 0
    with Image.open(root / "sheet.png") as sheet:
        tiles = {sheet.crop((x, y, x + 100, y + 100)).tobytes() for x in range(0, sheet.width, 160) for y in (0, 188)}
    assert len(tiles) == 16


def test_problems_are_listed(root, capsys):
    (root / "train/Zebra/Zebra_3.jpg").write_bytes(b"junk")
    shutil.rmtree(root / "val")
    assert doctor(root, "device.backend=cuda") == 1
    output = capsys.readouterr().out
    assert "3 problem(s)" in output
    for text in ("Cannot read Zebra/Zebra_3.jpg", "no split named val or validation", "cuda backend does not work"):
        assert text in output
