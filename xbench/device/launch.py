"""`launch_xla.py`: choose XLA's devices, then become the script."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

DEVICES_VARIABLE = "XBENCH_XLA_DEVICES"  # empty: take all that there are

_MOST_CPU_DEVICES = 256
_PCI = Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR = "0x1ae0"
_TPU_DEVICES = {"0x0027", "0x005e", "0x0063", "0x0062", "0x006f", "0x0076"}


def pci_devices(fact: str, pci: Path | None = None) -> Iterator[tuple[str, str]]:
    """Each device's vendor, and its `device` or `class` number."""
    for device in (pci or _PCI).glob("*"):
        yield (device / "vendor").read_text().strip(), (device / fact).read_text().strip()


def runtime_device(pci: Path | None = None) -> str:
    """`TPU` if one is attached, else `CPU`. It reads what torch_xla reads, without its start-up time."""
    has_tpu = any(vendor == _GOOGLE_VENDOR and model in _TPU_DEVICES for vendor, model in pci_devices("device", pci))
    return "TPU" if has_tpu else "CPU"


def launcher(backend: str, devices: int | None) -> list[str]:
    """The start of a command that runs a script, or `-m` and a module, on this machine's devices."""
    if backend == "xla":
        return [sys.executable, "-m", "xbench.device", *(["--num-devices", str(devices)] if devices else [])]
    if devices and devices > 1:
        local = ["--standalone", "--local-addr", "127.0.0.1", "--nproc_per_node", str(devices)]
        return [sys.executable, "-m", "torch.distributed.run", *local]
    return [sys.executable]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="launch_xla.py", description="Run a script on the TPU, or without one on XLA's CPU devices."
    )
    parser.add_argument("--num-devices", type=int, metavar="N", help="checked against the TPU; default: all, or 1 CPU")
    parser.add_argument("-m", dest="module", action="store_true", help="the script is a module, such as xbench")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args(argv)
    if args.num_devices is not None and args.num_devices < 1:
        parser.error("--num-devices must be at least 1")
    if not args.module and not Path(args.script).is_file():
        parser.error(f"there is no script {args.script}")

    environment = dict(os.environ, **{DEVICES_VARIABLE: str(args.num_devices or "")})
    if environment.setdefault("PJRT_DEVICE", runtime_device()) == "CPU":
        count = args.num_devices or 1
        if count > _MOST_CPU_DEVICES:
            parser.error(f"--num-devices can be at most {_MOST_CPU_DEVICES} without a TPU")
        environment["CPU_NUM_DEVICES"] = str(count)
        reason = "PJRT_DEVICE=CPU" if "PJRT_DEVICE" in os.environ else "no TPU found"
        with suppress(OSError):  # a run does not need its stderr
            print(f"launch_xla: {reason}, so using {count} XLA CPU device(s)", file=sys.stderr, flush=True)
    # The same process goes on, so signals and the exit status need no forwarding.
    os.execve(sys.executable, [sys.executable, *["-m"] * args.module, args.script, *args.arguments], environment)
