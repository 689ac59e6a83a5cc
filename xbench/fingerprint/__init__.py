"""Telling whether a script's own model, loss, task, transform or data is the one that a run began with."""
