"""From a backend's name to its class. Code comes from xbench, a call or an installed package, never from a config."""

import difflib
import importlib
import inspect
import re
from importlib.metadata import EntryPoint, entry_points

from xbench.device.backend import Backend
from xbench.device.eager import EagerBackend
from xbench.errors import UserError, did_you_mean

ENTRY_POINT_GROUP = "xbench.backends"
NAME_PATTERN = r"[A-Za-z][\w-]*"  # nothing that `parity --on` or `sweep --grid` splits at

_BUILT_IN = {"cpu": "native.CpuBackend", "cuda": "native.CudaBackend", "xla": "xla.XlaBackend"}
_registered: dict[str, type[Backend]] = {}


def register_backend(name: str, cls: type[Backend]) -> None:
    """Make `device.backend=<name>` open `cls`, in this process.

    Other processes, such as the command line's, need an entry point instead: see docs/backends.md.

    Args:
        name: A letter, then letters, digits, `_` or `-`. It replaces an earlier call's or an entry point's backend.
        cls: A subclass of `EagerBackend` or `Backend`.

    Raises:
        UserError: The name is malformed or one of xbench's own, or the class is not a complete backend.
    """
    if fault := _fault_in_name(name) or _fault_in_class(cls):
        raise UserError(f"cannot register the backend {name!r}: {fault}")
    _registered[name] = cls


def backend_names() -> list[str]:
    """The built-in names, then the others. Nothing is imported."""
    installed = {entry.name for entry in _installed() if not _fault_in_name(entry.name)}
    return [*_BUILT_IN, *sorted(installed | _registered.keys())]


def check_backend_name(name: str) -> None:
    """Raise UserError unless `device.backend` can have this value."""
    if name == "auto" or name in _BUILT_IN:  # without reading every package's metadata
        return
    known = ["auto", *backend_names()]
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known, 2)
        hint = did_you_mean(close, f"a package adds one through the entry point group {ENTRY_POINT_GROUP}.")
        raise UserError(f"unknown device.backend {name!r}; {hint} The known names are {', '.join(known)}")


def backend_class(name: str) -> type[Backend]:
    """Import the backend of this name, or raise UserError."""
    if name in _BUILT_IN:
        module, _, attribute = _BUILT_IN[name].partition(".")
        return getattr(importlib.import_module(f"xbench.device.{module}"), attribute)
    if name in _registered:
        return _registered[name]
    check_backend_name(name)
    entries = [entry for entry in _installed() if entry.name == name]
    if len(entries) > 1:
        origins = " and ".join(sorted(map(_origin, entries)))
        raise UserError(f"the backend {name} is defined as {origins}; uninstall all but one")
    return _load(entries[0])


def ignored_entry_points() -> dict[str, str]:
    """Each installed backend whose name cannot be used, and why not."""
    faults = {f"{entry.name} = {_origin(entry)}": _fault_in_name(entry.name) for entry in _installed()}
    return {entry: fault for entry, fault in faults.items() if fault}


def _installed() -> list[EntryPoint]:
    return list(entry_points(group=ENTRY_POINT_GROUP))


def _load(entry: EntryPoint) -> type[Backend]:
    subject = f"the backend {entry.name}, {_origin(entry)},"
    try:
        cls = entry.load()
    except Exception as error:  # another package's import can raise anything
        raise UserError(
            f"{subject} does not import ({type(error).__name__}: {error}); "
            "repair that package, or choose another device.backend"
        ) from error
    if fault := _fault_in_class(cls):
        raise UserError(f"{subject} cannot be used: {fault}")
    return cls


def _origin(entry: EntryPoint) -> str:
    return f"{entry.value} of the package {entry.dist.name}" if entry.dist else entry.value


def _fault_in_name(name: str) -> str | None:
    if name == "auto" or name in _BUILT_IN:
        return f"{name} is one of xbench's own names, which cannot be replaced; choose another"
    if not re.fullmatch(NAME_PATTERN, name):
        return "a name is a letter, then letters, digits, _ or -"
    return None


def _fault_in_class(cls: object) -> str | None:
    if not (inspect.isclass(cls) and issubclass(cls, Backend)):
        return f"{cls!r} is not a subclass of xbench.EagerBackend or xbench.Backend"
    missing = sorted(cls.__abstractmethods__)
    if issubclass(cls, EagerBackend):
        missing += [name for name in ("name", "device_type", "collectives") if not hasattr(cls, name)]
    return f"{cls.__name__} must define {', '.join(missing)}" if missing else None
