"""Making training samples of images: decode, make each view, mix neighbours, hash."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from xbench import keyed
from xbench.config.schema import ResolvedConfig, label_smoothing
from xbench.data.arrays import Arrays
from xbench.data.augment.mixing import UNMIXED, Mix, draw_mixes
from xbench.data.augment.pixels import mix_into
from xbench.data.order import order_of
from xbench.data.sources.base import Source, Target
from xbench.data.stand_ins import load_or_stand_in
from xbench.data.views import Views
from xbench.data.workloads import Chunk, Rendered
from xbench.errors import UserError

_HASHED_LABELS, _HASHED_WEIGHTS = struct.Struct("<qq"), struct.Struct("<fd")


class _Sample(NamedTuple):
    image: int  # the index really used, which may be a stand-in
    target: Target
    pixels: NDArray[Any]


class TrainRenderer:
    def __init__(self, config: ResolvedConfig, source: Source, views: Views) -> None:
        self.config, self.source, self.views = config, source, views
        self.order = order_of(config, source)
        self._smoothing = label_smoothing(config)

    def __call__(self, chunk: Chunk, out: Arrays) -> Rendered:
        with self.source.reading(), self.views.scope():
            return self._render(chunk, out)

    def _render(self, chunk: Chunk, out: Arrays) -> Rendered:
        slots, epoch = np.array(chunk.rows), self.order.locate(chunk.step)[0]
        mixes = draw_mixes(self.config, self.config.data.image_size, epoch, chunk.step, slots)
        partners = np.where([mix.lam < 1 for mix in mixes], self.order.partners(slots), slots)
        unreadable: dict[int, str] = {}
        # A partner outside the slice is rendered here too, exactly as its own rank renders it.
        upcoming = self._render_slots(chunk.step, np.union1d(slots, partners), unreadable)
        rendered: dict[int, _Sample] = {}
        targets, total = [], 0
        for image, slot, partner_slot, mix in zip(out["image"], chunk.rows, partners.tolist(), mixes, strict=True):
            rendered.pop(slot - 2, None)  # views are made as needed and dropped when used, to stay in the cache
            while slot not in rendered or partner_slot not in rendered:
                rendered.update(next(upcoming))
            sample, partner = rendered[slot], rendered[partner_slot]
            mix = UNMIXED if partner.image == sample.image else mix
            _mix(image, sample.pixels, partner.pixels, mix)
            targets.append((sample.target, partner.target, mix.lam))
            total += self._hash(slot, image, *targets[-1])
        out["label"][:], out["partner_label"][:], out["lam"][:] = zip(*targets, strict=True)
        return Rendered(total, unreadable)

    def _hash(self, slot: int, image: NDArray[Any], target: Target, partner_target: Target, lam: float) -> int:
        digest = xxhash.xxh3_64(image.data, seed=slot)
        is_label = isinstance(target, int)
        digest.update(
            _HASHED_LABELS.pack(target, partner_target) if is_label else np.append(target, partner_target).data
        )
        digest.update(_HASHED_WEIGHTS.pack(lam, self._smoothing))
        return digest.intdigest()

    def _render_slots(
        self, step: int, slots: NDArray[np.int64], unreadable: dict[int, str]
    ) -> Iterator[dict[int, _Sample]]:
        """The views of one image at a time, by slot, from one decode."""
        indices, draws = self.order.indices(step, slots).tolist(), self.views.draw(step, slots)
        seed, retry_seconds = self.config.seed, self.config.run.retry_seconds
        key = keyed.key(seed, "read", step)  # not by slot, since one reading serves all repeats
        draws_of: dict[int, dict[int, Any]] = defaultdict(dict)
        for index, slot, draw in zip(indices, slots.tolist(), draws, strict=True):
            draws_of[index][slot] = draw
        for index, by_slot in draws_of.items():
            repeats = list(by_slot.values())
            load = partial(self._load, draws=repeats, key=key)
            used, loaded = load_or_stand_in(self.source, index, load, seed, retry_seconds, unreadable)
            target, views = self.source.target(used), self.views.make(loaded, repeats)
            yield {slot: _Sample(used, target, view) for slot, view in zip(by_slot, views, strict=True)}

    def _load(self, index: int, draws: list[Any], key: int) -> Any:
        return self.views.load(index, self.source.read_keyed(index, key), draws)


def _mix(out: NDArray[Any], image: NDArray[Any], partner: NDArray[Any], mix: Mix) -> None:
    if not out.dtype == image.dtype == partner.dtype:
        raise UserError("the transform returns uint8 pixels for some images and floats for others; make it return one")
    if out.dtype == np.uint8:
        mix_into(out, image, partner, mix)
    elif mix.box:
        top, left, height, width = mix.box
        box = np.s_[:, top : top + height, left : left + width]
        out[:], out[box] = image, partner[box]
    else:
        out[:] = image * np.float32(mix.lam) + partner * np.float32(1 - mix.lam)
