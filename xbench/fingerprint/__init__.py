"""Telling whether a script's own model, loss, task or transform is the one that a run began with."""

from xbench.fingerprint.walk import fingerprint, reachable

__all__ = ["fingerprint", "reachable"]
