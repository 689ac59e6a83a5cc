"""Asking about single images of a source, outside a loader."""

from functools import partial

from xbench.config.schema import ResolvedData
from xbench.data.decode import decode
from xbench.data.eval_crop import fit_for_evaluation
from xbench.data.failures import Unreadable, patiently
from xbench.data.sources.base import Source
from xbench.data.sources.items import ItemSource
from xbench.data.sources.splits import Split
from xbench.data.stand_ins import load_sample


def is_readable(source: Source, split: Split, index: int, data: ResolvedData, retry_seconds: float) -> bool:
    """False for a bad file. A read that goes on failing raises `ReadFailed`."""

    def load(index: int) -> None:
        stored = source.read_keyed(index, 0)
        if not isinstance(source, ItemSource):
            image = decode(stored, data)
            if split == "val":
                fit_for_evaluation(image, data)

    try:
        with source.reading():
            patiently(partial(load_sample, source, index, load, 0), retry_seconds)
    except Unreadable:
        return False
    return True
