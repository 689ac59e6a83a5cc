"""`python -m xbench.conformance NAME`: exits 1 if a check fails."""

import argparse
import sys
from collections.abc import Sequence

from xbench.conformance import CHECKS, check_backend
from xbench.errors import XbenchError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m xbench.conformance",
        description="Check a backend against plain torch on the CPU. For several devices, start it with a launcher.",
    )
    parser.add_argument("name", metavar="NAME", help="a value of device.backend")
    parser.add_argument("--only", action="append", metavar="CHECK", help=f"one of {', '.join(CHECKS)}; repeat it")
    args = parser.parse_args(argv)
    try:
        outcomes = check_backend(args.name, only=args.only)
    except XbenchError as error:
        print(f"xbench: error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    return 0 if all(outcome.passed for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
