"""Images in, batches out. A batch is a function of the recipe, the seed and the step."""

from xbench.data.augment.policy import check_policy
from xbench.data.failures import Unreadable
from xbench.data.loader import Batch, EvalBatch, EvalLoader, TrainLoader
from xbench.data.notes import data_notes
from xbench.data.overlap import overlap_notes
from xbench.data.sources.base import Source
from xbench.data.sources.dataset import from_dataset
from xbench.data.sources.splits import open_split

__all__ = [
    "Batch",
    "EvalBatch",
    "EvalLoader",
    "Source",
    "TrainLoader",
    "Unreadable",
    "check_policy",
    "data_notes",
    "from_dataset",
    "open_split",
    "overlap_notes",
]
