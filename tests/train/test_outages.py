"""Data that goes away: a run waits, or saves and stops, and ends with the bits of one that never noticed."""

import errno
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from tests.data.support import write_folder
from tests.support import assert_same_bits, in_world, on_xla, start_world, tiny, train
from xbench import Observer, Run, fit
from xbench.cli import main
from xbench.data.sources import folder as folder_module
from xbench.data.sources import listing
from xbench.errors import ReadFailed, RunError, UserError
from xbench.rundir.checkpoints import saved_steps
from xbench.rundir.run import read_lines
from xbench.train.evaluator import Evaluator
from xbench.train.observers.display import Display

# Four steps an epoch, and no logging point between evaluations.
SMALL = ("train.global_batch=6", "train.epochs=3", "train.eval_every=1", "train.ema_decay=0.9", "model.args.depth=1")
AT_ONCE = "run.retry_seconds=0"


def write_data(root):
    write_folder(root / "train", per_class=8)
    write_folder(root / "val", per_class=3)
    return root


@pytest.fixture
def root(tmp_path):
    return write_data(tmp_path / "data")


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    return train_from(write_data(folder / "data"), folder / "run")


def train_from(root, folder, *settings, **parts):
    return train(folder, *SMALL, f"data.root={root}", *settings, **parts)


def assert_straight(run, straight):
    assert_same_bits(run, straight)
    for name in ("steps.jsonl", "evals.jsonl"):
        assert (run.dir / name).read_bytes() == (straight.dir / name).read_bytes()
    assert run.manifest["best_step"] == straight.manifest["best_step"]
    assert read_lines(run.dir / "unreadable.jsonl") == []


