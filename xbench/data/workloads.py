"""The work of a loader: a few consecutive samples at a time, in this process or in a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from xbench.config.schema import ResolvedConfig, ResolvedData
from xbench.data.decode import cause_of, decode
from xbench.data.eval_crop import fit_for_evaluation
from xbench.data.sources.base import Source


class Chunk(NamedTuple):
    step: int
    rows: range  # slots of the global batch in training, indices of the source in evaluation


class Targets(NamedTuple):
    """All that a chunk gives beside its pixels."""

    labels: NDArray[np.int64]
    partner_labels: NDArray[np.int64]
    lam: NDArray[np.float32]
    hash: int
    unreadable: list[str]


#: Fills uint8 [rows, size, size, 3] for a chunk.
Renderer = Callable[[Chunk, NDArray[np.uint8]], Targets]


class Workload(Protocol):
    """What is sent to a worker once."""

    @property
    def source(self) -> Source: ...

    def start(self) -> Renderer:
        """Load whatever rendering needs, in the process that will render."""


@dataclass(frozen=True)
class EvalWorkload:
    data: ResolvedData
    source: Source

    def start(self) -> Renderer:
        return self._render

    def _render(self, chunk: Chunk, out: NDArray[np.uint8]) -> Targets:
        labels = np.array([self.source.label(index) for index in chunk.rows])
        unreadable = []
        for row, index in enumerate(chunk.rows):
            try:
                image = fit_for_evaluation(decode(self.source.read(index), self.data), self.data)
                out[row] = np.frombuffer(image.tobytes(), np.uint8).reshape(out.shape[1:])
            except OSError as error:
                out[row], labels[row] = 0, -1
                unreadable.append(f"Cannot read {self.source.name(index)}: {cause_of(error)}.")
        return Targets(labels, labels, np.ones(len(labels), np.float32), 0, unreadable)


@dataclass(frozen=True)
class TrainWorkload:
    config: ResolvedConfig
    source: Source

    def start(self) -> Renderer:
        from xbench.data.train_renderer import (
            TrainRenderer,  # imports Numba and SciPy, which only a rendering process needs
        )

        return TrainRenderer(self.config, self.source)
