"""What must stay the same for two legs, or two processes, to be one run."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from xbench.config.schema import Config, flatten


def recipe_hash(config: Config) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(flatten(config, "recipe"), sort_keys=True).encode())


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
