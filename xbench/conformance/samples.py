"""Inputs for the checks, which every process draws alike without touching torch's global generator."""

import torch
from torch import Tensor, nn

from xbench.device import Backend

FEATURES = 5


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Uniform in [-1, 1), and the same on any host."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**23), 2**23, shape, generator=generator) / 2**23


def rows_of_this_process(backend: Backend, whole: Tensor) -> Tensor:
    return whole.chunk(backend.world.size)[backend.world.rank]


class SmallModel(nn.Module):
    """Gives a loss for each row of `FEATURES` values."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Parameter(noise(FEATURES, 4, seed=1))
        self.output = nn.Parameter(noise(4, seed=2))
        self.unused = nn.Parameter(noise(3, seed=3))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows @ self.hidden).relu() * self.output).sum(1).square()
