"""Cutting the global batch into processes and passes. No cut changes what a slot holds."""

import math
from dataclasses import dataclass
from itertools import pairwise

from xbench.config.schema import Config
from xbench.errors import UserError
from xbench.words import counted

_USUAL_BN_GROUP = 32
_LARGEST_EXACT_BATCH = 32


def steps_per_epoch(images: int, global_batch: int) -> int:
    return max(1, images // global_batch)


def share(total: int, parts: int, index: int) -> range:
    """Part `index` of `range(total)` cut into `parts` runs whose lengths differ by at most one."""
    return range(total * index // parts, total * (index + 1) // parts)


def bn_group(config: Config) -> int:
    """How many neighbouring slots share BatchNorm statistics; a function of the recipe alone."""
    batch, group = config.train.global_batch, config.model.bn_group
    divisors = [size for size in range(2, batch + 1) if batch % size == 0] or [1]
    nearest = min(divisors, key=lambda size: abs(math.log(size / (group or _USUAL_BN_GROUP))))
    if group and batch % group:
        raise UserError(f"model.bn_group={group} must divide train.global_batch={batch}; {nearest} does")
    return group or nearest


@dataclass(frozen=True)
class BatchCut:
    """For each process, the slots of the global batch in each of its passes."""

    global_batch: int
    devices: int
    passes: tuple[tuple[range, ...], ...]
    padded_rows: int | None = None  # where shapes must not vary, every pass is padded to this

    def slots(self, rank: int) -> range:
        return range(self.passes[rank][0].start, self.passes[rank][-1].stop)

    @property
    def accumulation(self) -> int:
        return max(map(len, self.passes))

    @property
    def rows(self) -> int:
        """The most samples that one process puts through the model at once."""
        return self.padded_rows or max(len(slots) for passes in self.passes for slots in passes)

    @property
    def micro_batch(self) -> int:
        return self.rows * len(self.passes) // self.devices


def cut_batch(config: Config, processes: int, devices: int, *, static: bool = False, group: int = 1) -> BatchCut:
    """Cut the batch without cutting a BatchNorm `group`; `static` asks for one shape in every pass."""
    batch, limit = config.train.global_batch, config.train.micro_batch
    if config.device.exact:
        return _exact(config, processes, group)
    groups = batch // group
    if groups < processes:
        unit = f"{counted(groups, 'BatchNorm group')} of {group}" if group > 1 else counted(batch, "sample")
        smaller = ", or lower model.bn_group (which changes the recipe)" if group > 1 else ""
        raise UserError(
            f"train.global_batch={batch} holds {unit}, too few for {processes} processes; "
            f"use at most {counted(groups, 'process', 'processes')}{smaller}"
        )
    local = devices // processes
    unit_rows = math.lcm(group, local)
    if limit and limit * local < unit_rows:
        raise UserError(
            f"train.micro_batch={limit} cannot hold a BatchNorm group of {group}; "
            f"raise it to {unit_rows // local}, or lower model.bn_group (which changes the recipe)"
        )
    shares = [share(groups, processes, rank) for rank in range(processes)]
    units = math.ceil(max(map(len, shares)) * group / unit_rows)
    count = math.ceil(units / (limit * local // unit_rows)) if limit else 1
    rows = math.ceil(units / count) * unit_rows
    passes = [_pieces(range(part.start * group, part.stop * group), rows, count) for part in shares]
    if static:
        return BatchCut(batch, devices, tuple(passes), rows)
    return BatchCut(batch, devices, tuple(tuple(filter(None, rank_passes)) for rank_passes in passes))


def _pieces(slots: range, rows: int, count: int) -> tuple[range, ...]:
    edges = [min(slots.start + index * rows, slots.stop) for index in range(count + 1)]
    return tuple(range(start, stop) for start, stop in pairwise(edges))


def _exact(config: Config, processes: int, group: int) -> BatchCut:
    """The passes are the same for every process count; only who runs them changes."""
    batch, limit, rows = config.train.global_batch, config.train.micro_batch, config.device.exact_batch
    if rows is None:
        wanted = min(math.ceil(batch / 8), _LARGEST_EXACT_BATCH, limit or batch)
        rows = max(1, wanted // group) * group
    if rows % group:
        raise UserError(f"device.exact_batch={rows} must be a multiple of model.bn_group ({group})")
    if limit and rows > limit:
        raise UserError(
            f"exact mode runs {rows} samples a pass, more than train.micro_batch={limit}; "
            f"raise that, or lower {'model.bn_group' if rows == group else 'device.exact_batch'}"
        )
    leaves = _pieces(range(batch), rows, math.ceil(batch / rows))
    if processes > len(leaves):
        raise UserError(
            f"device.exact cuts the batch of {batch} into {len(leaves)} passes of {rows}, so it runs on "
            f"1 to {len(leaves)} processes, not {processes}. For more, lower "
            f"{'model.bn_group' if rows == group > 1 else 'device.exact_batch'} in every run that must match"
        )
    owners = (share(len(leaves), processes, rank) for rank in range(processes))
    return BatchCut(batch, processes, tuple(leaves[owned.start : owned.stop] for owned in owners))
