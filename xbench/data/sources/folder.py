"""Images that are files under one folder."""

import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from xbench.config.schema import DataConfig
from xbench.data.decode import check_file_size, decode
from xbench.data.failures import Unreadable
from xbench.data.sources.index import Index, IndexedSource


class FolderSource(IndexedSource):
    def __init__(self, folder: Path, index: Index, classes: Sequence[str] | None = None, where: str = "") -> None:
        """The names in `index` are paths from `folder`. Messages call the source `where`, or else by its folder."""
        self._folder = str(folder.resolve())
        self._opened_ns = time.time_ns()
        super().__init__(where or str(folder), index, classes)

    def read(self, index: int) -> bytes:
        listed = int(self.index.sizes[index])
        check_file_size(listed)
        with open(self.path(index), "rb", buffering=0) as file:
            content = file.readall()
            if len(content) != listed and not self._was_replaced_earlier(file.fileno(), content):
                raise OSError(f"it gave {len(content)} bytes, but had {listed} when it was listed")
        return content

    def read_start(self, index: int, count: int) -> bytes:
        with open(self.path(index), "rb", buffering=0) as file:
            return file.read(count)

    def path(self, index: int) -> str:
        return f"{self._folder}/{self.index.name(index)}"

    def advice_if_lost(self, index: int, error: OSError) -> str:
        if not os.path.isdir(os.path.dirname(self.path(index))):
            return ""
        path = shlex.quote(self.path(index))
        return (
            f"If the file is lost for good, `rm -f {path} && truncate -s {self.index.sizes[index]} {path}` puts a "
            "blank one of the same size there. That counts as a bad file, so the results will differ from those "
            "with the image."
        )

    def _was_replaced_earlier(self, descriptor: int, content: bytes) -> bool:
        """A cached list may miss that a file was overwritten. One that is half copied, or half read, is no image."""
        if os.fstat(descriptor).st_ctime_ns >= self._opened_ns:
            return False
        try:
            decode(content, DataConfig())
        except Unreadable:
            return False
        return True
