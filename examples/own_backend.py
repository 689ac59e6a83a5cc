"""A backend outside the package. Run it as it is, or under torch.distributed.run, to check it.

For the command line to find it, name it in your package's pyproject.toml:

    [project.entry-points."xbench.backends"]
    host = "own_backend:HostBackend"
"""

import sys

import xbench


class HostBackend(xbench.EagerBackend):
    """The CPU stands in for your device, so that this runs anywhere."""

    name = "Host processor"
    device_type = "cpu"
    collectives = "gloo"


if __name__ == "__main__":
    xbench.register_backend("host", HostBackend)
    outcomes = xbench.check_backend("host")
    sys.exit(0 if all(outcome.passed for outcome in outcomes) else 1)
