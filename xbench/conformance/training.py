"""Checks of whole runs, through `fit`."""

from xbench.conformance.problems import Problems, compare_numbers, compare_tensors, compare_values
from xbench.conformance.trial import STEPS, Trained, Trial

_LOSS_TOLERANCE = 1e-4
_NORM_TOLERANCE = 1e-3  # relative


def lockstep(trial: Trial) -> Problems:
    """A run has the CPU's batches, losses and gradient norms, in exact mode too."""
    yield from _compare_steps(trial.run, trial.cpu_run)
    if trial.exact:
        yield from (f"in exact mode, {problem}" for problem in _compare_steps(trial.repeatable_run, trial.cpu_run))


def evaluation(trial: Trial) -> Problems:
    """The trained model and its EMA score as on the CPU, and every image counts once."""
    got, expected = trial.run.evals[-1], trial.cpu_run.evals[-1]
    yield from compare_values("the count of evaluated images", got["count"], expected["count"])
    one_image = 100 / expected["count"]  # two logits may be as close as the rounding
    for prefix in ("", "ema_"):
        for score, tolerance in ((f"{prefix}loss", _LOSS_TOLERANCE), (f"{prefix}top1", 1.5 * one_image)):
            yield from compare_numbers(f"the evaluation's {score}", got[score], expected[score], tolerance)


def micro_batches(trial: Trial) -> Problems:
    """Cutting each device's rows into uneven passes changes nothing."""
    yield from _compare_steps(trial.train("micro", {"train.micro_batch": 3}), trial.cpu_run)


def resume(trial: Trial) -> Problems:
    """A run that stops within an epoch and resumes ends with the bits of one that did not."""
    straight = trial.repeatable_run
    stopped = trial.train_repeatably("resumed", {"train.stop_at_step": 2})
    resumed = trial.train_repeatably("resumed", {})
    yield from compare_values(
        "the steps before and after resuming", (len(stopped.steps), len(resumed.steps)), (2, STEPS)
    )
    for got, expected in zip(resumed.steps, straight.steps, strict=False):
        yield from compare_values(f"step {expected['step']} of the resumed run", got, expected)
    yield from compare_values("the resumed run's evaluation", resumed.evals[-1], straight.evals[-1])
    for name, weight in straight.weights.items():
        yield from compare_tensors(f"the resumed run's {name}", resumed.weights[name], weight)


def _compare_steps(run: Trained, reference: Trained) -> Problems:
    yield from compare_values("the count of steps", len(run.steps), STEPS)
    for got, expected in zip(run.steps, reference.steps, strict=False):
        step, norm = f"step {expected['step']}", expected["grad_norm"]
        yield from compare_values(f"{step}'s batch hash", got["batch_hash"], expected["batch_hash"])
        yield from compare_numbers(f"{step}'s loss", got["loss"], expected["loss"], _LOSS_TOLERANCE)
        yield from compare_numbers(f"{step}'s gradient norm", got["grad_norm"], norm, _NORM_TOLERANCE * norm)
