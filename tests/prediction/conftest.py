import shutil

import pytest

from tests.data.support import encoded, picture
from tests.prediction.support import CLASSES, xbench
from tests.support import RESNET, train

SETTINGS = ("train.global_batch=16", "train.epochs=4", "train.eval_every=1", "schedule.warmup_steps=1")
SETTINGS += ("data.crop_pct=0.8", "data.std=[0.2,0.3,0.4]", "data.image_size=42")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for split in ("train", "val"):
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for number in range(4):
                seed = 10 * label + number + 100 * (split == "val")
                (root / split / name / f"{number}.jpg").write_bytes(encoded(picture(seed)))
    return root


def train_and_lose_the_data(folder, photos, *settings):
    shutil.copytree(photos, folder / "data")
    run = train(folder / "run", f"data.root={folder / 'data'}", *SETTINGS, *settings)
    shutil.rmtree(folder / "data")
    xbench("export", run.dir, "--out", folder / "export")
    return run


@pytest.fixture(scope="session")
def vit(tmp_path_factory, photos):
    """Its export lies beside it."""
    settings = ("optim.lr=0.03", "train.ema_decay=0.5", "train.best_by=loss")
    return train_and_lose_the_data(tmp_path_factory.mktemp("vit"), photos, *settings)


@pytest.fixture(scope="session")
def resnet(tmp_path_factory, photos):
    return train_and_lose_the_data(tmp_path_factory.mktemp("resnet"), photos, *RESNET)


@pytest.fixture(scope="session")
def export(vit):
    return vit.dir.with_name("export")


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    """A folder of 11 images, and their paths in order."""
    folder = tmp_path_factory.mktemp("new")
    files = [folder / f"photo {number}.jpg" for number in range(11)]
    for number, file in enumerate(files):
        file.write_bytes(encoded(picture(500 + number, 50 + 5 * number, 90 - 3 * number)))
    return folder, files
