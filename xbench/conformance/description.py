"""Checks of what a backend says about its devices and processes."""

import json
import os

from xbench.conformance.problems import Problems, compare_values
from xbench.device import Backend, preview


def description(backend: Backend) -> Problems:
    """A dry run foresees the hardware, and `doctor` and the manifest get what they can show."""
    foreseen = preview(backend.config, backend.hardware.devices)
    for field in ("devices", "precision", "static_shapes"):
        yield from compare_values(f"preview's {field}", getattr(foreseen, field), getattr(backend.hardware, field))
    yield from compare_values("precision.name", backend.precision.name, backend.config.device.precision)
    if not backend.self_test():
        yield "self_test does not describe the device"
    try:
        json.dumps(backend.details())
    except TypeError as error:
        yield f"details cannot be written to the manifest: {error}"


def world(backend: Backend) -> Problems:
    """The processes are those that were launched, and each hears from all."""
    rank, size = backend.world.rank, backend.world.size
    if "WORLD_SIZE" in os.environ:
        launched = int(os.environ.get("RANK", 0)), int(os.environ["WORLD_SIZE"])
        yield from compare_values("(world.rank, world.size)", (rank, size), launched)
    yield from compare_values("hardware.processes", backend.hardware.processes, size)
    yield from compare_values("world.gather of the ranks", backend.world.gather(rank), list(range(size)))
    yield from compare_values("world.maximum of (rank, -rank)", backend.world.maximum(rank, -rank), [size - 1, 0])
    yield from compare_values("world.vote on rank + 1", backend.world.vote(rank + 1)(), [size])
    yield from compare_values("world.from_main of the rank", backend.world.from_main(lambda: rank), 0)
