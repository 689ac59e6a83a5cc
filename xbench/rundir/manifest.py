"""The entries of manifest.json, checking them, and bringing an older one up to date."""

from dataclasses import asdict
from typing import Any, Literal, NotRequired, TypedDict, cast

from xbench.metrics import LOSS, accuracy_metrics
from xbench.rundir.shapes import misfit

FORMAT_VERSION = 2
_TIES = ("recipe_checksum", "run_hash", "run_hash_after_step")  # a manifest has all of these, or none

Status = Literal["running", "stopped", "interrupted", "failed", "finished"]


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


class LogMark(TypedDict):
    """A log's length at a save, and the checksum of that much of it."""

    bytes: int
    checksum: str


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


class SourceWeights(TypedDict, total=False):
    """The content of the weights that a config names by their place. None if it names none, or that is unknown."""

    teacher_weights_hash: str | None
    starting_weights_hash: str | None  # of `model.checkpoint`


class Facts(SourceWeights):
    """What the first leg records, and no later one changes."""

    initial_weights_hash: str
    own_model: str | None
    data: DataRecord


class Manifest(Facts):
    format_version: int
    recipe_hash: str
    status: Status
    metrics: list[dict[str, Any]]  # the fields of each `Metric`
    timm_model: TimmModel | None
    legs: list[Leg]
    best_step: NotRequired[int | None]
    recipe_checksum: NotRequired[str]  # ties config.yaml to the run
    run_hash: NotRequired[str]  # ties checkpoints and weights to the run
    run_hash_after_step: NotRequired[int]  # files up to this step may be of format 1, which lacks the hash
    logs: NotRequired[dict[str, LogMark]]  # at the last save
    altered_logs: NotRequired[list[str]]  # those that a resume found altered


class _PlanEntries(TypedDict):
    """What every release has stored of `Plan.summary`."""

    backend: str
    device_name: str
    devices: int
    processes: int
    precision: str
    exact: bool
    global_batch: int
    micro_batch: int
    accumulation: int
    bn_group: int | None
    parameters: int
    steps_per_epoch: int
    total_steps: int
    peak_lr: float
    arithmetic: dict[str, str]
    notes: list[str]
    layout_notes: list[str]
    best_by: str


class _HostEntries(TypedDict):
    system: str
    cpu: str
    cores: int | None


class _LegEntries(TypedDict):
    plan: _PlanEntries
    host: _HostEntries


class _MetricEntries(TypedDict):
    name: str
    higher_is_better: bool | None
    title: str
    percent: bool


class _InnerEntries(TypedDict):
    """What readers rely on inside the entries that `Manifest` leaves open."""

    legs: list[_LegEntries]
    metrics: list[_MetricEntries]


def flaw_in(manifest: Manifest) -> str | None:
    """The first entry that is missing or of a wrong type."""
    empty = [f"{key} is empty" for key, value in manifest.items() if key in ("legs", "metrics") and not value]
    is_tied = any(key in manifest for key in _TIES)
    untied = [f"it lacks {key}" for key in _TIES if is_tied and key not in manifest]
    return misfit(manifest, Manifest) or misfit(manifest, _InnerEntries) or next(iter(empty + untied), None)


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
