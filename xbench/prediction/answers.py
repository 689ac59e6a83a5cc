"""From a batch's outputs to the rows that a user reads, for each built-in task."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from xbench.errors import UserError
from xbench.prediction.names import OutputNames

#: An image's cells by column. Only a multi-label `prediction` is a list.
Row = dict[str, Any]
Outputs = NDArray[np.floating]

_DIGITS = 6


class Answers:
    def __init__(self, task: str, names: OutputNames, top_k: int | None) -> None:
        if top_k is not None and task == "regress":
            raise UserError("--top-k ranks classes, but this model's train.task is regress; leave it out")
        self._names, self._descriptions = names.names, names.descriptions
        self._top_k = min(top_k or 0, len(self._names))
        self._of_task = {"classify": self._one_class, "multilabel": self._several_classes, "regress": self._numbers}[
            task
        ]

    def __call__(self, outputs: Outputs) -> list[Row]:
        """A model without a classifier has only features to give, so its rows are empty."""
        return list(self._of_task(outputs)) if self._names else [{} for _ in outputs]

    def _one_class(self, logits: Outputs) -> Iterator[Row]:
        for ranked, probabilities in zip(_ranked(logits), softmax(logits.astype(float), axis=1), strict=True):
            row = self._cells(ranked[0], probabilities, "")
            for place in range(1, self._top_k):
                row |= self._cells(ranked[place], probabilities, f"_{place + 1}")
            yield row

    def _several_classes(self, logits: Outputs) -> Iterator[Row]:
        """The confidence is that of the least certain yes or no, so an image without any class has one too."""
        for ranked, own in zip(_ranked(logits), logits.astype(float), strict=True):
            present = [self._names[label] for label in np.flatnonzero(own > 0)]
            row = {"prediction": present, "confidence": round(float(expit(np.abs(own).min())), _DIGITS)}
            probabilities = expit(own)
            for place in range(self._top_k):
                row |= self._cells(ranked[place], probabilities, f"_{place + 1}")
            yield row

    def _numbers(self, outputs: Outputs) -> Iterator[Row]:
        columns = [f"prediction_{name}" for name in self._names] if len(self._names) > 1 else ["prediction"]
        for numbers in outputs:
            # By way of its text, a float32 of 0.1 stays 0.1, and does not become 0.10000000149.
            yield {column: float(str(number)) for column, number in zip(columns, numbers, strict=True)}

    def _cells(self, label: int, probabilities: Outputs, suffix: str) -> Row:
        name = self._names[label]
        cells = {f"prediction{suffix}": name, f"confidence{suffix}": round(float(probabilities[label]), _DIGITS)}
        if name in self._descriptions:
            cells[f"description{suffix}"] = self._descriptions[name]
        return cells


def _ranked(logits: Outputs) -> NDArray[np.intp]:
    """Ties go to the earlier class, as in evaluation."""
    return np.argsort(-logits, axis=1, kind="stable")
