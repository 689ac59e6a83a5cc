"""Running the checks, and agreeing on their outcomes between the processes."""

import tempfile
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from xbench.conformance import arithmetic, description, training, transfers
from xbench.conformance.problems import Problems
from xbench.conformance.trial import Trial
from xbench.device import Backend, open_backend
from xbench.errors import UserError, XbenchError

Check = Callable[[Trial], Problems]

_SHOWN_PROBLEMS = 3


def _with_open_backend(check: Callable[[Backend], Problems]) -> Check:
    def opened(trial: Trial) -> Problems:
        with open_backend(trial.config) as backend:
            yield from check(backend)

    return opened


CHECKS: dict[str, Check] = {
    "description": _with_open_backend(description.description),
    "world": _with_open_backend(description.world),
    "send": _with_open_backend(transfers.send),
    "fetch_samples": _with_open_backend(transfers.fetch_samples),
    "fetch_copies": _with_open_backend(transfers.fetch_copies),
    "place": _with_open_backend(transfers.place),
    "lerp": _with_open_backend(arithmetic.lerp),
    "replicate": _with_open_backend(arithmetic.replicate),
    "gradient_sum": _with_open_backend(arithmetic.gradient_sum),
    "optimizer_step": _with_open_backend(arithmetic.optimizer_step),
    "lockstep": training.lockstep,
    "evaluation": training.evaluation,
    "micro_batches": training.micro_batches,
    "resume": training.resume,
}


@dataclass(frozen=True)
class Outcome:
    """What one check found, on any of the processes."""

    name: str
    problems: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        shown = list(self.problems[:_SHOWN_PROBLEMS])
        if hidden := len(self.problems) - len(shown):
            shown.append(f"and {hidden} more")
        details = [f"        {line}" for problem in shown for line in problem.splitlines()]
        return "\n".join([f"{'passed' if self.passed else 'FAILED'}  {self.name}", *details])


def check_backend(name: str, *, only: Collection[str] | None = None, quiet: bool = False) -> list[Outcome]:
    """Check a backend, in fp32, against plain torch and the CPU backend. A failed check does not stop the others.

    Under a launcher, every process must call this. For XLA, call it before the process's first backward pass;
    for CUDA, before its first matrix product.

    Args:
        name: A value of `device.backend`.
        only: The names of the checks to run. Unset: all.
        quiet: Do not print the outcomes.

    Returns:
        Each check's `name`, whether it `passed`, and its `problems`; the same on every process.

    Raises:
        UserError: The backend or a check is unknown, or the backend cannot start here.
    """
    if only is not None and (not only or set(only) - CHECKS.keys()):
        raise UserError(f"cannot run only {only!r}; list one or more of the checks {', '.join(CHECKS)}")
    with tempfile.TemporaryDirectory(prefix="xbench-conformance-") as folder:
        trial = Trial(name, Path(folder))
        chosen = [check for check in CHECKS if only is None or check in only]
        return _agree(trial, {check: _attempt(CHECKS[check], trial) for check in chosen}, quiet)


def _attempt(check: Check, trial: Trial) -> list[str]:
    problems = []
    try:
        for problem in check(trial):
            problems.append(problem)
    except XbenchError as error:
        problems.append(str(error))
    except Exception:  # the backend's author needs to see where
        problems.append(traceback.format_exc().strip())
    return problems


def _agree(trial: Trial, own: dict[str, list[str]], quiet: bool) -> list[Outcome]:
    """Pool the processes' problems, and print them in one piece, which gloo's chatter cannot break up."""
    with open_backend(trial.config) as backend:
        world = backend.world
        if world.size > 1:
            own = {check: [f"rank {world.rank}: {problem}" for problem in problems] for check, problems in own.items()}
        ranks = world.gather(own)
        if own not in ranks:  # the fault may be in `gather`
            ranks.append(own)
        outcomes = [Outcome(check, tuple(problem for rank in ranks for problem in rank[check])) for check in own]
        if world.is_main and not quiet:
            passed = sum(outcome.passed for outcome in outcomes)
            hardware = backend.hardware
            summary = f"{passed} of {len(outcomes)} passed on {hardware.devices} x {hardware.name} ({hardware.backend})"
            print("\n".join([*map(str, outcomes), summary]), flush=True)
        world.maximum(0)  # a launcher ends every process once one fails, perhaps before the report is out
    return outcomes