class At(Observer):
    """Does something just before a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def before_step(self, step):
        if step == self.step:
            self.action()


def hide(path):
    path.rename(path.with_name(f".{path.name}"))


def bring_back(path):
    path.with_name(f".{path.name}").rename(path)


def assert_saved_and_logged(folder):
    run = Run.open(folder)
    saved = saved_steps(folder / "checkpoints")[0]
    assert [line["step"] for line in run.steps] == list(range(1, saved + 1))
    return saved


@pytest.mark.parametrize(("split", "saved", "evaluated"), [("train", 6, [4]), ("val", 8, [4])])
def test_a_lasting_outage_saves_and_stops(root, tmp_path, straight, split, saved, evaluated):
    gone, folder = root / split / "Zebra", tmp_path / "run"
    with pytest.raises(ReadFailed, match=rf"(?s)Cannot read Zebra/.*No such file.*saved after step {saved}\b"):
        train_from(root, folder, AT_ONCE, observers=[At(5, lambda: hide(gone))])
    assert assert_saved_and_logged(folder) == saved
    assert [line["step"] for line in Run.open(folder).evals] == evaluated
    with pytest.raises(UserError, match=r"resume when all is back|another recipe or data set"):
        train_from(root, folder)
    bring_back(gone)
    assert_straight(train_from(root, folder), straight)


def on_each_warning(monkeypatch, action):
    """Returns what the run says."""
    said = []

    def say(display, text):
        said.append(text)
        if "Trying again" in text:
            action()

    monkeypatch.setattr(Display, "say", say)
    return said


def test_a_passing_outage_is_waited_out_and_said(root, tmp_path, straight, monkeypatch):
    away = ["train", "val"]
    said = on_each_warning(monkeypatch, lambda: bring_back(root / away.pop(0)))
    outages = [At(2, lambda: hide(root / "train")), At(8, lambda: hide(root / "val"))]
    assert_straight(train_from(root, tmp_path / "run", observers=outages), straight)
    waits = r"warning: Cannot read .* Trying again for up to 120 s\.\nthe data is being read again"
    assert len(re.findall(waits, "\n".join(said))) == 2


@pytest.mark.parametrize(("split", "saved"), [("train", 6), ("val", 8)])
def test_a_signal_ends_the_wait(root, tmp_path, straight, monkeypatch, split, saved):
    on_each_warning(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGTERM))
    began = time.monotonic()
    assert train_from(root, tmp_path / "run", observers=[At(5, lambda: hide(root / split))]).status == "interrupted"
    assert time.monotonic() - began < 60
    assert assert_saved_and_logged(tmp_path / "run") == saved
    bring_back(root / split)
    assert_straight(train_from(root, tmp_path / "run"), straight)


def test_a_signal_ends_an_evaluation(root, tmp_path, monkeypatch):
    def signalling(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        return score(*arguments)

    score = Evaluator._score
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "_score", signalling)
        run = train_from(root, tmp_path / "run", "train.micro_batch=2")
    assert (run.status, run.saved_step, run.evals) == ("interrupted", 4, [])
    assert [line["step"] for line in train_from(root, run.dir).evals] == [4, 8, 12]


def test_a_run_saves_while_it_still_waits(root, tmp_path, straight):
    class BackOnceSaved(Observer):
        def on_save(self, step, path):
            if step == 6:
                bring_back(root / "train")

    observers = [At(5, lambda: hide(root / "train")), BackOnceSaved()]
    assert_straight(train_from(root, tmp_path / "run", "run.retry_seconds=20", observers=observers), straight)


class Flaky(ImageFolder):
    """A script's data set, which fails for as long as a file says so."""

    def __getitem__(self, index):
        flag = Path(self.root, "failing")
        if flag.exists() and flag.read_text() == os.environ.get("RANK", "0"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return super().__getitem__(index)


def train_flaky(root, folder, failing_split, *settings):
    """The last rank's reads fail from the fifth step on."""
    last_rank = str(int(os.environ.get("WORLD_SIZE", 1)) - 1)

    def fail():
        (root / "flag").write_text(last_rank)
        (root / "flag").rename(root / failing_split / "failing")

    sets = {"train_set": Flaky(root / "train"), "val_set": Flaky(root / "val")}
    return train(folder, *SMALL, *settings, observers=[At(5, fail)] if failing_split else [], **sets)


def stop_on_two(root, folder, split, *settings):
    arguments = root, folder, split, "run.retry_seconds=0.1", "device.timeout_minutes=1", *settings
    for rank in start_world(2, train_flaky, *arguments):
        with pytest.raises(ReadFailed, match=r"(?s)Cannot read item \d+: Stale file handle.*saved after step"):
            rank.result()
    return assert_saved_and_logged(folder)


def test_one_ranks_failure_stops_all_at_the_same_step(root, tmp_path):
    assert stop_on_two(root, tmp_path / "run", "train") == 6
    (root / "train/failing").rename(root / "val/failing")
    assert stop_on_two(root, tmp_path / "run", None, "data.workers=1") == 8
    (root / "val/failing").unlink()
    assert_straight(*(in_world(2, train_flaky, root, tmp_path / name, None)[0] for name in ("run", "straight")))


def stop_resume_and_compare(root, folder):
    on_xla = "device.backend=xla", "train.epochs=2", "model.drop=0.1"  # so evaluation has another graph
    with pytest.raises(ReadFailed):
        train_flaky(root, folder / "run", "train", AT_ONCE, *on_xla)
    (root / "train/failing").rename(root / "val/failing")
    with pytest.raises(ReadFailed, match="saved after step 8"):
        train_flaky(root, folder / "run", None, AT_ONCE, *on_xla)
    (root / "val/failing").unlink()
    assert_straight(*(train_flaky(root, folder / name, None, *on_xla) for name in ("run", "straight")))


@pytest.mark.xla
def test_on_xla(root, tmp_path):
    on_xla(2, stop_resume_and_compare, root, tmp_path)


def test_any_error_in_making_a_batch_saves_first(root, tmp_path):
    class Buggy(ImageFolder):
        is_broken = False

        def __getitem__(self, index):
            return {}["no such row"] if self.is_broken else super().__getitem__(index)

    sets = {"train_set": Buggy(root / "train"), "val_set": Buggy(root / "val")}
    with pytest.raises(KeyError, match="no such row"):
        train(tmp_path / "run", *SMALL, observers=[At(5, lambda: setattr(Buggy, "is_broken", True))], **sets)
    assert assert_saved_and_logged(tmp_path / "run") == 6


def test_eval_gives_no_partial_score(root, straight, monkeypatch, capsys):
    read = folder_module.FolderSource.read

    def failing(self, index):
        if index == 7:
            raise OSError(errno.EIO, "Input/output error")
        return read(self, index)

    monkeypatch.setattr(folder_module.FolderSource, "read", failing)
    assert main(["eval", str(straight.dir), f"data.root={root}", "data.workers=0", "run.retry_seconds=0.1"]) == 1
    printed = capsys.readouterr()
    assert "top" not in printed.out
    assert "Trying again" in printed.err and "error: Cannot read Zebra/Zebra_3.jpg: Input/output error" in printed.err


def test_the_advice_for_a_lost_file_works(root, tmp_path):
    lost, folder = root / "train/class2/class2_3.jpg", tmp_path / "run"
    with pytest.raises(RunError) as stop:
        train_from(root, folder, AT_ONCE, observers=[At(4, lost.unlink)])
    (start_from,) = re.findall(r"choose a new run\.dir and add (\S+)", str(stop.value))
    assert train_from(root, tmp_path / "new", start_from, "train.stop_at_step=1").status == "stopped"
    subprocess.run(re.findall("`(.*)`", str(stop.value))[0], shell=True, check=True)
    run = train_from(root, folder)
    assert (run.status, len(run.steps)) == ("finished", 12)
    (line,) = read_lines(folder / "unreadable.jsonl")
    assert re.match("Cannot read class2/class2_3.jpg: it is not a JPEG.* stands in", line["message"])


def test_the_advice_for_bad_files_works(root, tmp_path, straight, monkeypatch, capsys):
    monkeypatch.setattr(listing, "CACHE_FROM", 0)
    monkeypatch.setattr(listing, "_SPOT_CHECKS", 1)  # so that a cached list misses the repairs
    sound = {
        path: path.read_bytes() for path in (*root.glob("train/Zebra/Zebra_[36].jpg"), root / "val/Zebra/Zebra_3.jpg")
    }
    for number, (path, content) in enumerate(sound.items()):
        path.write_bytes(b"junk" if number else bytes(len(content)))
    repaired, kept = tmp_path / "repaired", tmp_path / "kept"
    with pytest.raises(UserError, match="repair those files") as stop:
        train_from(root, repaired, "data.max_unreadable=1")

    shutil.copytree(repaired, kept)
    (limit,) = re.findall(r"resume with (\S+)", str(stop.value))
    assert_same_bits(train_from(root, kept, limit), train_from(root, tmp_path / "with stand-ins"))

    for path, content in sound.items():
        path.write_bytes(content)
    fit(tiny(*SMALL, f"data.root={root}", f"run.dir={repaired}", "data.max_unreadable=1", "train.stop_at_step=6"))
    assert capsys.readouterr().out.count("could not be read before, and can now. It is used after step 4") == 3
    run = train_from(root, repaired, "data.max_unreadable=1", f"data.cache_dir={tmp_path / 'empty'}")
    assert run.steps[:4] == Run.open(kept).steps[:4]
    assert [line["batch_hash"] for line in run.steps[4:]] == [line["batch_hash"] for line in straight.steps[4:]]
    assert [line["count"] for line in run.evals] == [8, 9, 9]
    assert [line.get("repaired", False) for line in read_lines(repaired / "unreadable.jsonl")] == [False] * 3 + [
        True
    ] * 3


def test_resuming_beside_a_half_made_copy_spoils_no_cached_list(root, tmp_path, straight, monkeypatch):
    monkeypatch.setattr(listing, "CACHE_FROM", 0)
    monkeypatch.setattr(listing, "_SPOT_CHECKS", 1)
    train_from(root, tmp_path / "run", "train.stop_at_step=2")
    path = root / "train/Zebra/Zebra_3.jpg"
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[:500])
    with pytest.raises(UserError, match="another recipe or data set"):
        train_from(root, tmp_path / "run")
    path.write_bytes(content)  # which leaves its folder's times as they are
    assert_straight(train_from(root, tmp_path / "run"), straight)


