"""A bad moment of the disk costs nothing, and is never taken for a bad file."""

import errno
import io
import os
import resource
import shutil
import signal
import threading
import time
from contextlib import redirect_stderr
from pathlib import Path

import pytest

from tests.rundir.support import assert_same_logs, checkpoint, contents, quick
from tests.support import Child, assert_same_bits
from xbench import Observer, Run, RunError, UserError
from xbench.cli import main
from xbench.model.weights import read_weights
from xbench.retry import retried
from xbench.rundir import disk, writer
from xbench.train import interrupt


class At(Observer):
    def __init__(self, actions):
        self.actions = actions

    def before_step(self, step):
        self.actions.get(step, lambda: None)()


def make_unreadable(path):
    """The kernel answers a read of address 0 with EIO, even to root. Returns what undoes it."""
    aside = path.rename(path.parents[1] / "aside")
    path.symlink_to("/proc/self/mem")
    return lambda: aside.replace(path)


@pytest.mark.skipif(not os.path.exists("/proc/self/mem"), reason="needs Linux")
def test_a_read_error_is_reported_and_the_checkpoint_left_alone(folder, straight):
    repair = make_unreadable(checkpoint(folder, 15))
    before = contents(folder)
    with pytest.raises(RunError, match=f"cannot read {checkpoint(folder, 15)}: {os.strerror(errno.EIO)}"):
        quick(folder)
    assert contents(folder) == before and checkpoint(folder, 15).is_symlink()

    threading.Timer(0.5, repair).start()
    resumed = quick(folder, "run.retry_seconds=60")
    assert resumed.legs[-1]["start_step"] == 15
    assert_same_bits(resumed, straight)

    make_unreadable(folder / "weights.safetensors")
    with pytest.raises(RunError, match="cannot read"):
        read_weights(folder)


def test_a_folder_of_checkpoints_without_permission_is_not_taken_for_gone(folder, monkeypatch):
    def refuse(path):  # root is refused nothing
        if Path(path).name == "checkpoints":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return listdir(path)

    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", refuse)
    with pytest.raises(UserError, match=r"cannot read .*checkpoints: Permission denied"):
        quick(folder)


