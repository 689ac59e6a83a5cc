"""The photos and the command of fixtures/run-v1-finetune, which the first release stopped after step 2.

fixtures/run-v1-finetune-continued has the steps that it went on to.
"""

import numpy as np
from PIL import Image

COMMAND = (
    *("train", "--config", "finetune", "data.root=photos", "run.dir=run", "device.backend=cpu", "data.workers=0"),
    *("model.name=vit_tiny_patch16_224", "model.pretrained=false", "model.args={depth: 1, embed_dim: 6, num_heads: 1}"),
    *("data.image_size=16", "train.global_batch=2", "train.epochs=2", "run.keep_checkpoints=1"),
)


def write_photos(root):
    """They are larger than today's recipe allows, and have a table beside them that disagrees with their folders."""
    y, x = np.indices((520, 530))
    for number, name in enumerate(["train/a/0", "train/a/1", "train/b/2", "train/b/3", "val/a/4", "val/b/5"]):
        path = root / f"{name}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((x * y * (number + 1) // 97 % 256).astype(np.uint8)).save(path)
    (root / "train/metadata.csv").write_text("file_name,label\na/0.bmp,x\na/1.bmp,y\nb/2.bmp,x\nb/3.bmp,y\n")
