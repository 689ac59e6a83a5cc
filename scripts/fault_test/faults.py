"""The faults. Each strikes a run once, shows that it has struck, and checks what the run did about it."""

import errno
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from scripts.fault_test.leg import Leg, require
from scripts.fault_test.rank import Unreadable
from scripts.fault_test.subject import RETRY_SECONDS, STEPS_BETWEEN_EVALUATIONS, STEPS_TO_SHOW, Subject

Trouble = Callable[[Subject, Leg], AbstractContextManager[str]]  # while it lasts; gives the words that name its cause

_RETRYING = "Trying again"


def sigkill(run: Subject) -> None:
    leg, step = run.held()
    leg.release(step + 5)
    time.sleep(run.draws.uniform(0, 0.05))
    leg.kill()
    require(-signal.SIGKILL in leg.wait_until_ended(), "the run had ended before the kill")


def sigkill_in_a_save(run: Subject) -> None:
    leg, step = run.held()
    file = run.draws.choice(["step-*.safetensors", "weights.safetensors", "weights_ema.safetensors", "manifest.json"])
    leg.release(step + STEPS_TO_SHOW, die_saving=file)
    statuses = leg.wait_until_ended()
    half_written = any(run.dir.rglob(f".{file}.{leg.ranks[0].pid}.*.partial"))
    require(statuses[0] == -signal.SIGKILL and half_written, f"the run ended with {statuses}, but not in {file}")


def stop_signal(number: int, run: Subject) -> None:
    _stop_by_signal(number, run, *run.held())


def closed_stdout(run: Subject) -> None:
    """The run prints at an evaluation, and must outlive that; a SIGTERM must then still save."""
    leg, step = run.held()
    leg.close_stdout()
    leg.release(step + STEPS_BETWEEN_EVALUATIONS)
    _stop_by_signal(signal.SIGTERM, run, leg, leg.wait_until_held())


def _stop_by_signal(number: int, run: Subject, leg: Leg, step: int) -> None:
    for process in run.draws.sample(leg.ranks, run.draws.randint(1, len(leg.ranks))):
        os.kill(process.pid, number)
    leg.release(step + STEPS_TO_SHOW)
    statuses = leg.wait_until_ended()
    require(set(statuses) == {128 + number}, f"the run ended with {statuses}, not {128 + number}")
    in_time = range(step, step + len(leg.ranks))  # several processes agree on it during the next step
    require(run.last_saved() in in_time, f"the signal came at step {step}, but step {run.last_saved()} was saved")
    require(run.last_saved() == run.last_logged(), f"step {run.last_logged()} was logged, but not saved")


def dead_rank(run: Subject) -> None:
    leg, step = run.held()
    leg.release(step + STEPS_TO_SHOW)
    time.sleep(run.draws.uniform(0, 0.02))
    run.draws.choice(leg.ranks).kill()
    statuses = leg.wait_until_ended()
    require(sorted(statuses) == [-signal.SIGKILL, 1], f"the ranks ended with {statuses}")
    require("xbench: error:" in leg.output, "the other rank ended without a message")


def dead_worker(run: Subject) -> None:
    leg, step = run.held(needs_workers=True)
    before = len(leg.output)
    for pid in leg.workers(run.draws.randrange(len(leg.ranks))):
        os.kill(pid, signal.SIGKILL)
    leg.release(step + STEPS_TO_SHOW)
    leg.wait_until_held()
    leg.wait_for(lambda: "killed by SIGKILL" in leg.output[before:], "word of the dead worker", 5)


@contextmanager
def _full_disk(run: Subject, leg: Leg) -> Iterator[str]:
    """A limit on the size of rank 0's files, which cuts short either the next line of the log or the next save."""
    leg.wait_for(run.checkpoints, "a checkpoint")
    limit = run.draws.choice([(run.dir / "steps.jsonl").stat().st_size + 50, 40_000])  # a checkpoint has 100 kB
    pid = leg.ranks[0].pid
    usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, usual[1]))
    yield os.strerror(errno.EFBIG)
    if leg.ranks[0].is_alive():
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)


