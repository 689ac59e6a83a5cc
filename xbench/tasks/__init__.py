"""What a model learns: per-sample losses and scores, and the metrics that follow from them."""

from xbench.tasks.built_in import BuiltInTask, Loss
from xbench.tasks.classify import Classify
from xbench.tasks.multilabel import Multilabel
from xbench.tasks.regress import Regress
from xbench.tasks.task import Task

__all__ = ["BUILT_IN_TASKS", "BuiltInTask", "Loss", "Task"]

BUILT_IN_TASKS: dict[str, type[BuiltInTask]] = {"classify": Classify, "multilabel": Multilabel, "regress": Regress}
