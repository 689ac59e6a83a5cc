"""Running the command, and what plain timm says of the same files."""

import csv
import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from PIL import Image

from xbench.cli import main

CLASSES = ("=cat", "crème brûlée", "dog", "sea lion")


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return rows_of(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def xbench(*args, status=0) -> Done:
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        done = Done(main(list(map(str, args))), out.getvalue(), err.getvalue())
    assert done.status == status, done.err
    return done


def predict(*args, status=0, backend="cpu") -> Done:
    """Settings among `args` win."""
    model, *rest = args
    return xbench("predict", model, f"device.backend={backend}", "data.workers=0", *rest, status=status)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@torch.no_grad()
def by_timm(folder: Path, files):
    """The logits, and what the classifier was given."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    seen = []
    model.get_classifier().register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    logits = model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files]))
    return logits, seen[0]


def edited_export(export: Path, copy: Path, **entries) -> Path:
    """A copy with other top-level entries in its config.json. None removes one."""
    copy.mkdir()
    (copy / "model.safetensors").symlink_to(export / "model.safetensors")
    config = json.loads((export / "config.json").read_text()) | entries
    (copy / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return copy
