"""Which images of `data.root` an evaluation outside a run scores."""

from contextlib import suppress
from copy import copy
from dataclasses import replace

from xbench.config.paths import expand_home
from xbench.config.schema import Config
from xbench.config.stored import run_holding
from xbench.data import Source
from xbench.data.sources.root import BY_FOLDERS
from xbench.data.sources.splits import MissingSplit
from xbench.errors import UserError
from xbench.rundir import Run
from xbench.tasks import Task
from xbench.train.splits import open_root


def open_for_evaluation(config: Config, task: Task | None) -> Source:
    """The validation split, or all of a root that has none. A run's hold-out is a part of its own data only."""
    source = open_root(config, task, "val", unsplit_is_val=True)
    home = run_holding(expand_home(config.model.checkpoint)) if config.model.checkpoint else None
    if home is None or not (source.is_held_out or config.data.labels):
        return source
    run = Run.open(home)
    if _is_same_place(config.data.root, run.config.data.root) and config.data.labels == run.config.data.labels:
        return source
    is_the_runs = len(source) == run.manifest["data"]["val"]["images"] and _has_fingerprint_in(source, run)
    if source.is_held_out and not is_the_runs:
        with suppress(MissingSplit):
            whole = replace(config, data=replace(config.data, val_fraction=None))
            source = open_root(whole, task, "val", unsplit_is_val=True)
            source.notes += ("these images are not the run's own, so none is taken to have been trained on",)
    if (
        config.data.labels not in (None, BY_FOLDERS)
        and config.data.labels == run.config.data.labels
        and not is_the_runs
    ):
        source.notes += ("warning: data.root is new, but data.labels is still the run's; data.labels=null drops it",)
    return source


def _is_same_place(one: str | None, other: str | None) -> bool:
    return one == other or bool(one and other and expand_home(one).resolve() == expand_home(other).resolve())


def _has_fingerprint_in(source: Source, run: Run) -> bool:
    in_the_runs_order = copy(source)
    try:
        in_the_runs_order.use_classes(run.classes)
    except UserError:
        return False
    return in_the_runs_order.fingerprint == run.manifest["data"]["val"]["fingerprint"]
