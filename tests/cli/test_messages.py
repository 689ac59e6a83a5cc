"""Messages name the real cause, and a fix that works."""

import shlex

import pytest

from tests.compare.fake_runs import write_run
from tests.support import TINY, assert_same_bits, train
from xbench import Run
from xbench.cli import main
from xbench.compare.diff import diff
from xbench.compare.report.page import render


def test_an_unknown_key_gets_no_far_fetched_guess(capsys):
    assert main(["train", "device.fsdp=true"]) == 2
    message = capsys.readouterr().err
    assert "did you mean" not in message and "device has backend, precision" in message


def test_the_advice_for_timms_args_yaml_works(tmp_path, capsys):
    (tmp_path / "args.yaml").write_text("model: resnet18\nbatch_size: 64\n")
    assert main(["diff", str(tmp_path / "args.yaml"), "demo"]) == 2
    advice = capsys.readouterr().err.partition("recipe: xbench ")[2].partition(" > ")[0]
    assert main(shlex.split(advice.replace(" N ", " 2 "))) == 0
    assert "global_batch: 128" in capsys.readouterr().out


def test_the_hint_to_resume_names_what_stopped_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["train", *TINY, "train.stop_at_step=1", "train.epochs=1", "run.dir=here"])
    printed = capsys.readouterr().out
    assert printed.endswith("to resume, raise or remove train.stop_at_step=1\n") and "1 epoch x" in printed
    main(["train", *TINY, "train.stop_at_step=1"])
    assert "to resume, add run.dir=runs/" in capsys.readouterr().out


def test_run_dir_alone_resumes_with_the_runs_own_recipe(tmp_path, capsys):
    train(tmp_path / "run", "optim.lr=0.005", "train.stop_at_step=2")
    assert main(["train", f"run.dir={tmp_path / 'run'}", "train.stop_at_step=4", "device.backend=cpu"]) == 0
    assert_same_bits(Run.open(tmp_path / "run"), train(tmp_path / "straight", "optim.lr=0.005", "train.stop_at_step=4"))
    assert main(["train", f"run.dir={tmp_path / 'run'}", "--dry-run"]) == 0
    assert "stopping at" not in capsys.readouterr().out.rpartition("steps  ")[2]
    assert main(["train", f"run.dir={tmp_path / 'run'}", "optim.lr=0.1"]) == 2
    assert capsys.readouterr().err.count(" -> ") == 1


def test_the_helps_example_is_a_command_that_works(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    example = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("  xbench train --config"))
    assert main([*shlex.split(example)[1:], "--dry-run"]) == 0


def test_a_run_that_moved_shows_all_its_hardware_and_nothing_as_unset(tmp_path):
    stayed, moved = (Run.open(write_run(tmp_path / name, 0, 50)) for name in "ab")
    stayed.legs[0]["device"] = moved.legs[0]["device"] = {"cpu_capability": "AVX2"}
    moved.legs.append(
        {**moved.legs[0], "device": {}, "plan": {**moved.legs[0]["plan"], "devices": 8, "device_name": "TPU"}}
    )
    assert [(finding.title, finding.b) for finding in diff(stayed, moved).findings] == [
        ("devices", "1 x CPU then 8 x TPU")
    ]
    assert "<td>1 x CPU then 8 x TPU, fp32</td>" in render([moved])
