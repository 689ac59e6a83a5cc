"""A run begun with an earlier `finetune` goes on without the recipe keys that `finetune` has gained since."""

from pathlib import Path
from typing import Any

from xbench.config import Config, load_config, override
from xbench.config.load import RECIPES
from xbench.config.paths import expand_home
from xbench.config.schema import SETTINGS
from xbench.config.stored import BY_FOLDERS, MANIFEST, has_metadata, is_run
from xbench.rundir import Run
from xbench.rundir.claim import restart_folder
from xbench.rundir.disk import read_patiently

_GAINED = ("data.val_fraction", "data.max_side")
_CAME_WITH_THEM = "data.labels"  # each leg lists the execution keys that its release had


def changes_to_resume(config: Config) -> dict[str, Any]:
    """The overrides with which the command that began such a run still means that run; none for any other run."""
    if not (config.run.dir or restart_folder(config)):
        return {}
    finetune = load_config(RECIPES / "finetune.yaml")
    changes: dict[str, Any] = {
        key: None for key in _GAINED if SETTINGS[key].value(config) == SETTINGS[key].value(finetune)
    }
    folder = expand_home(config.run.dir, "run.dir") if config.run.dir else restart_folder(override(config, changes))
    if folder is None or not is_run(folder):
        return {}
    read_patiently(folder / MANIFEST, Path.read_bytes, config.run.retry_seconds)
    run = Run.open(folder)
    if _CAME_WITH_THEM in run.legs[0]["execution"]:
        return {}
    if config.data.labels is None and has_metadata(config.data.root):
        changes["data.labels"] = BY_FOLDERS
    return changes


def as_overrides(changes: dict[str, Any]) -> list[str]:
    return [f"{key}={value or 'null'}" for key, value in changes.items()]
