"""The run directory: its manifest, logs and checkpoints, and the trackers that mirror it."""

from xbench.rundir.run import Run

__all__ = ["Run"]
