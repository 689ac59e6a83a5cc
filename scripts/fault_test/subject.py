"""The run that is struck: a tiny model on a small folder of images, started again whenever it has ended."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from scripts.fault_test.leg import Layout, Leg, require
from scripts.fault_test.rank import Unreadable

STEPS_PER_EPOCH = 6
STEPS_BETWEEN_EVALUATIONS = 2 * STEPS_PER_EPOCH
RETRY_SECONDS = 3
#: A fault shows within this many steps: the next evaluation, and the batches that were read ahead.
STEPS_TO_SHOW = STEPS_BETWEEN_EVALUATIONS + 4

_BATCH = 8
_MOST_STEPS_BETWEEN_FAULTS = 7
_SETTINGS = [
    "device.threads=1",
    "data.image_size=14",
    "data.workers=0",
    "model.args={depth: 1, embed_dim: 16, num_heads: 2}",
    "model.drop=0.1",
    f"train.global_batch={_BATCH}",
    "train.eval_every=2",
    "train.ema_decay=0.99",
    "run.checkpoint_steps=5",
    "run.log_every=3",  # so that some steps are waiting to be logged when a fault strikes
    f"run.retry_seconds={RETRY_SECONDS}",
]


def write_images(root: Path) -> None:
    noise = np.random.default_rng(0)
    for split, images in (("train", STEPS_PER_EPOCH * _BATCH), ("val", 15)):
        for index in range(images):
            path = root / split / f"class-{index % 3}" / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(noise.integers(0, 256, (20, 24, 3), dtype=np.uint8)).save(path)


def settings_for(faults: int, scratch: Path, overrides: Sequence[str] = ()) -> list[str]:
    """For a run that is long enough to meet that many faults."""
    epochs = faults * (_MOST_STEPS_BETWEEN_FAULTS + STEPS_TO_SHOW) // STEPS_PER_EPOCH + 2
    places = [f"data.root={scratch / 'images'}", f"data.cache_dir={scratch / 'cache'}"]
    return [*_SETTINGS, f"train.epochs={epochs}", *places, *overrides]


class Subject:
    def __init__(self, folder: Path, images: Path, layout: Layout, settings: list[str], draws: random.Random) -> None:
        self.dir, self.images, self.layout, self.draws = folder, images, layout, draws
        self._settings = [*settings, f"run.dir={folder}"]
        self.legs: list[Leg] = []
        self._furthest_step = 5  # so that the first fault finds a checkpoint

    def start(self, *overrides: str, unreadable: Unreadable | None = None) -> Leg:
        self.legs.append(Leg(self.layout, [*self._settings, *overrides], unreadable))
        return self.legs[-1]

    def held(self, *, needs_workers: bool = False) -> tuple[Leg, int]:
        """The running leg, and the step before which it is held: a few steps past the last fault."""
        leg = self.legs[-1] if self.legs and not self.legs[-1].has_ended else None
        if leg and needs_workers and not leg.workers(0):
            leg.kill()
            leg = None
        if leg is None:
            workers = int(needs_workers or self.draws.random() < 0.25)  # they take seconds to start
            leg = self.start(f"data.workers={workers}")
        step = max(self._furthest_step, leg.wait_until_held()) + self.draws.randint(1, _MOST_STEPS_BETWEEN_FAULTS)
        leg.release(step)
        self._furthest_step = leg.wait_until_held()
        return leg, self._furthest_step

    def finish(self) -> None:
        leg = self.legs[-1] if self.legs and not self.legs[-1].has_ended else self.start()
        leg.wait_until_held()
        leg.release()
        statuses = leg.wait_until_ended()
        require(set(statuses) == {0}, f"the last leg ended with {statuses}")

    def kill(self) -> None:
        for leg in self.legs:
            leg.kill()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted((self.dir / "checkpoints").glob("step-*.safetensors"))

    def last_saved(self) -> int:
        return max((int(path.stem.removeprefix("step-")) for path in self.checkpoints()), default=0)

    def last_logged(self, log: str = "steps.jsonl") -> int:
        lines = (self.dir / log).read_bytes().split(b"\n")[:-1]
        return json.loads(lines[-1])["step"] if lines else 0
