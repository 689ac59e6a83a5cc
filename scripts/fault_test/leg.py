"""One start of a run, seen from outside: its processes, what they print, and how they end."""

import math
import multiprocessing
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from scripts.fault_test import rank
from scripts.fault_test.rank import Order, Unreadable

# A fork of a server that has torch and timm loaded starts in milliseconds, where a new interpreter takes seconds.
CONTEXT = multiprocessing.get_context("forkserver")

_PATIENCE_SECONDS = 180


class Failure(Exception):
    """A fault did not strike, or the run did not meet it as promised."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failure(problem)


@dataclass(frozen=True)
class Layout:
    name: str
    processes: int
    backend: str
    environment: dict[str, str] = field(default_factory=dict)


ONE_PROCESS = Layout("1 process", 1, "cpu")
TWO_PROCESSES = Layout("2 processes", 2, "cpu", {"GLOO_SOCKET_IFNAME": "lo"})
XLA = Layout("XLA", 1, "xla", {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "2", "XBENCH_XLA_DEVICES": "2"})


class Leg:
    def __init__(self, layout: Layout, settings: list[str], unreadable: Unreadable | None = None) -> None:
        self.output = ""  # of every rank, stdout and stderr
        self.held_before: int | None = None
        self._gate, gate = CONTEXT.Pipe()
        (self._stdout, stdout), (self._stderr, stderr) = CONTEXT.Pipe(duplex=False), CONTEXT.Pipe(duplex=False)
        settings = [*settings, f"device.backend={layout.backend}"]
        self.ranks = [
            CONTEXT.Process(target=rank.train, args=(settings, environment, gate, stdout, stderr, unreadable))
            for environment in _environments(layout)
        ]
        for process in self.ranks:
            process.start()
        for theirs in (gate, stdout, stderr):
            theirs.close()

    @property
    def has_ended(self) -> bool:
        return not any(process.is_alive() for process in self.ranks)

    def release(self, hold_before: float = math.inf, die_saving: str | None = None) -> None:
        self.held_before = None
        self._gate.send(Order(hold_before, die_saving))

    def wait_until_held(self) -> int:
        self.wait_for(lambda: self.held_before or self.has_ended, "the next step")
        require(self.held_before, f"the run ended with {self._statuses()}, where it should have gone on")
        return self.held_before or 0

    def wait_until_ended(self) -> list[int | None]:
        """Each rank's exit status."""
        self.wait_for(lambda: self.held_before or self.has_ended, "the end of the run")
        require(self.has_ended, f"the run went on to step {self.held_before}, where it should have ended")
        self._listen()
        require("Traceback" not in self.output, "the run printed a traceback")
        return self._statuses()

    def wait_for(self, condition: Callable[[], object], what: str, seconds: float = _PATIENCE_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            require(time.monotonic() < deadline, f"waited {seconds:g} s for {what}")
            time.sleep(0.01)
            self._listen()

    def close_stdout(self) -> None:
        self._listen()
        self._stdout.close()

    def workers(self, rank: int) -> list[int]:
        """The process ids of a rank's loader workers."""
        lists = Path(f"/proc/{self.ranks[rank].pid}/task").glob("*/children")
        children = [int(pid) for file in lists for pid in file.read_text().split()]
        return [pid for pid in children if b"xbench.data.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    def kill(self) -> None:
        self.held_before = None
        for process in self.ranks:
            process.kill()
        for process in self.ranks:
            process.join()

    def _statuses(self) -> list[int | None]:
        return [process.exitcode for process in self.ranks]

    def _listen(self) -> None:
        self.output += _waiting_text(self._stdout) + _waiting_text(self._stderr)
        with suppress(EOFError, ConnectionError):
            if self._gate.poll():
                self.held_before = self._gate.recv()


def _waiting_text(pipe: Connection) -> str:
    return os.read(pipe.fileno(), 1 << 16).decode(errors="replace") if not pipe.closed and pipe.poll() else ""


def _environments(layout: Layout) -> list[dict[str, str]]:
    """With no launcher, which would end the other ranks itself when one dies."""
    shared = {**os.environ, **layout.environment}
    if layout.processes == 1:
        return [shared]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared |= {"WORLD_SIZE": str(layout.processes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return [{**shared, "PET_NNODES": str(layout.processes), "RANK": str(rank)} for rank in range(layout.processes)]
