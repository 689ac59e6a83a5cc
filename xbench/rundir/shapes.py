"""Checking stored JSON against the type that describes it."""

from functools import cache
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

_hints = cache(get_type_hints)


def misfit(value: Any, shape: Any, where: str = "") -> str | None:
    """The first thing that keeps `value` from having the type `shape`, or None. Further keys are allowed."""
    origin, arguments = get_origin(shape), get_args(shape)
    if origin is UnionType:
        problems = [misfit(value, option, where) for option in arguments]
        return problems[0] if all(problems) else None
    if not _is_of_kind(value, shape):
        return f"{where} cannot be {value!r:.40}"
    parts: list[tuple[Any, Any, str]] = []
    if is_typeddict(shape):
        prefix = f"{where}." if where else ""
        if missing := sorted(shape.__required_keys__ - value.keys()):
            return f"it lacks {prefix}{missing[0]}"
        parts = [(value[key], inner, prefix + key) for key, inner in _hints(shape).items() if key in value]
    elif origin is dict:
        parts = [(item, arguments[1], f"{where}.{key}") for key, item in value.items()]
    elif origin is list:
        parts = [(item, arguments[0], f"{where}[{index}]") for index, item in enumerate(value)]
    return next(filter(None, (misfit(*part) for part in parts)), None)


def _is_of_kind(value: Any, shape: Any) -> bool:
    if get_origin(shape) is Literal:
        return value in get_args(shape)
    if shape is float:
        return type(value) in (int, float)
    return shape is Any or type(value) is (dict if is_typeddict(shape) else get_origin(shape) or shape)
