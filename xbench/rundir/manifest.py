"""The entries of manifest.json, and bringing an older one up to date."""

from dataclasses import asdict
from typing import Any, NotRequired, TypedDict, cast

from xbench.metrics import LOSS, accuracy_metrics

FORMAT_VERSION = 2


class SplitRecord(TypedDict):
    images: int
    fingerprint: str


class DataRecord(TypedDict):
    classes: list[str]
    train: SplitRecord
    val: SplitRecord


class PartRecord(TypedDict):
    """A script's own model, loss, task or transform."""

    name: str
    fingerprint: str | None  # None: from format 1, which did not record it


class TimmModel(TypedDict):
    """How timm builds a script's own model, if it can."""

    name: str
    args: dict[str, Any]


class Leg(TypedDict):
    """One start of a run."""

    start_step: int
    end_step: int
    started: str
    seconds: float
    command: list[str]
    git_commit: str | None
    versions: dict[str, str]
    host: dict[str, Any]
    environment: dict[str, str]
    device: dict[str, Any]
    plan: dict[str, Any]
    execution: dict[str, Any]
    parts: dict[str, PartRecord]
    stopped_by: NotRequired[str]  # the observer that asked it to stop
    failed_observers: NotRequired[list[str]]


class Facts(TypedDict):
    """What the first leg records, and no later one changes."""

    initial_weights_hash: str
    own_model: str | None
    data: DataRecord


class Manifest(Facts):
    format_version: int
    recipe_hash: str
    status: str
    metrics: list[dict[str, Any]]  # the fields of each `Metric`
    timm_model: TimmModel | None
    legs: list[Leg]
    best_step: NotRequired[int | None]


def migrated(stored: dict[str, Any]) -> Manifest:
    return cast(Manifest, _from_version_1(stored) if stored["format_version"] == 1 else stored)


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """It knew only classification, and of a script's parts only the model's name."""
    own_model = old.get("own_model")
    parts = {"model": {"name": own_model, "fingerprint": None}} if own_model else {}
    legs = []
    for leg in old["legs"]:
        layout_notes = [note for note in leg["plan"]["notes"] if "will change with the layout" in note]
        legs.append({**leg, "parts": parts, "plan": {**leg["plan"], "layout_notes": layout_notes, "best_by": "top1"}})
    metrics = [asdict(metric) for metric in (*accuracy_metrics(len(old["data"]["classes"])), LOSS)]
    return {**old, "own_model": own_model, "metrics": metrics, "timm_model": None, "legs": legs}
