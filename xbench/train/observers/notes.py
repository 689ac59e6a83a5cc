"""The plan's notes, for a run whose plan is not printed."""

import sys

from xbench.rundir import Run
from xbench.train.observers.observer import Observer, Start
from xbench.words import as_line


class NotesOnStderr(Observer):
    def on_start(self, start: Start) -> None:
        for note in Run.open(start.dir).legs[-1]["plan"]["notes"]:
            print(as_line(note), file=sys.stderr)
