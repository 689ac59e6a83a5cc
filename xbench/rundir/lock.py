"""One writer for each run directory."""

import errno
import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from os import getpid
from pathlib import Path

from xbench.errors import UserError

LOCK = ".lock"

_held: set[Path] = set()  # a POSIX lock does not stop its own process


def lock_id(folder: Path) -> int | None:
    """The inode of the lock file, which no other file can have while this one is held open."""
    try:
        return (folder / LOCK).stat().st_ino
    except FileNotFoundError:
        return None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A POSIX lock: it ends with the process, however that dies, and loader workers do not inherit it."""
    path = folder.resolve() / LOCK
    if path in _held:
        raise UserError(f"this process is already writing {folder}; choose another run.dir")
    with path.open("a+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            file.seek(0)
            raise UserError(
                f"another run ({file.read() or 'starting'}) is writing {folder}; stop it, or choose another run.dir"
            ) from error
        file.truncate(0)
        file.write(f"process {getpid()} on {socket.gethostname()}")
        file.flush()
        _held.add(path)
        try:
            yield
        finally:
            _held.remove(path)
