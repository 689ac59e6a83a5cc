"""One process of a run under test: `xbench train`, which the test can hold before any step."""

import importlib
import os
import signal
import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from xbench import Observer
from xbench.cli import main


class Order(NamedTuple):
    hold_before: float  # a step; infinite to let the run go on to its end
    die_saving: str | None = None  # a pattern of file names


class Unreadable(NamedTuple):
    path: str
    errno: int


class Gate(Observer):
    """Holds rank 0, and so every rank, so that a fault strikes at the step that the seed chose."""

    def __init__(self, test: Connection) -> None:
        self._test, self._order = test, Order(0)
        sys.addaudithook(self._die_in_a_save)

    def before_step(self, step: int) -> None:
        while step >= self._order.hold_before:
            self._test.send(step)
            self._order = self._test.recv()

    def _die_in_a_save(self, event: str, args: tuple[Any, ...]) -> None:
        """Die with the file half written. A kill from outside could come too late for that."""
        if event == "os.rename" and self._order.die_saving and Path(args[1]).match(self._order.die_saving):
            os.truncate(args[0], os.path.getsize(args[0]) // 2)
            os.kill(os.getpid(), signal.SIGKILL)


def _fail_to_open(file: Unreadable, event: str, args: tuple[Any, ...]) -> None:
    """Permissions would not stop root, and give no I/O error."""
    if event == "open" and str(args[0]) == file.path:
        raise OSError(file.errno, os.strerror(file.errno), file.path)


def train(
    settings: list[str],
    environment: dict[str, str],
    test: Connection,
    stdout: Connection,
    stderr: Connection,
    unreadable: Unreadable | None,
) -> None:
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the test itself may run under nohup
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    # As Python sets them up for pipes. The inherited ones may take themselves for files or a terminal.
    sys.stdout, sys.stderr = os.fdopen(1, "w", closefd=False), os.fdopen(2, "w", buffering=1, closefd=False)
    if unreadable:
        sys.addaudithook(partial(_fail_to_open, unreadable))
    module: Any = importlib.import_module("xbench.train.fit")
    fit, gate = module.fit, Gate(test)  # the command has no way to name an observer
    module.fit = lambda config, observers, quiet: fit(config, observers=[*observers, gate], quiet=quiet)
    sys.exit(main(["train", *settings]))
