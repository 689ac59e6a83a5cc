"""What differs between two configs or runs, most likely cause first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from xbench.compare.causes import impact_of
from xbench.compare.drift import Drift, drift
from xbench.compare.effective import effective
from xbench.compare.side import Comparable, Side, devices_of, side_of
from xbench.config.batching import steps_per_epoch
from xbench.config.scaling import scale, short
from xbench.config.schema import SETTINGS, flatten
from xbench.config.switches import bf16_switch

CATEGORIES = {
    "recipe": "Recipe: these change the result",
    "precision": "Precision: this changes the rounding",
    "environment": "Environment: these should change only rounding",
    "execution": "Execution: harmless",
}

_IMAGE_LIBRARIES = ("pillow", "xbench")


@dataclass(frozen=True)
class Finding:
    category: str
    title: str
    a: str
    b: str
    why: str
    weight: float = 0.0


@dataclass(frozen=True)
class Diff:
    agree: bool
    verdict: str
    findings: list[Finding]  # by weight
    drift: Drift | None
    derived: dict[str, list[str]]  # for both sides, whether they differ or not


def diff(first: Comparable | Side, second: Comparable | Side) -> Diff:
    a, b = side_of(first), side_of(second)
    findings = [*_recipe(a, b), *_inputs(a, b), *_precision(a, b), *_environment(a, b), *_execution(a, b)]
    findings.sort(key=lambda finding: -finding.weight)
    parted = drift(a, b)
    causes = [finding for finding in findings if finding.category in ("recipe", "precision")]
    agree = not causes and not (parted and parted.cause)
    ours, theirs = _derived(a, b), _derived(b, a)
    derived = {name: [ours[name], theirs[name]] for name in ours if name in theirs}
    return Diff(agree, _verdict(findings, causes, parted), findings, parted, derived)


def _verdict(findings: list[Finding], causes: list[Finding], parted: Drift | None) -> str:
    if causes:
        return f"They differ. Most likely to matter: {causes[0].title}, {causes[0].a} against {causes[0].b}."
    suspects = ", ".join(finding.title for finding in findings if finding.category == "environment")
    if parted and parted.cause:
        hint = "`xbench parity` names the module." if parted.cause == "arithmetic" else ""
        suspicion = f"Suspect: {suspects}." if suspects else ""
        return f"They have one recipe, yet differ in the {parted.cause}. {suspicion} {hint}".replace("  ", " ").strip()
    return "They agree." + (f" The environment differs: {suspects}." if suspects else "")


def _text(value: Any) -> str:
    return short(value) if isinstance(value, float) else "unset" if value is None else str(value)


def _same(x: Any, y: Any) -> bool:
    if isinstance(x, list) and isinstance(y, list):
        return len(x) == len(y) and all(map(_same, x, y))
    return math.isclose(x, y, rel_tol=1e-12) if isinstance(x, float) and isinstance(y, float) else x == y


def _steps_per_epoch(side: Side, other: Side) -> int | None:
    """A config that has not run is taken to be for the other side's data."""
    data = side.data or other.data
    return steps_per_epoch(data["train"]["images"], side.config.train.global_batch) if data else None


def _derived(side: Side, other: Side) -> dict[str, str]:
    train, per_epoch = side.config.train, _steps_per_epoch(side, other)
    values = {"peak LR": scale(side.config).arithmetic["lr"], "global batch": f"{train.global_batch:,}"}
    if per_epoch:
        values["steps"] = f"{per_epoch * train.epochs:,}"
        values["images seen"] = f"{per_epoch * train.epochs * train.global_batch:,}"
    else:
        values["steps"] = f"{train.epochs} x images // {train.global_batch}"
        values["images seen"] = f"{train.epochs} x images"
    if side.legs:
        values["steps done"] = f"{len(side.steps):,}"
    if side.last_eval:
        values["last top-1"] = f"{side.last_eval['top1']:.2f} at step {side.last_eval['step']:,}"
    return values


def _recipe(a: Side, b: Side) -> Iterator[Finding]:
    raw_a, raw_b = flatten(a.config, "recipe"), flatten(b.config, "recipe")
    grouping_differs = any(raw_a[key] != raw_b[key] for key in ("model.bn_group", "train.global_batch"))
    batch_norm = grouping_differs and a.has_batch_norm and b.has_batch_norm
    x, y = (
        effective(side.config, batch_norm=batch_norm, steps_per_epoch=_steps_per_epoch(side, other))
        for side, other in ((a, b), (b, a))
    )
    for values, data in ((x, a.data or b.data), (y, b.data or a.data)):
        if data:
            values["model.num_classes"] = values["model.num_classes"] or len(data["classes"])
    # A key that acts on one side only is worth a line if it was also written differently.
    one_sided = [key for key in raw_a if (key in x) != (key in y) and raw_a[key] != raw_b[key]]
    changed = [key for key in x if key in y and not _same(x[key], y[key])] + one_sided
    for key in changed:
        if key == "peak LR":
            yield _peak_lr(a, b, x[key], y[key])
        else:
            weight, why, title = impact_of(key)
            yield Finding("recipe", title, _text(x.get(key, "unused")), _text(y.get(key, "unused")), why, weight)
    explained = {"peak LR": "optim.lr", "warm-up": "schedule.warmup_"}
    for key in raw_a:
        spoken_for = key in changed or any(name in changed and key.startswith(p) for name, p in explained.items())
        if raw_a[key] != raw_b[key] and not spoken_for:
            yield Finding("execution", key, _text(raw_a[key]), _text(raw_b[key]), "has no effect of its own here")


