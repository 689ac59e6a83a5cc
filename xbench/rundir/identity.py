"""What must stay the same for two legs, or two processes, to be one run."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from xbench.config.schema import SETTINGS, Config, flatten


def recipe_hash(config: Config) -> str:
    """A key that a later release added counts only when it is set, so that a stored run keeps its hash."""
    defaults = flatten(Config())
    recipe = {k: v for k, v in flatten(config, "recipe").items() if not (SETTINGS[k].added and v == defaults[k])}
    return xxhash.xxh3_64_hexdigest(json.dumps(recipe, sort_keys=True).encode())


def identity(config: Config, data: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's keys, and a line for each split of the manifest's `data`."""
    splits = {
        f"the {split} images": f"{data[split]['images']} with fingerprint {data[split]['fingerprint']}"
        for split in ("train", "val")
    }
    return {**flatten(config, "recipe"), **splits, "the number of classes": len(data["classes"])}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """A line for each changed key; empty if there is none."""
    changed = (key for key in {**new, **old} if old.get(key) != new.get(key))
    return "".join(f"\n  {key}: {old.get(key)} -> {new.get(key)}" for key in changed)
