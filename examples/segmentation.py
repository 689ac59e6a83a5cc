"""A task of your own: label every pixel. Run it as it is, or under either launcher, with any key=value."""

import sys

import numpy as np
import torch
from torch import nn

import xbench

CLASSES, IGNORED = ("background", "disc", "square"), 255


class Shapes:
    """Noisy pictures of a reddish disc and a bluish square. The disc's rim is too close to call, and is ignored."""

    def __init__(self, seeds: range, size: int) -> None:
        self.seeds, self.size = seeds, size

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        rng, places = np.random.default_rng(self.seeds[index]), np.indices((self.size, self.size))
        disc, square = (places - rng.integers(4, self.size - 4, (2, 1, 1)) for _ in range(2))
        mask = np.where(np.hypot(*disc) < 6, 1, np.where(np.abs(square).max(0) < 5, 2, 0))
        image = np.array([[110, 110, 110], [150, 100, 100], [100, 100, 150]])[mask] + rng.normal(
            0, 30, (*mask.shape, 3)
        )
        mask[np.abs(np.hypot(*disc) - 6) < 0.5] = IGNORED
        return {"image": image.clip(0, 255).astype(np.uint8), "mask": mask}


def crop_and_flip(sample: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One draw serves the image and its mask."""
    (top, left), direction = rng.integers(0, 32 - 24 + 1, 2), rng.choice([1, -1])
    return {name: array[top : top + 24, left : left + 24][:, ::direction] for name, array in sample.items()}


class Segmentation(xbench.Task):
    metrics = (xbench.Metric("miou", title="mean IoU", percent=True),)

    def arrays(self, size):
        return {"image": xbench.Array((size, size, 3), "uint8"), "mask": xbench.Array((size, size), "int64")}

    def losses(self, logits, batch):
        """Each image's mean over its own pixels. A mean over the batch's pixels would depend on the batch's cut."""
        by_pixel = nn.functional.cross_entropy(logits, batch["mask"], ignore_index=IGNORED, reduction="none")
        return by_pixel.sum((1, 2)) / (batch["mask"] != IGNORED).sum((1, 2)).clamp(min=1)

    def counts(self, logits, batch):
        known, count = batch["mask"] != IGNORED, len(CLASSES)
        pairs = batch["mask"][known] * count + logits.argmax(1)[known]
        return {"confusion": torch.bincount(pairs, minlength=count**2).view(count, count)}

    def summarize(self, scores, counts):
        confusion = counts["confusion"]
        unions = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
        return {"miou": 100 * np.nanmean(confusion.diagonal() / unions)}


def network() -> nn.Module:
    def block(inputs: int, dilation: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, 16, 3, padding=dilation, dilation=dilation, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
        ]

    return nn.Sequential(*block(3, 1), *block(16, 2), nn.Dropout2d(0.05), nn.Conv2d(16, len(CLASSES), 1))


SETTINGS = ["data.image_size=24", "data.eval_size=32", "train.global_batch=32", "train.epochs=4", "optim.lr=0.02"]
PARTS = {
    "model": network,
    "train_set": Shapes(range(512), 32),
    "val_set": Shapes(range(512, 587), 32),  # whole images: only training samples go through the transform
    "task": Segmentation(),
    "transform": crop_and_flip,
}

if __name__ == "__main__":
    result = xbench.fit(xbench.override(xbench.Config(), [*SETTINGS, "model.bn_group=4", *sys.argv[1:]]), **PARTS)
