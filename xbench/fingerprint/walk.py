"""Following an object to all the code and values that decide what it does."""

import inspect
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from sys import modules, stdlib_module_names
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from xbench.fingerprint.source import Chain, outside_variables, read_function

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype)
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
_ALBUMENTATIONS_STATE = frozenset({"params", "seed", "processors"})  # set as it runs
_DIGITS = 5  # of a computed tensor: another CPU may round its last ones differently


def fingerprint(part: Any, *, weights: bool = True) -> str:
    """A short hash of the source of the user's code that `part` leads to, and of the values that this code reads.

    Installed packages count by name and public attributes. Without `weights`, a tensor counts by its shape alone.
    If the part's `identity` is a string, the hash is of that string and nothing else.
    """
    return xxhash.xxh3_64_hexdigest(_Walk(weights).describe(part).encode())[:12]


def reachable(part: Any) -> list[Any]:
    """The objects that `part` leads to through attributes, containers, closures and globals."""
    walk = _Walk(weights=False, trusts_identity=False)
    walk.describe(part)
    return [value for value, _ in walk.seen.values()]


class _Walk:
    def __init__(self, weights: bool, trusts_identity: bool = True) -> None:
        self._weights, self._trusts_identity = weights, trusts_identity
        self.seen: dict[int, tuple[Any, str]] = {}  # also keeps them alive, so that no id is used twice

    def describe(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, Enum):
            return f"{type(value).__name__}.{value.name}"
        if isinstance(value, _PLAIN):
            return f"{value:.12g}" if isinstance(value, float) else ascii(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, "itself"
            text = ",".join(map(self.describe, self._parts(value)))
            self.seen[id(value)] = value, xxhash.xxh3_64_hexdigest(text.encode())
        return self.seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Tensor | np.ndarray):
            return tuple(value.shape), self._weights and _contents(value)
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value))
        if isinstance(value, dict) or (isinstance(value, Mapping) and not _is_plumbing(value)):
            return sorted((self.describe(key), self.describe(item)) for key, item in value.items())
        if isinstance(value, ModuleType | BuiltinFunctionType | np.ufunc):
            return (value.__name__,)
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, type):
            return _class_parts(value)
        if self._trusts_identity and isinstance(identity := getattr(value, "identity", None), str):
            return (identity,)
        return _function_parts(value) if isinstance(value, FunctionType) else _instance_parts(value)


def _contents(array: Tensor | np.ndarray) -> str:
    values = np.asarray(array.detach().cpu().double() if isinstance(array, Tensor) else array)
    if values.dtype.kind == "f":
        mantissas, exponents = np.frexp(values.astype(np.float64))
        values = np.ldexp(mantissas.round(_DIGITS), exponents)
    return "" if values.dtype.hasobject else xxhash.xxh3_64_hexdigest(values.tobytes())


def _function_parts(function: FunctionType) -> Iterable[Any]:
    if _is_installed(function.__code__.co_filename):
        return function.__qualname__, getattr(function, "__wrapped__", None)
    text, chains = read_function(function)
    variables = outside_variables(function)
    read = [_follow(variables, steps) for steps in chains if steps[0] in variables]
    return text, function.__defaults__, function.__kwdefaults__, *read


def _follow(value: Any, steps: Chain) -> Any:
    """Only what the code takes counts, so that `args.gamma` does not bring in `args.out_dir`."""
    for step in steps:
        if isinstance(value, ModuleType) and _is_installed_module(value.__name__):
            return value.__name__
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        if step not in members:
            break
        value = members[step]
    return value


def _class_parts(kind: type, without: str = "") -> list[Any]:
    if _is_installed_module(kind.__module__):
        return [kind.__qualname__]
    members = {
        name: member
        for name, member in vars(kind).items()
        if not name.startswith("__") or (isinstance(member, FunctionType) and not _is_generated(member))
    }
    members.pop(without, None)
    return [members, *(_class_parts(base, without) for base in kind.__bases__)]


def _is_generated(method: FunctionType) -> bool:
    """As a dataclass's are. They have no source, and do only what the fields say."""
    return inspect.unwrap(method).__code__.co_filename == "<string>"


def _is_plumbing(value: Any) -> bool:
    """The standard library's loggers, files and paths differ between two starts of a script, and change no result."""
    in_stdlib = type(value).__module__.partition(".")[0] in stdlib_module_names
    return in_stdlib and not isinstance(value, Namespace | SimpleNamespace)


def _instance_parts(value: Any) -> Iterable[Any]:
    if _is_plumbing(value):
        return (type(value),)
    attributes = dict(getattr(value, "__dict__", {}))
    attributes |= {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    attributes |= _as_far_as_read(attributes, _chains_from_self(value.__class__))
    hidden = _MODULE_BOOKKEEPING if isinstance(value, nn.Module) else frozenset()
    if hasattr(type(value), "set_random_seed"):
        hidden |= _ALBUMENTATIONS_STATE
    if _is_installed_module(type(value).__module__):
        hidden |= {name for name in attributes if name.startswith("_")}
    shown = {name: item for name, item in attributes.items() if name not in hidden}
    code = _class_parts(type(value), without="__init__")  # what the constructor did is in the attributes
    if not isinstance(value, nn.Module):
        return code, shown
    hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
    frozen = [name for name, parameter in value.named_parameters(recurse=False) if not parameter.requires_grad]
    return code, shown, list(value._modules.items()), value._parameters, value._buffers, hooks, frozen


@lru_cache(maxsize=256)
def _chains_from_self(kind: Any) -> list[Chain]:
    """What the user's methods, other than the constructor, take of `self`."""
    members = (vars(base).items() for base in kind.__mro__ if not _is_installed_module(base.__module__))
    functions = [getattr(member, "fget", member) for name, member in chain(*members) if name != "__init__"]
    methods = [inspect.unwrap(each) for each in functions if isinstance(each, FunctionType) and not _is_generated(each)]
    return [steps[1:] for method in methods for steps in read_function(method)[1] if steps[0] == "self"]


def _as_far_as_read(attributes: dict[str, Any], chains: list[Chain]) -> dict[str, Any]:
    """Of a bag of settings such as `self.args`, the entries that are read; unless `self` is handed on whole."""
    narrowed: dict[str, Any] = {}
    for steps in chains if all(chains) else ():
        if steps[0] in attributes and not callable(attributes[steps[0]]):
            narrowed.setdefault(steps[0], []).append(_follow(attributes, steps))
    return narrowed


def _is_installed_module(name: str) -> bool:
    """A module without a file is built in, unless it is the prompt or the notebook."""
    file = getattr(modules.get(name), "__file__", None)
    return _is_installed(file) if file else name in modules and name != "__main__"


@cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    if file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(path.is_relative_to(home) for home in (sysconfig.get_path("stdlib"), Path(__file__).parents[1]))
