"""Which backends work on this machine."""

from dataclasses import dataclass

from xbench.device.registry import backend_class, backend_names, ignored_entry_points
from xbench.errors import UserError


@dataclass(frozen=True)
class BackendStatus:
    name: str
    works: bool
    detail: str


def survey() -> list[BackendStatus]:
    """Try each backend, built in or not. One that fails does not stop the others."""
    ignored = [BackendStatus(entry, False, fault) for entry, fault in ignored_entry_points().items()]
    return [*map(_status, backend_names()), *ignored]


def _status(name: str) -> BackendStatus:
    try:
        return BackendStatus(name, True, backend_class(name).self_test())
    except UserError as error:
        return BackendStatus(name, False, str(error))
    except Exception as error:  # another package's backend can raise anything
        return BackendStatus(name, False, f"{type(error).__name__}: {error}")
