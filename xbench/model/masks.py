"""Dropout and drop-path layers whose masks are a function of (seed, step, slot, place in the model)."""

from typing import Any

from timm.layers import DropBlock2d, DropPath, drop_block_2d
from torch import Tensor, nn
from torch._C import DisableTorchFunction

from xbench.model.samples import WORD_BITS, Samples, Site

LAYER_DRAW = "drop layer"


def kept(words: Tensor, rate: float) -> Tensor:
    """0 with the probability `rate`, and otherwise 1."""
    # Subtract and clamp, since comparing with a Python int would bring in int64 on XLA.
    return (words - int(rate * (2**WORD_BITS - 1))).clamp(0, 1)


def dropped(x: Tensor, words: Tensor, rate: float, rescale: bool = True) -> Tensor:
    """Zero parts of `x`. The words have the shape of its first dimensions."""
    keep = kept(words, rate).to(x.dtype)
    if rescale and rate < 1:
        keep = keep * (1 / (1 - rate))
    return x * keep.reshape((*words.shape, *[1] * (x.ndim - words.ndim)))


def is_drop_layer(layer: Any) -> bool:
    """Subclasses have a forward of their own, whose draws are keyed one by one."""
    return type(layer) in (nn.Dropout, nn.Dropout2d, DropPath) and _rate(layer) > 0


def _rate(layer: Any) -> float:
    return layer.drop_prob if isinstance(layer, DropPath) else layer.p


class KeyedDrop:
    """The `forward` of an nn.Dropout, an nn.Dropout2d or timm's DropPath."""

    def __init__(self, layer: Any, samples: Samples, site: Site) -> None:
        self.layer, self.samples, self.site = layer, samples, site
        self.mask_dims = {DropPath: 1, nn.Dropout2d: 2}.get(type(layer))
        self.rescale = getattr(layer, "scale_by_keep", True)

    def __call__(self, x: Tensor) -> Tensor:
        layer = self.layer
        if not layer.training:
            return x
        words = self.samples.words(self.site, LAYER_DRAW, x.shape[: self.mask_dims]) if self.samples.in_pass else None
        if words is not None:
            return dropped(x, words, _rate(layer), self.rescale)
        with DisableTorchFunction():  # or an enclosing layer would take the draw for one of its own
            return type(layer).forward(layer, x)


class SamplewiseDropBlock:
    """The `forward` of timm's DropBlock2d.

    timm divides by the share that the whole batch has kept, which ties each sample to the others.
    This divides by the expected share, which timm's tends to as the batch grows.
    """

    def __init__(self, layer: DropBlock2d) -> None:
        self.layer = layer

    def __call__(self, x: Tensor) -> Tensor:
        layer = self.layer
        if not (layer.training and layer.drop_prob):
            return x
        settings = layer.drop_prob, layer.block_size, layer.gamma_scale
        y = drop_block_2d(x, *settings, layer.with_noise, layer.inplace, layer.couple_channels, scale_by_keep=False)
        if layer.with_noise or not layer.scale_by_keep:
            return y
        height, width = x.shape[2:]
        return y * (1 / _expected_share(height, width, layer.block_size, layer.drop_prob * layer.gamma_scale))


def _expected_share(height: int, width: int, block_size: int, rate: float) -> float:
    """A position is kept if no block is centred within its reach."""
    tall, wide = min(block_size, height), min(block_size, width)
    centres = rate * height * width / (tall * wide) / ((height - tall + 1) * (width - wide + 1))
    chances = [(1 - centres) ** (up * across) for up in _reach(height, tall) for across in _reach(width, wide)]
    return sum(chances) / len(chances) or 1.0


def _reach(length: int, block: int) -> list[int]:
    return [min(length, at + block // 2 + 1) - max(0, at - (block - 1) // 2) for at in range(length)]
