"""Observers see a run's reduced values, may stop it, and cannot harm it."""

import sys

import pytest

from examples.early_stopping import EarlyStopping
from tests.support import assert_same_bits, in_world, start_world
from tests.tasks.cases import colours, small, train_small
from xbench import Observer, Run, RunError, UserError, fit
from xbench.cli import main
from xbench.rundir.checkpoints import read_checkpoint, saved_steps

SETTINGS = ("run.log_every=3", "run.checkpoint_steps=2", "run.keep_checkpoints=9", "device.exact=true")
EVENTS = ("before_step", "on_log", "on_evaluation", "on_save", "on_end")


class Recorder(Observer):
    """It also spoils all that it is handed, which must not matter."""

    def __init__(self):
        self.steps, self.evals, self.saves, self.ends = [], [], [], []

    def on_log(self, steps, speed):
        self.steps += map(dict, steps)
        steps[0].clear()

    def on_evaluation(self, line):
        self.evals.append(dict(line))
        line.clear()

    def on_save(self, step, path):
        logged = Run.open(path.parents[1]).steps[-1]["step"]
        self.saves.append((step, read_checkpoint(path).step, logged))

    def on_end(self, status):
        self.ends.append(status)


@pytest.fixture(scope="module")
def unwatched(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("unwatched"), *SETTINGS, **colours())


def train_recorded(folder):
    recorder = Recorder()
    return train_small(folder, *SETTINGS, observers=[recorder], **colours()), vars(recorder)


def test_rank_0_sees_what_is_logged_and_each_checkpoint_once_it_and_its_log_are_whole(tmp_path, unwatched):
    (run, seen), (_, on_rank_1) = in_world(2, train_recorded, tmp_path)
    saves = [(step, step, step) for step in (2, 4, 6, 8)]
    assert seen == {"steps": unwatched.steps, "evals": run.evals, "saves": saves, "ends": ["finished"]}
    assert not any(on_rank_1.values())
    assert_same_bits(run, unwatched)


def observer_that(event, act):
    return type(f"At_{event}", (Observer,), {event: lambda self, *values: act(*values)})()


def train_among_failures(folder):
    def fail(*_):
        raise ValueError("a bug")

    failing = [*(observer_that(event, fail) for event in EVENTS), observer_that("on_log", lambda *_: sys.exit(3))]
    recorder = Recorder()
    return train_small(folder, *SETTINGS, observers=[*failing, recorder], **colours()), recorder.ends


def test_an_observer_that_raises_costs_no_checkpoint_and_hangs_no_rank(tmp_path, unwatched):
    (run, ends), _ = in_world(2, train_among_failures, tmp_path)
    assert (run.status, ends, saved_steps(tmp_path / "checkpoints")) == ("finished", ["finished"], [8, 6, 4, 2])
    assert_same_bits(run, unwatched)
    assert {f"the observer At_{e} failed in {e}: a bug" for e in EVENTS} < set(run.legs[0]["failed_observers"])


def test_its_failure_is_shown_once(tmp_path, capsys):
    train_small(tmp_path, *SETTINGS, observers=[observer_that("on_log", lambda *_: 1 / 0)], **colours())
    assert capsys.readouterr().err.count("warning: the observer At_on_log failed in on_log: division by zero") == 1


def train_with_a_failing_start(folder):
    train_small(folder, *SETTINGS, observers=[observer_that("on_start", lambda _: 1 / 0)], **colours())


def test_a_failure_at_the_start_stops_every_rank_and_leaves_the_checkpoints(tmp_path, unwatched):
    train_small(tmp_path, *SETTINGS, "train.stop_at_step=3", **colours())
    for rank in start_world(2, train_with_a_failing_start, tmp_path):
        with pytest.raises(RunError, match="At_on_start failed in on_start: division by zero"):
            rank.result()
    assert_same_bits(train_small(tmp_path, *SETTINGS, **colours()), unwatched)


def train_until_told(folder):
    settings = ("run.log_every=3", "device.exact=true")
    stopping = {"on_log": settings, "on_evaluation": settings, "on_save": SETTINGS}
    return [
        fit(small(*given, f"run.dir={folder / event}"), observers=[observer_that(event, lambda *_: True)], **colours())
        for event, given in stopping.items()
    ]


def test_a_request_to_stop_saves_and_ends_every_rank(tmp_path, unwatched):
    first, second = in_world(2, train_until_told, tmp_path)
    assert first == second and {result.status for result in first} == {"stopped"}
    assert [saved_steps(result.dir / "checkpoints") for result in first] == [[3], [4], [2]]
    assert Run.open(first[0].dir).stopped_by == "At_on_log"
    assert_same_bits(train_small(first[0].dir, *SETTINGS, **colours()), unwatched)


def test_early_stopping_ends_at_the_same_step_across_a_resume_and_stays_stopped(tmp_path, capsys):
    def run(name, *overrides):
        settings = ("train.epochs=40", "train.best_by=loss", *overrides)
        return train_small(
            tmp_path / name, *settings, observers=[EarlyStopping(2, gain=0.03)], quiet=False, **colours()
        )

    straight = run("straight")
    losses = [line["loss"] for line in straight.evals]
    stalled = [min(losses[end - 2 : end]) >= min(losses[: end - 2]) - 0.03 for end in range(3, len(losses) + 1)]
    assert stalled[-1] and not any(stalled[:-1]) and 3 < len(losses) < 40
    assert "stopped by EarlyStopping" in capsys.readouterr().out
    run("resumed", f"train.stop_at_step={len(straight.steps) - 2}")
    for _ in range(2):
        assert_same_bits(run("resumed"), straight)
    assert main(["stats", str(tmp_path / "resumed")]) == 0
    assert "since EarlyStopping stopped it" in capsys.readouterr().out


def test_only_observers_are_taken(tmp_path):
    with pytest.raises(UserError, match="an instance of a subclass of"):
        train_small(tmp_path, observers=[print], **colours())


def test_a_notebook_without_widgets_gets_plain_lines(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr("rich.jupyter.display", lambda segments, text: shown.append(text))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    train_small(tmp_path, *SETTINGS, quiet=False, **colours())
    assert sum(text.startswith("step ") for text in shown) == 5