@contextmanager
def _vanished(split: str, run: Subject, leg: Leg) -> Iterator[str]:
    """One class folder, or the whole split."""
    folder = run.draws.choice([run.images / split, run.images / split / "class-1"])
    away = folder.rename(run.images.with_name("away"))
    try:
        yield os.strerror(errno.ENOENT)
    finally:
        away.rename(folder)


def brief(trouble: Trouble, run: Subject) -> None:
    """It ends as soon as the run has noticed it, and the same processes must go on."""
    leg, step = run.held()
    before = len(leg.output)
    with trouble(run, leg) as cause:
        leg.release(step + STEPS_TO_SHOW)
        leg.wait_for(lambda: _RETRYING in leg.output[before:] or leg.has_ended, "a warning", 60)
    leg.wait_until_held()
    require(cause in leg.output[before:], f"the warning does not say {cause!r}")


def _outlast(trouble: Trouble, run: Subject) -> int:
    """Keep it up until the run ends. Returns the step at which it began."""
    leg, step = run.held()
    before, began = len(leg.output), time.monotonic()
    with trouble(run, leg) as cause:
        leg.release(step + STEPS_TO_SHOW)
        statuses = leg.wait_until_ended()
    require(set(statuses) == {1}, f"the run ended with {statuses}, not 1")
    require(time.monotonic() - began >= RETRY_SECONDS, "the run gave up before run.retry_seconds")
    errors = leg.output[before:].partition("xbench: error:")[2]
    require(cause in errors, f"the error does not say {cause!r}")
    return step


def lasting_full_disk(run: Subject) -> None:
    _outlast(_full_disk, run)
    require(run.checkpoints(), "no checkpoint is left")


def lasting_outage(split: str, run: Subject) -> None:
    step = _outlast(partial(_vanished, split), run)
    saved = run.last_saved()
    require(step <= saved == run.last_logged(), f"step {run.last_logged()} was logged, but step {saved} saved")
    require(split in run.legs[-1].output.partition("xbench: error:")[2], "the error does not name the data")
    if split == "val":
        require(run.last_logged("evals.jsonl") < saved, f"step {saved} was scored without its images")


def unreadable_checkpoint(run: Subject) -> None:
    if not run.legs or not run.legs[-1].has_ended:
        run.held()[0].wait_for(run.checkpoints, "a checkpoint")
        run.kill()

    def contents() -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in (*run.checkpoints(), *run.dir.glob("*.jsonl"))}

    before, newest = contents(), run.checkpoints()[-1]
    number, status = run.draws.choice([(errno.EIO, 1), (errno.EACCES, 2)])
    leg = run.start("run.retry_seconds=0.2", unreadable=Unreadable(str(newest), number))
    statuses = leg.wait_until_ended()
    require(set(statuses) == {status}, f"the run ended with {statuses}, not {status}")
    error = leg.output.partition("xbench: error:")[2]
    require(newest.name in error and os.strerror(number) in error, "the error does not name the file and the cause")
    require(contents() == before, "a checkpoint or a log was changed")


FAULTS: dict[str, Callable[[Subject], None]] = {
    "SIGKILL": sigkill,
    "SIGKILL in a save": sigkill_in_a_save,
    "SIGTERM": partial(stop_signal, signal.SIGTERM),
    "SIGHUP": partial(stop_signal, signal.SIGHUP),
    "closed stdout": closed_stdout,
    "dead rank": dead_rank,
    "dead worker": dead_worker,
    "full disk, brief": partial(brief, _full_disk),
    "full disk, lasting": lasting_full_disk,
    "training data away, brief": partial(brief, partial(_vanished, "train")),
    "training data away, lasting": partial(lasting_outage, "train"),
    "validation data away, brief": partial(brief, partial(_vanished, "val")),
    "validation data away, lasting": partial(lasting_outage, "val"),
    "unreadable checkpoint": unreadable_checkpoint,
}
