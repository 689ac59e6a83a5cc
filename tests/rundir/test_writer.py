import json
import os
import pty
import subprocess
import sys
from unittest.mock import Mock, call

import pytest
import timm

from tests.data.support import write_folder
from tests.support import ROOT, TINY, Child, assert_same_bits, train
from xbench import Run, RunError, UserError
from xbench.rundir.run import read_lines
from xbench.rundir.tensors import read_tensors, write_tensors


def test_the_run_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MKL_CBWR", "AUTO")
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    run = train(tmp_path, "train.stop_at_step=3")
    assert [list(line) for line in run.steps] == [["step", "lr", "loss", "grad_norm", "batch_hash"]] * 3
    assert [line["step"] for line in run.steps] == [1, 2, 3]
    (leg,) = run.legs
    assert (leg["environment"]["MKL_CBWR"], leg["versions"]["timm"], run.status) == (
        "AUTO",
        timm.__version__,
        "stopped",
    )
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    plain = timm.create_model(run.config.model.name, num_classes=10, img_size=28, **run.config.model.args)
    timm.models.load_checkpoint(plain, str(tmp_path / "weights.safetensors"))
    assert plain.head.weight.equal(run.weights()["head.weight"])


def test_unreadable_files_are_logged_and_too_many_end_the_run_without_losing_it(tmp_path):
    for split in ("train", "val"):
        write_folder(tmp_path / "data" / split, per_class=4)
        (tmp_path / "data" / split / "class2").rename(tmp_path / "data" / split / "grade: A")
    broken = sorted((tmp_path / "data").glob("train/grade: A/*"))[:2]
    for path in (*broken, next((tmp_path / "data").glob("val/*/*"))):
        path.write_bytes(path.read_bytes()[:300])
    settings = (f"data.root={tmp_path / 'data'}", "train.global_batch=12", "train.epochs=3", "run.log_every=1")
    with pytest.raises(UserError, match=r"2 training files are unreadable, more than data\.max_unreadable=1"):
        train(tmp_path / "run", *settings, "data.max_unreadable=1")
    (saved,) = (tmp_path / "run").glob("checkpoints/*")
    tensors, header = read_tensors(saved)
    header["state"].pop("unreadable_images", None)  # as in format 1, which has only the messages
    write_tensors(saved, tensors, header)
    run = train(tmp_path / "run", *settings, "data.max_unreadable=2")
    assert (run.legs[-1]["start_step"], run.evals[-1]["count"]) == (1, 11)
    messages = [line["message"] for line in read_lines(run.dir / "unreadable.jsonl")]
    assert len(messages) == 3
    assert all(any(path.name in message for message in messages) for path in broken)


def test_a_save_between_logging_points_loses_no_log_line(tmp_path):
    """A run that resumes with too many unreadable files stops again after one step, and saves it."""
    for split in ("train", "val"):
        write_folder(tmp_path / "data" / split, per_class=4)
    for path in sorted((tmp_path / "data").glob("train/class2/*"))[:2]:
        path.write_bytes(b"junk")
    settings = (f"data.root={tmp_path / 'data'}", "train.global_batch=12", "train.epochs=6", "train.eval_every=6")
    settings += ("run.log_every=3",)
    for _ in range(2):
        with pytest.raises(UserError, match="2 training files are unreadable"):
            train(tmp_path / "run", *settings, "data.max_unreadable=1")
    resumed = train(tmp_path / "run", *settings)
    assert [line["step"] for line in resumed.steps] == [1, 2, 3, 4, 5, 6]
    assert_same_bits(resumed, train(tmp_path / "straight", *settings))


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, "run.tensorboard=true", "run.checkpoint_steps=2", "train.stop_at_step=3")
    (tmp_path / "checkpoints" / "step-00000003.safetensors").unlink()
    run = Child(train, tmp_path, "run.tensorboard=true", "train.stop_at_step=5").result()
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in scalars] == [(line["step"], line["loss"]) for line in run.steps]


def test_weights_and_biases_offline(tmp_path):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": tmp_path / "wandb"}
    run = Child(train, tmp_path / "run", "run.wandb_project=tests", "train.stop_at_step=3", **offline).result()
    (log,) = (run.dir / "wandb").glob("offline-run-*/*.wandb")
    assert all(json.dumps(line["loss"]).encode() in log.read_bytes() for line in run.steps)


def test_a_failed_run_is_marked_failed_in_weights_and_biases(tmp_path, monkeypatch):
    wandb = Mock(__spec__=Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    settings = ("run.wandb_project=tests", "train.stop_at_step=1")
    train(tmp_path / "sound", *settings)
    monkeypatch.setattr("xbench.train.stepper.Stepper.__call__", Mock(side_effect=RunError("out of memory")))
    with pytest.raises(RunError, match="out of memory"):
        train(tmp_path / "failed", *settings)
    assert wandb.init.return_value.finish.call_args_list == [call(exit_code=0), call(exit_code=1)]


def test_the_profiler_traces_the_steps_asked_for(tmp_path):
    train(tmp_path, "run.profile=[2,3]", "train.stop_at_step=5")
    events = json.loads((tmp_path / "profile" / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step#") for event in events) == 2


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    args = [sys.executable, "train.py", *TINY, "train.stop_at_step=30", "run.log_every=5", f"run.dir={tmp_path}"]
    with subprocess.Popen(args, cwd=ROOT, stdout=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "150"}):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # how a closed terminal ends
            while chunk := terminal.read(4096):
                shown += chunk
    assert b"30/30" in shown and b"images/s" in shown and b"step 5/30" not in shown
    assert Run.open(tmp_path).status == "stopped"
