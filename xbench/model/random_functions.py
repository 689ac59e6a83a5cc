"""torch's random functions, computed from keyed words. Each has the arguments of the one that it stands in for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xbench.model.masks import dropped, kept

# Gives the words for a shape. Each function asks once, before it changes anything.
Words = Callable[[Sequence[int]], Tensor]

# With so few, two different draws stay apart after any device's erfinv or log, so all devices sort them alike.
_INVERTED_BITS = 20
_WIDEST_INTEGERS = 2**24  # the remainder of a word favours small values by at most 1%
_SELU_FLOOR = 1.7580993408473766


class NotKeyed(Exception):
    """This call is left to torch."""


def _unit(words: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """From 0 to below 1, with only the bits that `dtype` holds exactly."""
    bits = {torch.bfloat16: 8, torch.float16: 11}.get(dtype, 24)
    return (words & (2**bits - 1)).float() * 2.0**-bits


def _open_unit(words: Tensor) -> Tensor:
    return ((words & (2**_INVERTED_BITS - 1)).float() + 0.5) * 2.0**-_INVERTED_BITS


def _gaussian(words: Tensor) -> Tensor:
    return torch.erfinv(2 * _open_unit(words) - 1) * math.sqrt(2)


def _integers(words: Words, like: Tensor, low: int, high: int) -> Tensor:
    if not 0 < high - low <= _WIDEST_INTEGERS:
        raise NotKeyed
    return (words(like.shape) % (high - low)).to(like) + low


def _rand(words: Words, *size: Any, **options: Any) -> Tensor:
    like = torch.empty(*size, **options)
    return _unit(words(like.shape), like.dtype).to(like)


def _rand_like(words: Words, input: Tensor, **options: Any) -> Tensor:
    like = torch.empty_like(input, **options)
    return _unit(words(like.shape), like.dtype).to(like)


def _randn(words: Words, *size: Any, **options: Any) -> Tensor:
    like = torch.empty(*size, **options)
    return _gaussian(words(like.shape)).to(like)


def _randn_like(words: Words, input: Tensor, **options: Any) -> Tensor:
    return _gaussian(words(input.shape)).to(torch.empty_like(input, **options))


def _randint(words: Words, *given: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    *low, high, size = *given, *(options.pop(name) for name in ("low", "high", "size") if name in options)
    return _integers(words, torch.empty(size, dtype=dtype or torch.int64, **options), *(low or [0]), high)  # type: ignore[call-arg]


def _randint_like(words: Words, input: Tensor, *given: Any, **options: Any) -> Tensor:
    *low, high = *given, *(options.pop(name) for name in ("low", "high") if name in options)
    return _integers(words, torch.empty_like(input, **options), *(low or [0]), high)  # type: ignore[call-arg]


def _randperm(words: Words, n: int, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return words((n,)).argsort(stable=True).to(torch.empty(n, dtype=dtype or torch.int64, **options))


def _coins(words: Words, like: Tensor, p: float | Tensor) -> Tensor:
    drawn = words(like.shape)
    return (_unit(drawn).to(p.device) < p if isinstance(p, Tensor) else kept(drawn, 1 - p)).to(like)


def _bernoulli(words: Words, input: Tensor, p: float | None = None) -> Tensor:
    return _coins(words, input, input if p is None else p)


def _bernoulli_(words: Words, input: Tensor, p: float | Tensor = 0.5) -> Tensor:
    return input.copy_(_coins(words, input, p))


def _uniform_(words: Words, input: Tensor, *given: float, **named: float) -> Tensor:
    bounds = {"from": 0.0, "to": 1.0} | dict(zip(("from", "to"), given, strict=False)) | named
    return input.copy_(_unit(words(input.shape), input.dtype) * (bounds["to"] - bounds["from"]) + bounds["from"])


def _normal_(words: Words, input: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return input.copy_(_gaussian(words(input.shape)) * std + mean)


def _normal(words: Words, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    like = torch.empty(size, **options) if size is not None else mean + std
    return (_gaussian(words(like.shape)).to(like) * std + mean).detach()


def _exponential_(words: Words, input: Tensor, lambd: float = 1.0) -> Tensor:
    return input.copy_(_open_unit(words(input.shape)).log() / -lambd)


def _multinomial(words: Words, input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """A race of exponential clocks, each as fast as its weight."""
    weights = input.detach().float()
    if replacement:
        weights = weights.unsqueeze(-2).expand(*input.shape[:-1], num_samples, -1)
    speeds = weights / -_open_unit(words(weights.shape)).log().to(weights.device)
    return speeds.argmax(-1) if replacement else speeds.argsort(stable=True, descending=True)[..., :num_samples]


def _dropout(words: Words, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    y = _dropout_op(words, input, p, training)
    return input.copy_(y) if inplace else y


def _dropout_op(words: Words, input: Tensor, p: float, train: bool) -> Tensor:
    return dropped(input, words(input.shape), p) if train and p else input


def _feature_dropout(words: Words, input: Tensor, p: float, train: bool) -> Tensor:
    return dropped(input, words(input.shape[:2]), p) if train and p else input


def _alpha_dropout(words: Words, input: Tensor, p: float, train: bool, mask_dims: int | None = None) -> Tensor:
    if not (train and 0 < p < 1):
        raise NotKeyed  # torch draws nothing then
    scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
    above_floor = dropped(input + _SELU_FLOOR, words(input.shape[:mask_dims]), p, rescale=False)
    return (above_floor - _SELU_FLOOR * (1 - p)) * scale


def _feature_alpha_dropout(words: Words, input: Tensor, p: float, train: bool) -> Tensor:
    return _alpha_dropout(words, input, p, train, 2)


def _rrelu(words: Words, input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    if not training:
        raise NotKeyed
    slopes = _unit(words(input.shape)) * (upper - lower) + lower
    return torch.where(input > 0, input, input * slopes.to(input.dtype))


def _attention(
    words: Words,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The fused kernels draw their masks inside, so attention with dropout is written out."""
    if not dropout_p:
        raise NotKeyed
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return dropped(weights, words(weights.shape), dropout_p).to(value.dtype) @ value


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda words, input, *args, **kwargs: input.copy_(function(words, input.clone(), *args, **kwargs))


KEYED: dict[Callable, Callable[..., Tensor]] = {
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
    torch.dropout: _dropout_op,
    torch.dropout_: _in_place(_dropout_op),
    torch.feature_dropout: _feature_dropout,
    torch.feature_dropout_: _in_place(_feature_dropout),
    torch.alpha_dropout: _alpha_dropout,
    torch.alpha_dropout_: _in_place(_alpha_dropout),
    torch.feature_alpha_dropout: _feature_alpha_dropout,
    torch.feature_alpha_dropout_: _in_place(_feature_alpha_dropout),
    torch.rrelu: _rrelu,
    torch.rrelu_: _in_place(_rrelu),
    torch.rand: _rand,
    torch.rand_like: _rand_like,
    torch.randn: _randn,
    torch.randn_like: _randn_like,
    torch.randint: _randint,
    torch.randint_like: _randint_like,
    torch.randperm: _randperm,
    torch.bernoulli: _bernoulli,
    torch.normal: _normal,
    torch.multinomial: _multinomial,
    Tensor.bernoulli: _bernoulli,
    Tensor.bernoulli_: _bernoulli_,
    Tensor.uniform_: _uniform_,
    Tensor.normal_: _normal_,
    Tensor.exponential_: _exponential_,
    Tensor.multinomial: _multinomial,
}
