"""The work of a loader: a few consecutive samples at a time, in this process or in a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from xbench.config.schema import ResolvedConfig, ResolvedData
from xbench.data.arrays import Array, Arrays, Declaration, image_array
from xbench.data.decode import cause_of, decode
from xbench.data.eval_crop import fit_for_evaluation
from xbench.data.sources.base import Source
from xbench.data.sources.items import ItemSource
from xbench.data.stand_ins import load_or_stand_in

# The renderers are imported where they start: they bring Numba, SciPy or torch, which not every process needs.


class Chunk(NamedTuple):
    step: int
    rows: range  # slots of the global batch in training, indices of the source in evaluation


class Rendered(NamedTuple):
    """All that a chunk gives beside its arrays."""

    hash: int
    unreadable: list[str]
    skipped: Sequence[int] = ()  # in evaluation, the indices of the unreadable


#: Fills a chunk's rows of each array.
Renderer = Callable[[Chunk, Arrays], Rendered]


class Workload(Protocol):
    """What is sent to a worker once."""

    @property
    def declaration(self) -> Declaration: ...

    @property
    def portable(self) -> bool:
        """Whether a fresh interpreter can rebuild it from a pickle. If not, workers are forked."""

    def start(self) -> Renderer:
        """Load whatever rendering needs, in the process that will render."""


@dataclass(frozen=True)
class EvalWorkload:
    data: ResolvedData
    source: Source

    @property
    def portable(self) -> bool:
        return self.source.portable

    @cached_property
    def declaration(self) -> Declaration:
        if isinstance(self.source, ItemSource):
            return self.source.declare(self.data.eval_size)
        return {"image": image_array(self.data.eval_size), "label": self.source.target_array}

    def start(self) -> Renderer:
        if isinstance(self.source, ItemSource):
            from xbench.data.item_renderer import render_eval_items

            return partial(render_eval_items, self.source, self.declaration)
        return self._render

    def _render(self, chunk: Chunk, out: Arrays) -> Rendered:
        with self.source.reading():
            return self._render_rows(chunk, out)

    def _render_rows(self, chunk: Chunk, out: Arrays) -> Rendered:
        images, labels, unreadable, skipped = out["image"], out["label"], [], []
        for row, index in enumerate(chunk.rows):
            try:
                image = fit_for_evaluation(decode(self.source.read_keyed(index, 0), self.data), self.data)
                images[row] = np.frombuffer(image.tobytes(), np.uint8).reshape(images.shape[1:])
                labels[row] = self.source.target(index)
            except OSError as error:
                images[row], labels[row] = 0, -1
                unreadable.append(f"Cannot read {self.source.name(index)}: {cause_of(error)}.")
                skipped.append(index)
        return Rendered(0, unreadable, skipped)


@dataclass(frozen=True)
class TrainWorkload:
    config: ResolvedConfig
    source: Source
    transform: Callable[..., Any] | None = None

    @property
    def portable(self) -> bool:
        return self.source.portable and self.transform is None

    @cached_property
    def declaration(self) -> Declaration:
        if isinstance(self.source, ItemSource):
            return self.source.declare(self.config.data.image_size)
        label = self.source.target_array
        return {"image": self._image_array(), "label": label, "partner_label": label, "lam": Array(())}

    def start(self) -> Renderer:
        if isinstance(self.source, ItemSource):
            from xbench.data.item_renderer import TrainItemRenderer

            return TrainItemRenderer(self.config, self.source, self.declaration, self.transform)
        from xbench.data.train_renderer import TrainRenderer

        return TrainRenderer(self.config, self.source, self._views())

    def _views(self) -> Any:
        if self.transform is None:
            from xbench.data.views import AugmentedViews

            return AugmentedViews(self.config)
        from xbench.data.transform import TransformedViews

        return TransformedViews(self.config, self.transform)

    def _image_array(self) -> Array:
        """Only trying a transform shows whether it gives pixels or normalised floats."""
        if self.transform is not None:
            views = self._views()
            with views.scope():
                _, loaded = load_or_stand_in(self.source, 0, lambda i: views.load(self.source.read(i), [0]), 0, [])
                (view,) = views.make(loaded, [0])
            if view.dtype != np.uint8:
                return Array(view.shape)
        return image_array(self.config.data.image_size)
