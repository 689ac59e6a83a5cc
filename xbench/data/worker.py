"""A loader worker's side: answer chunks until the parent closes the sockets or dies.

A lane is a socket for messages, and a nameless shared file for the arrays, which goes when its users do.
"""

import mmap
import os
import pickle
import selectors
import signal
import socket
import struct
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from xbench.data.arrays import Arrays, Declaration, laid_out
from xbench.data.workloads import Chunk, Rendered, Renderer, Workload, render_chunk
from xbench.errors import RunError, XbenchError

#: The trainer answers these with a checkpoint, for which it needs its batches.
TRAINER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LENGTH = struct.Struct("<Q")


class Lane:
    """One end of a lane. It owns the socket's descriptor, and maps the file's."""

    def __init__(self, socket_descriptor: int, file_descriptor: int) -> None:
        self.socket = socket.socket(fileno=socket_descriptor)
        self.socket.setblocking(True)  # whatever default timeout the program has set
        self._memory = mmap.mmap(file_descriptor, 0)

    def arrays(self, declaration: Declaration, chunk: Chunk) -> Arrays:
        return laid_out(self._memory, declaration, len(chunk.rows))

    def send(self, message: Any) -> None:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(content)) + content)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))  # from our own process, over a socket pair that has no address

    def _read(self, count: int) -> bytearray:
        content = bytearray()
        while len(content) < count:
            if not (piece := self.socket.recv(min(count - len(content), 2**20))):
                raise ConnectionResetError
            content += piece
        return content


def main(parent: int, descriptors: Sequence[tuple[int, int]], workload: Workload | None = None) -> None:
    """Serve the lanes. A forked worker already has its workload; a spawned one is sent it."""
    for number in TRAINER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    lanes = [Lane(*pair) for pair in descriptors]
    with suppress(ConnectionError):
        _serve(lanes, workload or lanes[0].receive())


def _exit_with(parent: int) -> None:
    """Closed sockets end an idle worker; this also ends one that is stuck in a read."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(0)


def _serve(lanes: Sequence[Lane], workload: Workload) -> None:
    render, selector = workload.start(), selectors.DefaultSelector()
    for lane in lanes:
        selector.register(lane.socket, selectors.EVENT_READ, lane)
    while True:
        for ready, _ in selector.select():
            lane = ready.data
            chunk = lane.receive()
            lane.send(_attempt(render, chunk, lane.arrays(workload.declaration, chunk)))


def _attempt(render: Renderer, chunk: Chunk, out: Arrays) -> Rendered | XbenchError:
    try:
        return render_chunk(render, chunk, out)
    except XbenchError as error:
        return error
    except Exception:
        return RunError(f"A loader worker failed:\n{traceback.format_exc()}")
