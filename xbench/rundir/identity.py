"""What must be the same for two legs or two processes to be one run, and for two runs to be one experiment."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from xbench.config.schema import SETTINGS, Config, flatten
from xbench.rundir.manifest import DataRecord, Leg, PartRecord


def recipe_hash(config: Config) -> str:
    """A key that a later release added counts only when it is set, so that a stored run keeps its hash."""
    defaults = flatten(Config())
    recipe = {k: v for k, v in flatten(config, "recipe").items() if not (SETTINGS[k].added and v == defaults[k])}
    return xxhash.xxh3_64_hexdigest(json.dumps(recipe, sort_keys=True).encode())


def identity(config: Config, data: DataRecord, parts: Mapping[str, str]) -> dict[str, Any]:
    """The recipe's keys, the data, and the script's own parts as `describe_parts` gives them."""
    splits = {"train": data["train"], "val": data["val"]}
    return {
        **flatten(config, "recipe"),
        **{f"the {name} images": f"{s['images']} with fingerprint {s['fingerprint']}" for name, s in splits.items()},
        "the number of classes": len(data["classes"]),
        **{f"the {part}": description for part, description in parts.items()},
    }


def describe_parts(*records: Mapping[str, PartRecord]) -> dict[str, str]:
    """Each part's name and fingerprint. Given the records of several legs, it says what the part was in turn."""
    described = {}
    for part in dict.fromkeys(part for record in records for part in record):
        versions = [record.get(part) for record in records]
        known = [version for version in versions if version is None or version["fingerprint"]] or versions
        described[part] = " then ".join(dict.fromkeys(map(_describe, known)))
    return described


def trained_legs(legs: Sequence[Leg]) -> Sequence[Leg]:
    """A leg that saved nothing has left no trace in the run. If none has saved, the last stands for it."""
    return [leg for leg in legs if leg["end_step"] > leg["start_step"]] or legs[-1:]


def parts_of(legs: Sequence[Leg]) -> dict[str, str]:
    return describe_parts(*(leg["parts"] for leg in trained_legs(legs)))


def _describe(record: PartRecord | None) -> str:
    if record is None:
        return "the recipe's"
    return f"{record['name']} ({record['fingerprint']})" if record["fingerprint"] else record["name"]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """A line for each changed key; empty if there is none."""
    changed = (key for key in {**new, **old} if old.get(key) != new.get(key))
    return "".join(f"\n  {key}: {old.get(key)} -> {new.get(key)}" for key in changed)