def _peak_lr(a: Side, b: Side, x: float, y: float) -> Finding:
    ratio = max(x, y) / min(x, y)
    sums = " and ".join(f"{name} has {scale(side.config).arithmetic['lr']}" for name, side in (("A", a), ("B", b)))
    why = f"{'A' if x > y else 'B'}'s is {ratio:.3g}x the other's: {sums}"
    weight = min(92.0, 30 + 60 * math.log2(ratio))
    return Finding("recipe", f"peak LR ({ratio:.3g}x)", short(x), short(y), why, weight)


def _inputs(a: Side, b: Side) -> Iterator[Finding]:
    if not (a.data and b.data):
        return
    for split, name, weight in (("train", "training", 86), ("val", "evaluation", 84)):
        if a.data[split] != b.data[split]:
            x, y = (f"{data[split]['images']:,} images, {data[split]['fingerprint'][:8]}" for data in (a.data, b.data))
            yield Finding("recipe", f"{name} data", x, y, "images, labels or classes were changed", weight)
    if a.own_model != b.own_model:
        yield Finding("recipe", "own model", _text(a.own_model), _text(b.own_model), "another architecture", 100)
    explained = (a.config.seed, a.own_model, a.data["classes"]) != (b.config.seed, b.own_model, b.data["classes"])
    models = (replace(side.config.model, drop=0.0, drop_path=0.0, bn_group=None) for side in (a, b))
    if a.initial_weights != b.initial_weights and not explained and next(models) == next(models):
        x, y = (str(side.initial_weights)[:8] for side in (a, b))
        yield Finding("recipe", "initial weights", x, y, "another file, image size or timm release is behind them", 64)


def _precision(a: Side, b: Side) -> Iterator[Finding]:
    x, y = (" then ".join(side.planned("precision")) or side.config.device.precision for side in (a, b))
    if x == y or (a.config.device.precision == b.config.device.precision and bool(a.legs) != bool(b.legs)):
        return
    weight, why = 30.0, "mixed precision usually leaves accuracy within seed noise"
    if ("pure_bf16" in x) != ("pure_bf16" in y):
        weight, why = 93.0, "in pure bf16, small updates round away, which caps accuracy"
        for name, side in (("A", a), ("B", b)):
            switches = {switch for leg in side.legs if (switch := bf16_switch(leg["environment"]))}
            why += f"; {name} had {' and '.join(sorted(switches))} set" if switches else ""
    yield Finding("precision", "precision", x, y, why, weight)


def _over_legs(side: Side, section: str) -> dict[str, str]:
    keys = dict.fromkeys(key for leg in side.legs for key in leg[section])
    return {key: " then ".join(dict.fromkeys(_text(leg[section].get(key)) for leg in side.legs)) for key in keys}


def _environment(a: Side, b: Side) -> Iterator[Finding]:
    if not (a.legs and b.legs):
        return
    x, y = _over_legs(a, "versions"), _over_legs(b, "versions")
    for name in x:
        if name in y and x[name] != y[name]:
            why = (
                "a release can change how images decode" if name in _IMAGE_LIBRARIES else "a release can change kernels"
            )
            why = "a release can change a model or an optimiser" if name == "timm" else why
            yield Finding("environment", f"{name} version", x[name], y[name], why, 8)
    x, y = _over_legs(a, "environment"), _over_legs(b, "environment")
    same_backend = a.planned("backend") == b.planned("backend")
    for name in dict.fromkeys([*x, *y]):
        if x.get(name) != y.get(name):
            launchers = name in ("OMP_NUM_THREADS", "CPU_NUM_DEVICES", "PJRT_DEVICE")
            harmless = launchers or (name == "XLA_FLAGS" and not same_backend)
            category, why = ("execution", "set by the launcher") if harmless else ("environment", "it steers kernels")
            yield Finding(category, name, x.get(name, "unset"), y.get(name, "unset"), why, 0 if harmless else 7)
    x, y = ({**_over_legs(side, "host"), **_over_legs(side, "device")} for side in (a, b))
    for name in ("cpu", "cpu_capability", "driver", "cuda", "cudnn", "nccl"):
        if name in x and name in y and x[name] != y[name]:
            yield Finding("environment", name, x[name], y[name], "other kernels add in another order", 5)


def _execution(a: Side, b: Side) -> Iterator[Finding]:
    x, y = (_devices(side) for side in (a, b))
    if x and y and x != y:
        why = "harmless: batches, masks and LR do not depend on the devices"
        if a.imported_devices or b.imported_devices:
            shared = [
                text
                for text, differs in (
                    ("how many samples share a mixup draw", _mix_group(a) != _mix_group(b)),
                    ("BatchNorm's batch", a.config.model.bn_group != b.config.model.bn_group and a.has_batch_norm),
                    ("the global batch", a.config.train.global_batch != b.config.train.global_batch),
                )
                if differs
            ]
            why = "harmless" + (f", but for {' and '.join(shared)}" if shared else "")
        yield Finding("execution", "devices", x, y, why, 2)
    raw_a, raw_b = flatten(a.config, "execution"), flatten(b.config, "execution")
    for key in raw_a:
        if raw_a[key] != raw_b[key] and key != "run.own_parts":  # the parts have findings of their own
            why = SETTINGS[key].caveat or "changes no input"
            if SETTINGS[key].locates_data and not (a.data and b.data):
                why = "harmless if they hold the same, which only runs can show"
            yield Finding("execution", key, _text(raw_a[key]), _text(raw_b[key]), why)


def _mix_group(side: Side) -> int | None:
    augment = side.config.augment
    return augment.mix_group if augment.mixup or augment.cutmix else None


def _devices(side: Side) -> str:
    layouts = dict.fromkeys(map(devices_of, side.legs))
    return " then ".join(layouts) or str(side.imported_devices or "")
