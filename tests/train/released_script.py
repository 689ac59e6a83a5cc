"""A script for the first release, with its own model and a random split.

With commit f977b36, `train.stop_at_step=3` made fixtures/run-v1-own, and a whole run the steps in run-v1-own-continued.
"""

import sys

import numpy as np
import torch
from torch import nn

import xbench


class Greys:
    classes = ("dark", "light")

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return ((np.arange(48).reshape(4, 4, 3) * index) % 100 + 150 * (index % 2)).astype(np.uint8), index % 2


def model():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(48, 2))


def main(*overrides):
    settings = ["data.image_size=4", "train.global_batch=8", "train.epochs=2", "data.workers=0", "device.backend=cpu"]
    train_set, val_set = (torch.utils.data.Subset(Greys(), part) for part in (range(24), range(24, 30)))
    config = xbench.override(xbench.Config(), [*settings, "augment.mixup=0.8", *overrides])
    return xbench.fit(config, model=model, train_set=train_set, val_set=val_set)


if __name__ == "__main__":
    main(*sys.argv[1:])
