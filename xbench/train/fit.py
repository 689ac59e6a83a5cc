"""A whole run: start or resume it, train, and leave its directory in order."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from xbench.config import Config, override
from xbench.data import TrainLoader
from xbench.device import open_backend
from xbench.rundir import Run
from xbench.rundir.claim import Claim, check_same_model, claim, own_model_name
from xbench.rundir.writer import RunWriter
from xbench.train.evaluator import Evaluator, describe_scores
from xbench.train.interrupt import stop_requests
from xbench.train.journal import Journal
from xbench.train.loop import Loop
from xbench.train.prepare import (
    OwnModel,
    Splits,
    check_ranks_agree,
    checked,
    make_step,
    open_splits,
    plan_run,
    share_weights,
)
from xbench.train.progress import Display
from xbench.train.schedule import Schedule
from xbench.train.stepper import Stepper


@dataclass(frozen=True)
class Result:
    dir: Path
    status: str  # finished, stopped (by train.stop_at_step) or interrupted
    last_eval: dict[str, Any] | None  # a line of evals.jsonl
    signal: int = 0  # that asked it to stop, even if the run was ending anyway


def fit(
    config: Config, *, model: OwnModel | None = None, train_set: Any = None, val_set: Any = None, quiet: bool = False
) -> Result:
    """Train `config`, or resume the run in its `run.dir`.

    `model` replaces `model.*`. A function that builds a module gets keyed initial weights; a module
    starts from the weights it has, and holds the trained ones afterwards. `train_set` and `val_set`
    replace `data.root`: map-style data sets of (image, label).
    """
    if model is not None and config.device.channels_last is None:
        config = override(config, {"device.channels_last": False})  # it would break the common `x.view(len(x), -1)`
    config = checked(config)
    with open_backend(config) as backend, ExitStack() as held:
        world, display = backend.world, Display(silent=quiet or not backend.world.is_main)
        splits = open_splits(config, train_set, val_set)
        check_ranks_agree(config, splits, backend)
        found = world.from_main(lambda: claim(config, splits.describe(), held, display.say))
        if found.finished:
            own = None if model is None else plan_run(config, backend.hardware, splits.train, model)[1].module
            world.from_main(lambda: check_same_model(found, own))
            result = world.from_main(lambda: _already_finished(found.dir, display))
        else:
            plan, keyed = plan_run(config, backend.hardware, splits.train, model, load=found.checkpoint is None)
            own = None if model is None else keyed.module
            world.from_main(lambda: check_same_model(found, own))
            facts = {
                "initial_weights_hash": share_weights(keyed.module, world),
                "own_model": own_model_name(own),
                "data": splits.describe(),
            }
            step = make_step(plan, keyed, splits, backend)
            display.say(f"{step.plan}\n{'run':<10} {found.dir}")
            result = _train_leg(step, splits, found, facts, display)
        if isinstance(model, nn.Module):
            model.load_state_dict(world.from_main(lambda: Run.open(found.dir).weights()))
        return result


def _already_finished(folder: Path, display: Display) -> Result:
    last = Run.open(folder).evals[-1:]
    scores = "".join(f": {describe_scores(line)}" for line in last)
    display.say(f"{folder} is already finished{scores}")
    return Result(folder, "finished", last[0] if last else None)


def _train_leg(step: Stepper, splits: Splits, found: Claim, facts: dict[str, Any], display: Display) -> Result:
    plan, config, backend = step.plan, step.config, step.backend
    assert plan.total_steps and plan.steps_per_epoch
    start = found.checkpoint.step if found.checkpoint else 0
    steps = range(start, max(start, min(plan.total_steps, config.train.stop_at_step or plan.total_steps)))
    if found.checkpoint:
        _announce_resume(found, plan.hardware.precision, display)

    writer = RunWriter(found, plan, facts, backend.details()) if backend.world.is_main else None
    slots, workers, pinned = plan.cut.slots(backend.world.rank), backend.hardware.workers, backend.pin_memory
    status = "failed"
    with ExitStack() as until_saved:
        try:
            with (
                TrainLoader(config, splits.train, steps, slots, workers=workers, pin_memory=pinned) as batches,
                display.steps(steps),
            ):
                evaluator = Evaluator(config, splits.val, plan.cut.rows, backend, replay=plan.replay is not None)
                journal = Journal(plan, backend, writer, display)
                loop = Loop(step, Schedule(config, plan.steps_per_epoch), evaluator, journal, writer, display)
                if found.checkpoint:
                    loop.restore(found.checkpoint)
                    found.checkpoint.tensors.clear()
                request = until_saved.enter_context(stop_requests())
                interrupted = loop.run(batches, steps.stop, request)
            status = "interrupted" if interrupted else "finished" if steps.stop == plan.total_steps else "stopped"
        finally:
            if writer:
                writer.close(status)
        # This also waits for the last save, since a launcher ends every process once one exits.
        (signal,) = backend.world.maximum(request.signal)
    resume = "" if status == "finished" else f"; add run.dir={found.dir} to the command to resume"
    display.say(f"{status}: saved in {found.dir}{resume}")
    return Result(found.dir, status, loop.last_eval, signal)


def _announce_resume(found: Claim, precision: str, display: Display) -> None:
    assert found.manifest and found.checkpoint
    display.say(f"resuming after step {found.checkpoint.step}")
    if (before := found.manifest["legs"][-1]["plan"]["precision"]) != precision:
        display.say(f"warning: the precision changes from {before} to {precision}")
