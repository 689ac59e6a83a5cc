"""The parent's side of the loader workers: starting them, handing out chunks, noticing a death."""

import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

import numpy as np

from xbench.data import worker
from xbench.data.arrays import Arrays, buffer_size
from xbench.data.workloads import Chunk, Rendered, Workload, render_chunk
from xbench.errors import ReadFailed, XbenchError

_LANES = 2  # chunks that a worker holds at once, so that it never waits for the parent between two
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# glibc would hand a large image's memory back after each one, and the next would fault it in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}


class WorkerDied(ReadFailed):
    """New workers may well succeed, so it is waited out like a failed read."""


class _Deferred:
    """The part of `Future` that a pipeline uses. The work is done each time that the result is asked for."""

    def __init__(self, work: Callable[[], Rendered]) -> None:
        self._work = work

    def result(self, timeout: float | None = None) -> Rendered:
        return self._work()

    def done(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def exception(self) -> None:
        return None


Promise = Future[Rendered] | _Deferred


class InLine:
    """No workers: a chunk is done when its result is asked for."""

    has_lost_a_worker = False

    def __init__(self, workload: Workload) -> None:
        self._renderer = workload.start()

    def submit(self, chunk: Chunk, out: Arrays) -> Promise:
        return _Deferred(lambda: render_chunk(self._renderer, chunk, out))

    def restart(self) -> None:
        pass

    def close(self) -> None:
        pass


class Pool:
    """Chunks are done in order by whichever worker is free. A thread per lane waits for the answer."""

    def __init__(self, workload: Workload, count: int, chunk_rows: int) -> None:
        self._workload, self._count, self._chunk_rows = workload, count, chunk_rows
        self._declaration = workload.declaration
        self._start()

    def restart(self) -> None:
        self.close()
        self._start()

    def _start(self) -> None:
        workload, count, chunk_rows = self._workload, self._count, self._chunk_rows
        self.has_lost_a_worker = False
        self._workers: list[_Worker] = []
        self._free: queue.SimpleQueue[tuple[_Worker, worker.Lane]] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count * _LANES, "xbench-loader")
        try:
            for _ in range(count):
                self._workers.append(_Worker(workload, buffer_size(self._declaration, chunk_rows)))
        except BaseException:
            self.close()
            raise
        for member in self._workers:
            member.has_renderer = self._threads.submit(member.send_renderer, workload)
        for lane in range(_LANES):
            for member in self._workers:
                self._free.put((member, member.lanes[lane]))

    def submit(self, chunk: Chunk, out: Arrays) -> Promise:
        return self._threads.submit(self._run, chunk, out)

    def _run(self, chunk: Chunk, out: Arrays) -> Rendered:
        member, lane = self._free.get()
        try:
            member.has_renderer.result()
            lane.send(chunk)
            result = lane.receive()
            for name, array in lane.arrays(self._declaration, chunk).items():
                np.copyto(out[name], array)
        except ConnectionError:
            raise member.death() from None
        finally:
            self._free.put((member, lane))
        if isinstance(result, XbenchError):
            raise result
        return result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for member in self._workers:
            member.stop()
        self._threads.shutdown()
        for member in self._workers:
            member.process.wait()
            for lane in member.lanes:
                lane.socket.close()


class _Worker:
    has_renderer: Future[None]

    def __init__(self, workload: Workload, chunk_bytes: int) -> None:
        self.lanes, descriptors = [], []
        with ExitStack() as handed_over:
            for _ in range(_LANES):
                ours, theirs = socket.socketpair()
                file = handed_over.enter_context(_nameless_file())
                file.truncate(chunk_bytes)
                self.lanes.append(worker.Lane(ours.detach(), file.fileno()))
                descriptors.append((handed_over.enter_context(theirs).fileno(), file.fileno()))
            with _signals_held():
                self.process = _spawn(descriptors) if workload.portable else _Fork(descriptors, workload)

    def send_renderer(self, workload: Workload) -> None:
        if workload.portable:
            self.lanes[0].send(workload)

    def stop(self) -> None:
        self.process.kill()
        for lane in self.lanes:
            with suppress(OSError):
                lane.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits on it

    def death(self) -> WorkerDied:
        status = self.process.wait()
        who = f"A loader worker (process {self.process.pid})"
        if status >= 0:
            advice = "With data.workers=0 its error is raised in this process."
            return WorkerDied(f"{who} exited with status {status}.", advice)
        advice = "If memory ran out, lower data.workers." if status == -signal.SIGKILL else ""
        return WorkerDied(f"{who} was killed by {signal.Signals(-status).name}.", advice)


def _nameless_file() -> BinaryIO:
    """In memory on Linux, and not counted against /dev/shm, which containers keep small."""
    return open(os.memfd_create("xbench"), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()


@contextmanager
def _signals_held() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C cannot reach it before it has set its own handlers."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, worker.TRAINER_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _spawn(descriptors: list[tuple[int, int]]) -> subprocess.Popen[bytes]:
    """A fresh interpreter that imports neither torch nor the user's script."""
    code = (
        f"import sys; sys.path[:] = sys.argv[1:]; from xbench.data.worker import main; "
        f"main({os.getpid()}, {descriptors})"
    )
    command = [sys.executable, "-c", code, *map(str, sys.path)]
    environment = {**_KEEP_FREED_MEMORY, **os.environ, **_ONE_THREAD}
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=sum(descriptors, ()), env=environment)


class _Fork:
    """A copy of this process, as torch's own loader makes, with the part of `Popen` that the pool uses."""

    def __init__(self, descriptors: list[tuple[int, int]], workload: Workload) -> None:
        self._status: int | None = None
        self._waiting = threading.Lock()
        parent = os.getpid()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
            self.pid = os.fork()
        if self.pid == 0:
            try:
                if torch := sys.modules.get("torch"):
                    torch.set_num_threads(1)  # the parent's thread pool does not exist here
                worker.main(parent, descriptors, workload)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def kill(self) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        with self._waiting:
            if self._status is None:
                self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            return self._status
