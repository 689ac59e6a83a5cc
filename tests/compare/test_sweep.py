import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from xbench.cli import main
from xbench.compare.jobs import run_jobs
from xbench.compare.sweep import Job, plan_sweep
from xbench.config import load_config
from xbench.rundir import Run

ROOT = Path(__file__).parents[2]

# Stands in for `python`. Seed 1 is a user's mistake; otherwise it waits until `wanted` jobs have started.
LAUNCHER = """
import pathlib, sys, time
slot, wanted = sys.argv[1], int(sys.argv[2])
values = dict(word.split("=", 1) for word in sys.argv if "=" in word)
folder = pathlib.Path(values["run.dir"])
folder.with_suffix(".slot").write_text(slot)
if values["seed"] == "1":
    print("xbench: error: no such data", "the launcher's own banner", sep="\\n")
    sys.exit(2)
for _ in range(6000):
    if len(list(folder.parent.glob("*.slot"))) >= wanted:
        sys.exit(0)
    time.sleep(0.01)
sys.exit(1)
"""


def launcher(wanted):
    return [sys.executable, "-S", "-c", LAUNCHER, "{slot}", str(wanted)]


def test_every_cell_runs_for_a_seed_before_the_next_seed_starts(tmp_path):
    jobs = plan_sweep(None, ["seed=5"], ["optim.lr=1e-3,2e-3", "optim.betas=[0.8,0.9], null"], "2", tmp_path)
    configs = [load_config("demo", job.arguments[1:]) for job in jobs]
    assert [(config.seed, config.optim.lr, config.optim.betas) for config in configs] == [
        (seed, lr, betas) for seed in (5, 6) for lr in (1e-3, 2e-3) for betas in ([0.8, 0.9], None)
    ]
    assert [Path(config.run.dir) for config in configs] == [job.dir for job in jobs]


def test_folder_names_are_safe_and_distinct(tmp_path):
    values = ["../../up", "a/b", "a b", "A_b", "a_b", "$(x);'", "é" * 300, "é" * 301]
    jobs = plan_sweep(None, [], [f"data.root={','.join(values)}"], "7,", tmp_path)
    names = [job.dir.parent.name for job in jobs]
    assert {job.dir.parent.parent for job in jobs} == {tmp_path}
    assert len({name.lower() for name in names}) == len(values)
    assert all(shlex.quote(name) == name and len(name) < 255 for name in names)
    assert jobs[4].dir == tmp_path / "data.root=a_b" / "seed-7"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--grid optim.lr=1e-3,-1", "with optim.lr=-1: optim.lr must be above 0"),
        ("--grid model.name=resnet18,resnet1B", "timm has no model"),
        ("--grid optim.lr=1e-3,0.001", "are the same config"),
        ("--grid optim.lr=1e-3,", "lacks a value"),
        ("--grid optim.lr=1,2 optim.lr=3", "given twice"),
        ("--grid seed=0,1", "use --seeds"),
        ("run.dir=x", "--dir"),
        ("--seeds 0", "--seeds must be a count"),
        ("--seeds 0-2", "--seeds must be a count"),
        ("--seeds 1,1", "repeats a seed"),
        ("--seeds 999999999999", "above the limit"),
        ("--jobs 0", "--jobs"),
        ("--grid optim.name=adamw,adamx", "with optim.name=adamx"),
        ("--config deit_small", "data.root"),
    ],
)
def test_a_mistake_is_found_before_anything_starts(words, message, tmp_path, capsys):
    assert main(["sweep", "--dir", str(tmp_path / "sweep"), *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


def test_jobs_run_at_once_in_their_own_slots_and_a_failure_stops_no_other(tmp_path, capsys):
    options = ["--seeds", "0,2,1,3", "--jobs", "2", "--launcher", shlex.join(launcher(wanted=2))]
    assert main(["sweep", "--json", "--dir", str(tmp_path), *options]) == 2
    output = capsys.readouterr()
    assert [run["exit_status"] for run in json.loads(output.out)["runs"]] == [0, 0, 2, 0]
    assert "exit status 2: xbench: error: no such data" in output.err
    slots = [(tmp_path / f"seed-{seed}.slot").read_text() for seed in (0, 2, 1, 3)]
    assert slots[:2] == ["0", "1"] and set(slots) == {"0", "1"}


def test_a_signal_reaches_the_running_job_and_no_more_start(tmp_path):
    jobs = [Job("", seed, tmp_path / str(seed), (f"seed={seed}", f"run.dir={tmp_path / str(seed)}")) for seed in (0, 2)]

    def stop_on_start(job, status):
        if status is None:
            os.kill(os.getpid(), signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    outcome = run_jobs(jobs, launcher(wanted=2), 1, stop_on_start)
    assert (outcome.signal, outcome.statuses) == (signal.SIGTERM, {jobs[0]: 128 + signal.SIGTERM})
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_real_sweep_trains_and_reports_its_score(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    tiny = ["train.epochs=1", "train.global_batch=3000", "data.image_size=7", "data.workers=0", "augment.policy=null"]
    words = ["sweep", "--json", "--dir", str(tmp_path), "--seeds", "4,", "--grid", "model.args.depth=1", *tiny]
    assert main([*words, "device.backend=cpu"]) == 0
    run = Run.open(tmp_path / "model.args.depth=1" / "seed-4")
    assert (run.status, run.config.seed, run.config.model.args["depth"]) == ("finished", 4, 1)
    assert json.loads(capsys.readouterr().out)["groups"][0]["values"] == [run.evals[-1]["top1"]]
