"""Reading the optimised graphs that XLA's compiler dumps: what each device runs, after partitioning."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
_COLLECTIVE = re.compile(rf"^\s*(?:ROOT )?\S+ = (.*?) ({_KINDS})(?:-done)?\(", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


def dump_flags(folder: Path | str) -> str:
    """For XLA_FLAGS, before the runtime starts."""
    return f"--xla_dump_to={folder} --xla_dump_hlo_as_text"


@dataclass(frozen=True)
class Collective:
    kind: str
    elements: int  # of its result, on one device
    size: int  # in bytes


@dataclass(frozen=True)
class Graph:
    path: Path

    def collectives(self) -> list[Collective]:
        found = []
        for result, kind in _COLLECTIVE.findall(self.path.read_text()):
            arrays = [(math.prod(map(int, re.findall(r"\d+", shape))), bits) for bits, shape in _ARRAY.findall(result)]
            size = sum(count * int(bits or 8) // 8 for count, bits in arrays)
            found.append(Collective(kind, sum(count for count, _ in arrays), size))
        return found

    def memory(self) -> int | None:
        """The bytes that the compiler sets aside on one device: inputs, outputs and temporaries."""
        report = self.path.with_name(f"{self.path.stem}-buffer-assignment.txt")
        sizes = re.findall(r"^allocation \d+: size (\d+)", report.read_text(), re.MULTILINE) if report.exists() else []
        return sum(map(int, sizes)) or None


def graphs(folder: Path | str) -> list[Graph]:
    """In the order of their compilation."""
    return [Graph(path) for path in sorted(Path(folder).glob("*after_optimizations.txt"))]
