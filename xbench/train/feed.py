"""From a batch's arrays, as the loader made them, to what a task is handed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from xbench.config.schema import DataConfig, ResolvedConfig, label_smoothing
from xbench.data.arrays import Declaration
from xbench.device import Backend
from xbench.device.tracing import Tensors
from xbench.tasks.losses import as_rows, mixed_targets


class Normalise:
    """The only thing that the device does to the pixels: NHWC uint8 to NCHW floats. Without a backend, on the host."""

    def __init__(self, data: DataConfig, backend: Backend | None) -> None:
        mean, std = (torch.tensor(values).view(1, 3, 1, 1) * 255 for values in (data.mean, data.std))
        self.mean, self.std = (mean.to(backend.device), std.to(backend.device)) if backend else (mean, std)
        self.dtype = backend.precision.dtype if backend else torch.float32
        self.channels_last = backend is not None and backend.channels_last

    def __call__(self, images: Tensor) -> Tensor:
        """What is not RGB pixels stays as it is, in the model's type if it is floats."""
        if images.is_floating_point():
            return images.to(self.dtype)
        if images.dtype != torch.uint8 or images.shape[3:] != (3,):
            return images
        x = images.permute(0, 3, 1, 2)
        x = x if self.channels_last else x.contiguous()
        return ((x.float() - self.mean) / self.std).to(self.dtype)


class Feed:
    def __init__(
        self, config: ResolvedConfig, backend: Backend | None, classes: int | None, own: Declaration | None = None
    ) -> None:
        """It normalises the `image`, and adds the `target`.

        Args:
            backend: None for batches on the host.
            classes: The width of the `target` to add. None adds none, as for a task's own arrays.
            own: The arrays that a script's task is handed. It gets copies, which it may edit, and they have
                their declared types although XLA is sent int64 as int32.
        """
        self._config, self._classes, self._own = config, classes, own or {}
        self._normalise = Normalise(config.data, backend)
        self._smoothing = label_smoothing(config)
        self._answers = 2 if config.train.task == "multilabel" else None

    def on(self, backend: Backend) -> "Feed":
        return Feed(self._config, backend, self._classes, self._own)

    def __call__(self, arrays: Mapping[str, Tensor]) -> Tensors:
        batch = dict(arrays)
        for name, declared in self._own.items():
            if name in batch:
                batch[name] = batch[name].to(getattr(torch, declared.dtype), copy=True)
        if "image" in batch:
            batch["image"] = self._normalise(batch["image"])
        if self._classes and "lam" in batch:
            labels = arrays["label"], arrays["partner_label"]
            batch["target"] = mixed_targets(*labels, batch["lam"], self._classes, self._smoothing, self._answers)
        elif self._classes:
            batch["target"] = as_rows(arrays["label"], self._classes).clone()
        return batch


def blank_arrays(declaration: Declaration, rows: int) -> Tensors:
    return {
        name: torch.zeros(rows, *shape, dtype=getattr(torch, dtype)) for name, (shape, dtype) in declaration.items()
    }


def in_float32(output: Any) -> Any:
    """Losses and scores are computed in float32, whatever the model ran in."""
    if isinstance(output, Tensor):
        return output.float() if output.is_floating_point() else output
    return tree_map_only(Tensor, in_float32, output)


def send_padded(backend: Backend, arrays: Tensors, rows: int) -> Tensors:
    """A backend that compiles for one shape always gets `rows` samples."""
    fixed_rows = rows if backend.hardware.static_shapes else None
    sent = backend.send(*(padded(array, fixed_rows, array[0]) for array in arrays.values()))
    return dict(zip(arrays, sent, strict=True))


def padded(tensor: Tensor, rows: int | None, filler: Tensor) -> Tensor:
    """With copies of the row `filler` up to `rows`."""
    missing = rows - len(tensor) if rows else 0
    return torch.cat([tensor, filler.expand(missing, *tensor.shape[1:])]) if missing else tensor