def leave_room(size, seconds=None):
    """The kernel fails a write part-way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    if seconds:
        threading.Timer(seconds, resource.setrlimit, (resource.RLIMIT_FSIZE, before)).start()


def export_onto_a_full_disk(folder):
    leave_room(10_000)
    with redirect_stderr(io.StringIO()) as errors:
        return main(["export", str(folder), "-o", str(folder.with_name("out"))]), errors.getvalue()


def test_an_export_onto_a_full_disk_gets_one_message(folder):
    status, errors = Child(export_onto_a_full_disk, folder).result()
    assert status == 2 and errors.startswith("xbench: error: cannot write") and not folder.with_name("out").exists()


def test_a_path_that_cannot_be_looked_at_gets_one_message(capsys):
    assert main(["train", f"run.dir={'x' * 300}"]) == 2
    assert os.strerror(errno.ENAMETOOLONG) in capsys.readouterr().err


def train_through_bad_moments(folder):
    def drop_out():
        threading.Timer(0.3, folder.rename(folder.with_name("away")).rename, [folder]).start()

    moments = {
        16: lambda: leave_room((folder / "steps.jsonl").stat().st_size + 30, 0.3),  # in the middle of a line
        17: drop_out,
        18: lambda: leave_room(10_000, 1),  # enough for the logs, but not for the weights
    }
    return quick(folder, "run.retry_seconds=60", observers=[At(moments)])


def test_writes_outlast_a_full_disk_and_one_that_drops_out(folder, straight):
    run = Child(train_through_bad_moments, folder).result()
    assert (run.status, len(run.legs), run.altered_logs(), run.legs[-1]["failed_observers"]) == ("finished", 2, [], [])
    assert_same_bits(run, straight)
    assert_same_logs(folder, straight.dir)


def train_until_a_signal_on_a_full_disk(folder):
    def fill():
        leave_room((folder / "steps.jsonl").stat().st_size + 30)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()

    interrupt._SECONDS_TO_SAVE = 0.3
    quick(folder, "run.retry_seconds=300", observers=[At({17: fill})])


def test_a_signal_ends_the_wait_for_a_disk_that_stays_full_and_the_run_resumes(folder, straight):
    began = time.monotonic()
    with pytest.raises(RunError, match=f"cannot write to {folder}: {os.strerror(errno.EFBIG)}"):
        Child(train_until_a_signal_on_a_full_disk, folder).result()
    assert time.monotonic() - began < 100
    assert not (folder / "steps.jsonl").read_bytes().endswith(b"\n")
    assert_same_bits(quick(folder), straight)
    assert_same_logs(folder, straight.dir)


def test_a_deleted_directory_gets_one_message(folder):
    with pytest.raises(RunError, match=f"run.dir={folder} is gone"):
        quick(folder, observers=[At({17: lambda: shutil.rmtree(folder)})])


def test_a_run_does_not_write_into_another_that_took_its_name(folder, straight):
    def replace():
        shutil.rmtree(folder)
        shutil.copytree(straight.dir, folder)

    with pytest.raises(RunError, match="was replaced during the run"):
        quick(folder, observers=[At({17: replace})])
    assert contents(folder) == contents(straight.dir) and Run.open(folder).status == "finished"


def take_away(folder, monkeypatch, *, leaving_a_mount_point):
    """Until the run has warned of it."""
    away = folder.rename(folder.with_name("away"))
    if leaving_a_mount_point:
        folder.mkdir()

    def bring_back(error):
        if away.exists():
            shutil.rmtree(folder, ignore_errors=True)
            away.rename(folder)

    monkeypatch.setattr(disk, "_warning", lambda *_: bring_back)


@pytest.mark.parametrize("mount_point", [False, True])
def test_logs_are_not_measured_while_the_disk_is_away(folder, straight, monkeypatch, mount_point):
    def leaving(*arguments):
        take_away(folder, monkeypatch, leaving_a_mount_point=mount_point)
        return manifest_with(*arguments)

    manifest_with = writer._manifest_with
    monkeypatch.setattr(writer, "_manifest_with", leaving)
    assert quick(folder, "run.retry_seconds=5").altered_logs() == []
    assert_same_logs(folder, straight.dir)


def test_a_bare_mount_point_takes_no_lines_and_new_inodes_are_the_same_run(folder, straight, monkeypatch):
    def remount():
        shutil.copytree(folder.rename(folder.with_name("old")), folder)

    moments = {16: remount, 17: lambda: take_away(folder, monkeypatch, leaving_a_mount_point=True)}
    quick(folder, "run.retry_seconds=5", observers=[At(moments)])
    assert_same_logs(folder, straight.dir)


def test_a_log_that_stays_short_is_named_and_costs_no_training(folder, straight, capsys):
    run = quick(folder, observers=[At({17: lambda: os.truncate(folder / "steps.jsonl", 150)})])
    assert "steps.jsonl has 150 of the" in capsys.readouterr().err
    assert ([line["step"] for line in run.steps], run.altered_logs()) == ([1, 17, 18], ["steps.jsonl"])
    assert run.steps[-1] == straight.steps[-1]


def test_after_a_signal_a_save_outlasts_seconds_without_the_disk(folder):
    def signal_and_drop_out():
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Timer(2.5, folder.rename(folder.with_name("away")).rename, [folder]).start()

    run = quick(folder, "run.retry_seconds=60", observers=[At({17: signal_and_drop_out})])
    assert (run.status, run.saved_step) == ("interrupted", 17)


def test_a_failure_that_is_slow_in_coming_is_still_tried_again():
    errors = [OSError(errno.EIO, "timed out")]

    def read():
        if errors:
            time.sleep(0.1)
            raise errors.pop()
        return "content"

    assert retried(read, 0.05) == "content"
