"""The demo with a loss and an augmentation of your own. Run it as it is, or under either launcher."""

import sys

import torch
from torchvision.transforms import v2

import xbench


def focal_loss(logits: torch.Tensor, targets: torch.Tensor, gamma: float = 2.0) -> torch.Tensor:
    """One value a sample. `targets` has a row for each sample, already mixed and smoothed."""
    log_p = logits.log_softmax(1)
    return -(targets * (1 - log_p.exp()) ** gamma * log_p).sum(1)


transform = v2.Compose([v2.RandomCrop(28, padding=2), v2.RandomHorizontalFlip(), v2.ColorJitter(brightness=0.2)])

if __name__ == "__main__":
    config = xbench.load_config("demo", ["train.epochs=3", *sys.argv[1:]])
    result = xbench.fit(config, loss=focal_loss, transform=transform)
