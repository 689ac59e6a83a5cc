"""One process's share of the images to label, as a source for the evaluation loader."""

import os
import stat

import numpy as np
from numpy.typing import NDArray

from xbench.data import Source, Unreadable
from xbench.data.decode import check_file_size
from xbench.data.failures import cause_of
from xbench.prediction.listing import Listed, Listing

# These would not pass in the moment for which the loader tries a read again, and a table may list thousands.
_LASTING = (FileNotFoundError, NotADirectoryError, PermissionError)


class UnlabelledSource(Source):
    """The processes take whole batches in turn. So a batch has the same images however many they are."""

    def __init__(self, listing: Listing, batch: int, rank: int, processes: int) -> None:
        super().__init__("The images", ("",), None, named=False)
        self._listing, self._batch, self._rank, self._processes = listing, batch, rank, processes
        rounds, rest = divmod(len(listing), batch * processes)
        self._count = rounds * batch + min(max(rest - rank * batch, 0), batch)

    @property
    def stored_labels(self) -> NDArray[np.integer]:
        return np.broadcast_to(np.int64(0), self._count)

    def name(self, index: int) -> str:
        return self._listed(index).name

    def read(self, index: int) -> bytes:
        path = self._listed(index).path
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # opening a named pipe would wait for ever
                raise Unreadable("it is not a file")
            check_file_size(status.st_size)
            with open(path, "rb", buffering=0) as file:
                return file.readall()
        except _LASTING as error:
            raise Unreadable(cause_of(error)) from error
        except ValueError as error:
            raise Unreadable("no file can have such a name") from error

    def _listed(self, index: int) -> Listed:
        turn, row = divmod(index, self._batch)
        return self._listing[(turn * self._processes + self._rank) * self._batch + row]
