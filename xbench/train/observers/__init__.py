"""Watching a run: the display, the trackers, the profiler, and a script's own observers."""

from xbench.train.observers.observer import Observer, Start

__all__ = ["Observer", "Start"]