def test_a_pixel_limit_may_change_only_where_no_batch_does(root, tmp_path, straight):
    """The largest training image has 89 x 69 = 6,141 pixels."""
    train_from(root, tmp_path / "run", "train.stop_at_step=1")
    before = (tmp_path / "run/config.yaml").read_text()
    with pytest.raises(UserError, match=r"class2_21\.jpg would become unreadable.* data\.max_pixels=100000000,"):
        train_from(root, tmp_path / "run", "data.max_pixels=6140")
    assert (tmp_path / "run/config.yaml").read_text() == before
    assert_straight(train_from(root, tmp_path / "run", "data.max_pixels=6141"), straight)

    train_from(root, tmp_path / "strict", "train.stop_at_step=1", "data.max_pixels=6140")
    with pytest.raises(UserError, match=r"class2_21\.jpg would no longer be unreadable"):
        train_from(root, tmp_path / "strict")


def test_a_pixel_limit_also_holds_for_a_validation_image_once_it_is_resized(root, tmp_path):
    Image.new("RGB", (200, 4)).save(root / "val/Zebra/sliver.png")
    train_from(root, tmp_path / "run", "train.stop_at_step=1")
    with pytest.raises(UserError, match=r"the val image Zebra/sliver\.png would become"):
        train_from(root, tmp_path / "run", "data.max_pixels=10000")
