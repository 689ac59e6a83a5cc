"""Making training samples: decode, augment each view, mix neighbours, hash."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from xbench.config.schema import ResolvedConfig
from xbench.data import jpeg
from xbench.data.augment.draws import Box, View, crop_box, draw_views
from xbench.data.augment.erase import erase, noise_table
from xbench.data.augment.mixing import UNMIXED, draw_mixes
from xbench.data.augment.pixels import mix_into, render
from xbench.data.decode import Pixels, cause_of, decode_pixels
from xbench.data.eval_crop import neutral_colour
from xbench.data.order import Order, stand_ins
from xbench.data.sources.base import Source
from xbench.data.workloads import Chunk, Targets
from xbench.errors import UserError

STAND_IN_TRIES = 32
_HASHED_TARGET = struct.Struct("<qqfd")


class _Rendered(NamedTuple):
    image: int  # the index really used, which may be a stand-in
    label: int
    pixels: Pixels


class TrainRenderer:
    def __init__(self, config: ResolvedConfig, source: Source) -> None:
        self.config, self.source = config, source
        self.size, self.fill = config.data.image_size, neutral_colour(config.data)
        self.noise = noise_table(config.augment.erase_mode, config.data.mean, config.data.std)
        self.order = Order(config.seed, len(source), config.train.global_batch, config.augment.repeats)

    def __call__(self, chunk: Chunk, out: NDArray[np.uint8]) -> Targets:
        slots = np.array(chunk.rows)
        mixes = draw_mixes(self.config, self.size, self.order.locate(chunk.step)[0], chunk.step, slots)
        partners = np.where([mix.lam < 1 for mix in mixes], self.order.partners(slots), slots)
        unreadable: list[str] = []
        # A partner outside the slice is rendered here too, exactly as its own rank renders it.
        upcoming = self._render_slots(chunk.step, np.union1d(slots, partners), unreadable)
        rendered: dict[int, _Rendered] = {}
        targets, total = [], 0
        for image, slot, partner_slot, mix in zip(out, chunk.rows, partners.tolist(), mixes, strict=True):
            rendered.pop(slot - 2, None)  # views are made as needed and dropped when used, to stay in the cache
            while slot not in rendered or partner_slot not in rendered:
                rendered.update(next(upcoming))
            sample, partner = rendered[slot], rendered[partner_slot]
            mix = UNMIXED if partner.image == sample.image else mix
            mix_into(image, sample.pixels, partner.pixels, mix)
            targets.append((sample.label, partner.label, mix.lam))
            total += self._hash(slot, image, *targets[-1])
        labels, partner_labels, lam = zip(*targets, strict=True)
        return Targets(np.array(labels), np.array(partner_labels), np.array(lam, np.float32), total, unreadable)

    def _hash(self, slot: int, image: NDArray[np.uint8], label: int, partner_label: int, lam: float) -> int:
        digest = xxhash.xxh3_64(image.data, seed=slot)
        digest.update(_HASHED_TARGET.pack(label, partner_label, lam, self.config.augment.label_smoothing))
        return digest.intdigest()

    def _render_slots(
        self, step: int, slots: NDArray[np.int64], unreadable: list[str]
    ) -> Iterator[dict[int, _Rendered]]:
        """The views of one image at a time, by slot, from one decode."""
        views = draw_views(self.config.augment, self.size, self.config.seed, step, slots)
        views_of: dict[int, dict[int, View]] = defaultdict(dict)
        for index, slot, view in zip(self.order.indices(step, slots).tolist(), slots.tolist(), views, strict=True):
            views_of[index][slot] = view
        for index, repeats in views_of.items():
            try:
                used, (pixels, boxes) = index, self._load(index, list(repeats.values()))
            except OSError as error:
                problem = f"Cannot read {self.source.name(index)}: {cause_of(error)}."
                used, (pixels, boxes) = self._load_stand_in(index, list(repeats.values()), problem)
                unreadable.append(f"{problem} {self.source.name(used)} stands in for it.")
            label = self.source.label(used)
            yield {
                slot: _Rendered(used, label, self._augment(pixels, box, view))
                for (slot, view), box in zip(repeats.items(), boxes, strict=True)
            }

    def _load(self, index: int, views: list[View]) -> tuple[Pixels, list[Box]]:
        """An image, decoded at least as far down as its crops reach, and those crops."""
        stored, ratio = self.source.read(index), self.config.augment.crop_ratio
        if isinstance(stored, bytes) and (header := jpeg.read_header(stored, self.config.data)):
            boxes = [crop_box(view, header.height, header.width, ratio) for view in views]
            pixels = jpeg.decode_top(stored, header, max(box.top + box.height for box in boxes))
            if pixels is not None:
                return pixels, boxes
        pixels = decode_pixels(stored, self.config.data)
        return pixels, [crop_box(view, pixels.shape[0], pixels.shape[1], ratio) for view in views]

    def _load_stand_in(self, index: int, views: list[View], problem: str) -> tuple[int, tuple[Pixels, list[Box]]]:
        others = stand_ins(self.config.seed, index, len(self.source), STAND_IN_TRIES)
        for other in others:
            try:
                return other, self._load(other, views)
            except OSError:
                continue
        raise UserError(f"{problem} Nor can any of the {len(others)} images tried in its place. Run `xbench doctor`.")

    def _augment(self, pixels: Pixels, box: Box, view: View) -> Pixels:
        pixels = render(pixels, box, view, self.size, self.fill)
        for erasure in view.erasures:
            erase(pixels, erasure, self.config.augment.erase_mode, self.noise)
        return pixels
