"""Following an object to all the code and values that decide what it does."""

import inspect
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import is_dataclass
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache, cached_property, lru_cache, partial, partialmethod
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from sys import modules, stdlib_module_names
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from xbench.fingerprint.arrays import describe_values
from xbench.fingerprint.source import Chain, inner_imports, outside_variables, read_function

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, Fraction, Decimal)
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
_ALBUMENTATIONS_STATE = frozenset({"params", "seed", "processors"})  # set as it runs
_DEEPEST = 200  # Python's stack is the limit


def fingerprint(part: Any, weights: Iterable[Any] = ()) -> str:
    """A short hash of the source of the user's code that `part` leads to, and of the values that this code reads.

    Installed packages count by name and public attributes, and the tensors among `weights` by their shape alone.
    If the part's `identity` is a string, the hash is of that string and nothing else.
    """
    shapes_only = set(map(id, weights))
    walk = _Walk(reads_values=lambda array: id(array) not in shapes_only)
    return xxhash.xxh3_64_hexdigest(walk.describe(part).encode())[:12]


def reachable(part: Any) -> list[Any]:
    """The objects that `part` leads to through attributes, containers, closures and globals."""
    walk = _Walk(reads_values=lambda array: False, trusts_identity=False)
    walk.describe(part)
    return [value for value, _ in walk.seen.values()]


def is_albumentations(value: Any) -> bool:
    return hasattr(type(value), "set_random_seed")


class _Walk:
    def __init__(self, reads_values: Callable[[Any], bool], trusts_identity: bool = True) -> None:
        self._reads_values, self._trusts_identity = reads_values, trusts_identity
        self.seen: dict[int, tuple[Any, str]] = {}  # also keeps them alive, so that no id is used twice

    def describe(self, value: Any, depth: int = 0) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _PLAIN) and not isinstance(value, Enum):
            return f"{value:.12g}" if isinstance(value, float) else ascii(value)
        if id(value) not in self.seen and depth < _DEEPEST:
            self.seen[id(value)] = value, "itself"
            texts = [self.describe(part, depth + 1) for part in self._parts(value)]
            text = ",".join(sorted(texts) if isinstance(value, Set | Mapping) else texts)
            self.seen[id(value)] = value, xxhash.xxh3_64_hexdigest(text.encode())
        return self.seen.get(id(value), (value, "too deep"))[1]

    def _parts(self, value: Any) -> Iterable[Any]:
        if is_lazy(value):
            return ()
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return list(value.flat)
        if isinstance(value, Tensor | np.ndarray):
            hooks = list((getattr(value, "_backward_hooks", None) or {}).values())
            return tuple(value.shape), self._reads_values(value) and describe_values(_as_numpy(value)), *hooks
        if isinstance(value, Enum):
            return value.name, value.value
        if isinstance(value, list | tuple | set | frozenset):
            return [*value, type(value)] if callable(value) else value
        if isinstance(value, dict) or (isinstance(value, Mapping) and not _is_plumbing(value)):
            return list(value.items())
        if isinstance(value, ModuleType | np.ufunc):
            return (value.__name__,)
        if isinstance(value, BuiltinFunctionType):
            return value.__name__, None if isinstance(value.__self__, ModuleType) else value.__self__
        if isinstance(value, partial | partialmethod):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, property | cached_property):
            return (_getter(value),)
        if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):
            return getattr(value, "code", None), list(value.children()) if isinstance(value, nn.Module) else None
        if isinstance(value, type):
            return _class_parts(value)
        declares = self._trusts_identity and inspect.getattr_static(value, "identity", None) is not None
        if declares and isinstance(value.identity, str):
            return (value.identity,)
        return _function_parts(value) if isinstance(value, FunctionType) else _instance_parts(value)


def _as_numpy(array: Tensor | np.ndarray) -> np.ndarray:
    if not isinstance(array, Tensor):
        return array
    dense = array.detach().cpu().to_dense()
    return (dense.double() if dense.is_floating_point() else dense).numpy()


def _getter(member: Any) -> Any:
    """The function behind a property, or else the member itself."""
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, cached_property) else member


def _function_parts(function: FunctionType) -> Iterable[Any]:
    if _is_installed(function.__code__.co_filename):
        return function.__qualname__, getattr(function, "__wrapped__", None)
    text, chains = read_function(function)
    variables = outside_variables(function)
    read = [_follow(variables, steps) for steps in chains if steps[0] in variables]
    return text, function.__defaults__, function.__kwdefaults__, *read, *_imported_by(function)


def _imported_by(function: FunctionType) -> Iterator[Any]:
    """What it imports from the user's own modules. They are loaded now, as they would be at its first call."""
    with suppress(ImportError):
        for module, names in inner_imports(function):
            spec = find_spec(module.partition(".")[0]) if module != "__main__" else None
            if spec and spec.origin not in ("built-in", "frozen") and not _is_installed(spec.origin or "."):
                yield [vars(import_module(module)).get(name) for name in names]


def _follow(value: Any, steps: Chain) -> Any:
    """Only what the code takes counts, so that `args.gamma` does not bring in `args.out_dir`."""
    for step in steps:
        if isinstance(value, ModuleType) and _is_installed_module(value.__name__):
            return value.__name__
        members = value if isinstance(value, Mapping) else _attributes(value)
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
        return type(value), inspect.getattr_static(value, "__wrapped__", None)  # as behind an lru_cache
    attributes = _as_far_as_read(_attributes(value), value.__class__)
    hidden = _MODULE_BOOKKEEPING if isinstance(value, nn.Module) else frozenset()
    if is_albumentations(value):
        hidden |= _ALBUMENTATIONS_STATE
    if _is_installed_module(type(value).__module__):
        hidden |= {name for name in attributes if name.startswith("_") and name != "_additional_targets"}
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
    functions = [_getter(member) for name, member in chain(*members) if name != "__init__"]
    methods = [inspect.unwrap(each) for each in functions if isinstance(each, FunctionType) and not _is_generated(each)]
    return [steps[1:] for method in methods for steps in read_function(method)[1] if steps[0] == "self"]


def _attributes(value: Any) -> dict[str, Any]:
    """Without running a `__getattr__`, which may raise anything."""
    attributes = {}
    for name in ("__dict__", *getattr(type(value), "__slots__", ())):
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return {**attributes.pop("__dict__", {}), **attributes}


def _as_far_as_read(attributes: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Of a bag of settings such as `self.args`, the entries that are read; unless other code may read `self`."""
    chains = _chains_from_self(kind)
    libraries = {base.__name__ for base in kind.__mro__ if _is_installed_module(base.__module__)}
    if not chains or not all(chains) or libraries - {"Module", "Task", "object"}:
        return attributes
    bags = {name for name, item in attributes.items() if _is_bag(item)}
    read = {name: [_follow(attributes, steps) for steps in chains if steps[0] == name] for name in bags}
    return attributes | read


def _is_bag(value: Any) -> bool:
    return not callable(value) and (
        isinstance(value, Mapping | Namespace | SimpleNamespace) or is_dataclass(type(value))
    )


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
