"""The processes that share a BatchNorm group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor


@dataclass
class Team:
    ranks: range
    position: int  # of this process among them
    group: Any

    def add_up(self, tensor: Tensor) -> None:
        """In place, over the team's processes and no others."""
        dist.all_reduce(tensor, group=self.group)


@contextmanager
def joined_team(teams: Sequence[range], rank: int, timeout: timedelta) -> Iterator[Team | None]:
    """Every process must enter this. One that has its groups to itself gets None."""
    groups = {ranks: dist.new_group(list(ranks), timeout) for ranks in teams if len(ranks) > 1}
    team = next((Team(ranks, ranks.index(rank), groups[ranks]) for ranks in groups if rank in ranks), None)
    groups.clear()
    yield team
    if team:
        team.group = None  # it ends with the world's group, and its threads with its last reference
