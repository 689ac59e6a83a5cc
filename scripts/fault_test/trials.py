"""Choosing each trial's faults, and comparing the run that met them with a straight one."""

import itertools
import random
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file

from scripts.fault_test.faults import FAULTS
from scripts.fault_test.leg import ONE_PROCESS, TWO_PROCESSES, XLA, Failure, Layout, require
from scripts.fault_test.subject import Subject, settings_for, write_images
from xbench import Run

LAYOUTS = (ONE_PROCESS, TWO_PROCESSES, XLA)
FAULTS_PER_TRIAL = 5


@dataclass(frozen=True)
class Trial:
    name: str
    layout: Layout
    faults: Sequence[str]


@dataclass
class Outcome:
    struck: list[str] = field(default_factory=list)  # the faults that struck, and were met as promised
    failure: str | None = None
    output: str = ""  # of the last leg, after a failure


def numbered_trial(number: int, seed: int) -> Trial:
    """The layouts take turns, and each is dealt its faults from shuffled decks, so trials 1 to 9 cover them all."""
    turn, index = divmod(number - 1, len(LAYOUTS))
    first = turn * FAULTS_PER_TRIAL
    faults = list(itertools.islice(_decks(LAYOUTS[index], seed), first, first + FAULTS_PER_TRIAL))
    return Trial(f"seed-{seed}-trial-{number}", LAYOUTS[index], faults)


def _decks(layout: Layout, seed: int) -> Iterator[str]:
    kinds = [kind for kind in FAULTS if kind != "dead rank" or layout.processes > 1]
    draws = random.Random(f"{seed}/{layout.name}")
    while True:
        yield from draws.sample(kinds, len(kinds))


class Bench:
    """Holds the images, the trials' runs, and a straight run for each layout."""

    def __init__(self, scratch: Path, most_faults: int, overrides: Sequence[str] = ()) -> None:
        self._scratch, self._settings = scratch, settings_for(most_faults, scratch, overrides)
        self._straight: dict[str, Path] = {}
        write_images(scratch / "images")

    def run(self, trial: Trial) -> Outcome:
        outcome, stage = Outcome(), "the straight run"
        subject = self._subject(f"straight-{trial.layout.name.replace(' ', '-')}", trial.layout)
        try:
            if trial.layout.name not in self._straight:
                shutil.rmtree(subject.dir, ignore_errors=True)  # an earlier attempt has failed
                subject.finish()
                self._straight[trial.layout.name] = subject.dir
            subject = self._subject(trial.name, trial.layout)
            for stage in trial.faults:
                FAULTS[stage](subject)
                outcome.struck.append(stage)
            stage = "the end"
            subject.finish()
            require_the_same(subject.dir, self._straight[trial.layout.name])
        except Failure as failure:
            outcome.failure, outcome.output = f"{stage}: {failure}", subject.legs[-1].output
        finally:
            subject.kill()
        return outcome

    def _subject(self, name: str, layout: Layout) -> Subject:
        return Subject(self._scratch / name, self._scratch / "images", layout, self._settings, random.Random(name))


def require_the_same(struck: Path, straight: Path) -> None:
    for name in ("steps.jsonl", "evals.jsonl"):
        require((struck / name).read_bytes() == (straight / name).read_bytes(), f"{name} is not the straight run's")
    for path in straight.glob("weights*.safetensors"):
        require(_bits(struck / path.name) == _bits(path), f"{path.name} is not the straight run's")
    run = Run.open(struck)
    require(run.status == "finished", f"the run is {run.status}")
    require(run.manifest["best_step"] == Run.open(straight).manifest["best_step"], "another checkpoint is the best")
    require(not run.altered_logs(), "the run takes its own logs for altered")
    litter = [path.name for pattern in ("*.partial", "*.damaged", "unreadable.jsonl") for path in struck.rglob(pattern)]
    require(not litter, f"the run left {', '.join(litter)}")


def _bits(path: Path) -> dict[str, bytes]:
    return {name: tensor.numpy().tobytes() for name, tensor in load_file(path).items()}
