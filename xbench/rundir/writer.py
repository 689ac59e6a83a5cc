"""Writing a run's manifest, config and logs, so that a crash at any moment leaves a directory that resumes."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from xbench.config import dump_config
from xbench.config.plan import Plan
from xbench.config.schema import Config, flatten
from xbench.errors import RunError
from xbench.files import write_atomically
from xbench.metrics import Metric, without_nan
from xbench.rundir import run
from xbench.rundir.claim import Claim
from xbench.rundir.environment import describe_environment
from xbench.rundir.identity import recipe_hash
from xbench.rundir.manifest import FORMAT_VERSION, Facts, Leg, Manifest, PartRecord, TimmModel

_LOGS = (run.STEPS, run.EVALS, run.TIMING, run.UNREADABLE)


def new_leg(start: int, plan: Plan, device: dict[str, Any], parts: Mapping[str, PartRecord]) -> Leg:
    leg = {
        "start_step": start,
        "end_step": start,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": 0.0,
        **describe_environment(),
        "device": device,
        "plan": plan.summary(),
        "execution": flatten(plan.config, "execution"),
        "parts": dict(parts),
    }
    return cast(Leg, leg)


class RunWriter:
    """One leg of a run. Only rank 0 has one."""

    def __init__(
        self,
        claim: Claim,
        config: Config,
        leg: Leg,
        facts: Facts,
        metrics: Sequence[Metric],
        timm_model: TimmModel | None,
    ) -> None:
        self.dir, self.leg, start = claim.dir, leg, leg["start_step"]
        earlier = claim.manifest if claim.manifest and start else {"recipe_hash": recipe_hash(config), **facts}
        current = {
            "format_version": FORMAT_VERSION,
            "status": "running",
            "metrics": list(map(asdict, metrics)),
            "timm_model": timm_model,
            "legs": [*(claim.manifest["legs"] if claim.manifest else []), leg],
        }
        self.manifest = cast(Manifest, {"format_version": FORMAT_VERSION, **earlier, **current})
        self._clock = time.monotonic()
        with self.disk_errors():
            self._write_manifest()
            write_atomically(self.dir / run.CONFIG, dump_config(_portable(config)).encode())
            evaluated = claim.checkpoint.evaluated_step if claim.checkpoint else 0
            for name in _LOGS:
                _rewind(self.dir / name, evaluated if name == run.EVALS else start)
            (self.dir / run.STEPS).touch()
            (self.dir / run.EVALS).touch()

    def log(self, name: str, lines: Sequence[run.Line]) -> None:
        with self.disk_errors(), (self.dir / name).open("ab") as file:
            file.write(_encode(lines))

    def sync_logs(self) -> None:
        for name in _LOGS:
            with suppress(FileNotFoundError), (self.dir / name).open("rb") as file:
                os.fsync(file.fileno())

    def record_save(self, step: int, best_step: int | None) -> None:
        self.leg["end_step"], self.manifest["best_step"] = step, best_step
        self._write_manifest()

    def close(self, status: str) -> None:
        self.manifest["status"] = status
        with suppress(OSError) if status == "failed" else self.disk_errors():  # keep the first error
            self._write_manifest()

    def _write_manifest(self) -> None:
        self.leg["seconds"] = round(time.monotonic() - self._clock, 2)
        write_atomically(self.dir / run.MANIFEST, json.dumps(self.manifest, indent=1).encode() + b"\n")

    @contextmanager
    def disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"cannot write to {self.dir}: {error.strerror or error}. The earlier checkpoints are intact; "
                f"make room, then run the same command with run.dir={self.dir} to go on"
            ) from error


def _encode(lines: Sequence[run.Line]) -> bytes:
    return "".join(json.dumps(without_nan(line)) + "\n" for line in lines).encode()


def _rewind(path: Path, step: int) -> None:
    """Cut a log after `step`: the rest is about to be computed again, and a crash may have garbled it."""
    if not path.exists():
        return
    kept = position = 0
    with path.open("r+b") as file:
        for line in file:
            position += len(line)
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] > step or not line.endswith(b"\n"):
                    break
                kept = position
        file.truncate(kept)


def _portable(config: Config) -> Config:
    """So that `--config` on the stored file repeats the run, in a new directory, and finds the data from anywhere."""
    data = replace(config.data, root=_absolute(config.data.root), class_map=_absolute(config.data.class_map))
    return replace(config, data=data, run=replace(config.run, dir=None, accept_changed_parts=False))


def _absolute(path: str | None) -> str | None:
    return str(Path(path).absolute()) if path and path != "demo" and Path(path).exists() else path
