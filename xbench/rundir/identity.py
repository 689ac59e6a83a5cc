"""What must be the same for two legs or two processes to be one run, and for two runs to be one experiment."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import xxhash

from xbench.config.schema import SETTINGS, Config, flatten
from xbench.rundir.manifest import DataRecord, Facts, Leg, PartRecord, SourceWeights

_LOCAL_MODEL = "local-dir:"
_MOST_GUESSED_INTS = 4  # some 10,000 hashes


def recipe_hash(config: Config) -> str:
    return _hash(_without_added_defaults(flatten(config, "recipe")))


def possible_recipe_hashes(config: Config) -> Iterator[str]:
    """What `recipe_hash` may have been before `config` was stored: a script's 0 is hashed as 0, but stored as 0.0."""
    recipe = _without_added_defaults(flatten(config, "recipe"))
    as_ints = {key: _with_ints(value) for key, value in recipe.items() if repr(_with_ints(value)) != repr(value)}
    for count in range(_MOST_GUESSED_INTS + 1):
        for changes in combinations(as_ints.items(), count):
            yield _hash(recipe | dict(changes))


def _with_ints(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_ints, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def recipe_checksum(config: Config) -> str:
    """Like `recipe_hash`, but the same for every config that may resume the run, and for its stored copy."""
    recipe = _recipe(config, {"teacher_weights_hash": "any", "starting_weights_hash": "any"})
    return _hash(json.loads(json.dumps(_without_added_defaults(recipe)), parse_int=float))  # 1 may be stored as 1.0


def run_hash(config: Config, facts: Facts, first_leg: Leg) -> str:
    """What a run's files name it by. It holds nothing random, so equal runs still have equal checksums."""
    return _hash([recipe_checksum(config), facts, first_leg["parts"], first_leg["plan"]["precision"]])


def identity(
    config: Config, data: DataRecord, parts: Mapping[str, str], weights: SourceWeights | None = None
) -> dict[str, Any]:
    """The recipe's keys, the data, and the script's own parts as `describe_parts` gives them.

    `weights` is the run's manifest. Where that has a hash of the teacher or of `model.checkpoint`, the hash takes the
    place of the path.
    """
    splits = {"train": data["train"], "val": data["val"]}
    return {
        **_recipe(config, weights or {}),
        **{f"the {name} images": f"{s['images']} with fingerprint {s['fingerprint']}" for name, s in splits.items()},
        "the number of classes": len(data["classes"]),
        **{f"the {part}": description for part, description in parts.items()},
    }


def teacher_location(config: Config) -> str:
    """The setting that says where the teacher's weights are."""
    key = "teacher_checkpoint" if config.distill.teacher_checkpoint else "teacher"
    return f"distill.{key}={getattr(config.distill, key)}"


def _recipe(config: Config, weights: SourceWeights) -> dict[str, Any]:
    recipe = flatten(config, "recipe")
    if config.distill.kind != "none" and (teacher := weights.get("teacher_weights_hash")):
        recipe |= {"distill.teacher_checkpoint": None, "the teacher's weights": teacher}
        if str(config.distill.teacher).startswith(_LOCAL_MODEL):
            recipe["distill.teacher"] = _LOCAL_MODEL
    if config.model.checkpoint and (start := weights.get("starting_weights_hash")):
        recipe["model.checkpoint"] = f"weights with hash {start}"
    return recipe


def _without_added_defaults(recipe: dict[str, Any]) -> dict[str, Any]:
    """A key that a later release added counts only when it is set, so that a stored run keeps its hashes."""
    added = {key: default for key, default in flatten(Config()).items() if SETTINGS[key].added}
    return {key: value for key, value in recipe.items() if not (key in added and value == added[key])}


def _hash(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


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
