"""The checks that every backend must pass, built in or not. See docs/backends.md."""

from xbench.conformance.suite import CHECKS, Outcome, check_backend

__all__ = ["CHECKS", "Outcome", "check_backend"]
