import os
import pickle
import shutil
import struct
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torchvision.datasets import ImageFolder

from tests.data.support import CLASSES, DEIT, encoded, hashes, make_config, picture
from xbench.data import from_dataset, open_split
from xbench.data.sources import listing
from xbench.data.sources.demo import FOLDER as DEMO_FOLDER
from xbench.errors import UserError


def opened(root, split="train", *settings, classes=None):
    return open_split(make_config(root, *settings).data, split, classes)


def put(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(picture(9)) if content is None else content)


def test_the_demo_is_balanced_small_and_held_out():
    train, val = opened("demo"), opened("demo", "val")
    assert np.bincount(train.labels).tolist() == [900] * 10
    assert np.bincount(val.labels).tolist() == [150] * 10
    assert {train.read(i).tobytes() for i in range(9000)}.isdisjoint(val.read(i).tobytes() for i in range(1500))
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) <= 5_000_000


def test_litter_changes_nothing(root, photos):
    for name in (
        *(".ipynb_checkpoints/a.jpg", "__MACOSX/class2/._a.jpg", "class2/._class2_0.jpg", "class2/.DS_Store"),
        *("class2/Thumbs.db", "class2/@eaDir/a.jpg/thumb.jpg", "Zebra/.ipynb_checkpoints/a.jpg", "notes/labels.txt"),
        *("desktop.ini", "class2.tar", "class2/a.jpg:Zone.Identifier"),
    ):
        put(root / "train" / name)
    (root / "train/empty").mkdir()
    (root / "train/class2/loop").symlink_to(root / "train")
    assert opened(root).classes == CLASSES
    assert opened(root).fingerprint == opened(photos).fingerprint


def test_nested_folders_and_a_png_named_jpeg(root):
    before = hashes(make_config(root, *DEIT))
    (root / "train/Zebra").rename(root / "images")
    (root / "train/Zebra").mkdir()
    (root / "images").rename(root / "train/Zebra/images")
    path = root / "train/class2/class2_0.jpg"
    put(path.with_suffix(".JPEG"), encoded(ImageFolder(root / "train").loader(path), "PNG"))
    path.unlink()
    assert hashes(make_config(root, *DEIT)) == before


def test_a_class_missing_from_val_does_not_shift_the_labels(root):
    shutil.rmtree(root / "val/class2")
    assert opened(root, "val", classes=CLASSES).labels.tolist() == [1, 1, 1, 2, 2, 2]
    assert open_split(make_config(root).data, "val").classes == CLASSES[1:]


def test_a_lone_split_named_validation(root):
    (root / "val").rename(root / "validation")
    shutil.rmtree(root / "train")
    assert len(opened(root, "val")) == 9
    with pytest.raises(UserError, match=r"no split named train; it holds validation.*data\.train_split"):
        opened(root)


def test_accents_and_odd_bytes_in_names(root):
    put(root / "train" / "café" / os.fsdecode(b"\xe9t\xe9.jpg"))
    put(root / "val" / unicodedata.normalize("NFD", "café") / "a.jpg")
    train = opened(root)
    assert opened(root, "val", classes=train.classes).label(0) == train.classes.index("café") == 0
    assert train.read(0) == encoded(picture(9))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: put(root / "val/horse/a.jpg"), "unknown class.*'horse'"),
        (lambda root: put(root / "val/a.jpg"), "outside any class folder, such as a.jpg"),
        (lambda root: (shutil.rmtree(root / "val"), put(root / "val/a.jpg")), "outside any class folder"),
        (lambda root: (shutil.rmtree(root / "val"), put(root / "val/a/b.txt")), "holds no images"),
        (lambda root: (root / "val/horse").symlink_to(root / "gone"), "horse is a broken link"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_mistakes_are_named(root, change, message):
    change(root)
    with pytest.raises(UserError, match=message):
        opened(root, "val", classes=CLASSES)


def test_no_root():
    with pytest.raises(UserError, match=r"data\.root is not set"):
        opened("null")


@pytest.mark.parametrize(
    "content",
    [
        b"Zebra\nspare\nclass10\nclass2",
        b"\xef\xbb\xbfZebra\r\nspare\r\n class10\t\r\nclass2\r\n\r\n",
        b"Zebra\rspare\rclass10\rclass2\r",
    ],
)
def test_class_map(photos, tmp_path, content):
    put(tmp_path / "map.txt", content)
    source = opened(photos, "val", f"data.class_map={tmp_path}/map.txt")
    assert source.classes == ("Zebra", "spare", "class10", "class2")
    assert source.labels.tolist() == [3, 3, 3, 2, 2, 2, 0, 0, 0]
    assert source.fingerprint != opened(photos, "val").fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Zebra\n\nclass10\nclass2", "line 2 .* is empty"),
        (b"Zebra\nclass10\nclass2\nZebra", r"'Zebra', which could be any of 'Zebra \(label 0\)', 'Zebra \(label 3\)'"),
        (b"Zebra\nclass10", "unknown class.*'class2'"),
        ("Zebra\nclass10\nclass\xa02".encode(), r"nearest to 'class2' is 'class\\xa02'"),
        ("Zebra".encode("utf-16"), "not UTF-8"),
        (pickle.dumps({"Zebra": 0}), "not UTF-8"),
        (None, "cannot read"),
    ],
)
def test_bad_class_map(photos, tmp_path, content, message):
    if content:
        put(tmp_path / "map.txt", content)
    with pytest.raises(UserError, match=message):
        opened(photos, "val", f"data.class_map={tmp_path}/map.txt")


@pytest.fixture
def scans(monkeypatch):
    """Treats any split as large enough to cache, and records each scan."""
    calls, scan = [], listing._scan_classes
    monkeypatch.setattr(listing, "CACHE_FROM", 0)
    monkeypatch.setattr(listing, "_scan_classes", lambda path: calls.append(path) or scan(path))
    return calls


@pytest.mark.parametrize(
    "change",
    [
        lambda train: put(train / "Zebra/new.jpg"),
        lambda train: put(train / "horse/new.jpg"),
        lambda train: put(train / "Zebra/Zebra_3.jpg"),
        lambda train: (train / "Zebra/Zebra_3.jpg").unlink(),
        lambda train: (train / "Zebra/Zebra_3.jpg").rename(train / "class2/a.jpg"),
        lambda train: shutil.rmtree(train / "Zebra"),
    ],
)
def test_a_scan_is_cached_until_the_folder_changes(root, tmp_path, scans, change):
    for path in (root / "train", *(root / "train").iterdir()):
        os.utime(path, (0, 0))  # so that a change within the clock's tick shows
    before = opened(root)
    assert opened(root).fingerprint == before.fingerprint
    assert len(scans) == 1
    change(root / "train")
    assert opened(root).fingerprint != before.fingerprint
    assert len(list(tmp_path.glob("cache/*/*"))) == 1
    assert pickle.loads(pickle.dumps(before)).fingerprint == before.fingerprint  # a running job keeps its own list


def test_workers_are_sent_the_path_of_the_index_and_not_its_arrays(photos, scans):
    source = opened(photos)
    assert b"Zebra_21.jpg" not in pickle.dumps(source)
    assert pickle.loads(pickle.dumps(source)).name(23) == "Zebra/Zebra_21.jpg"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:8] + struct.pack("<I", 99) + b[12:]])
def test_a_damaged_cache_is_rebuilt(photos, tmp_path, scans, damage):
    fingerprint = opened(photos).fingerprint
    (path,) = tmp_path.glob("cache/*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert opened(photos).fingerprint == fingerprint
    assert len(scans) == 2


def test_ranks_may_race_and_nothing_is_written_beside_the_data(root, scans):
    before = sorted(root.rglob("*"))
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(lambda _: opened(root).fingerprint, range(16)))) == 1
    assert sorted(root.rglob("*")) == before


def test_an_unwritable_cache_only_warns(photos, tmp_path, scans, caplog):
    put(tmp_path / "file")
    assert len(opened(photos, "train", f"data.cache_dir={tmp_path}/file/cache")) == 24
    assert "data.cache_dir" in caplog.text


def test_a_users_data_set_matches_classes_by_name(photos):
    dataset = ImageFolder(photos / "val")  # in sorted() order, the reverse of ours
    assert from_dataset(dataset).classes == CLASSES[::-1]
    assert from_dataset(dataset, CLASSES).labels.tolist() == [2, 2, 2, 1, 1, 1, 0, 0, 0]
    assert from_dataset(dataset, ["0", "1", "2"]).labels.tolist() == dataset.targets
    with pytest.raises(UserError, match="unknown class"):
        from_dataset(dataset, ["cat", "dog", "eel"])


@pytest.mark.parametrize(
    "dataset",
    [[], iter([(b"", 0)]), [{"image": b"", "label": 0}], [(b"", "cat")], [(b"", -1)], [(b"", float("nan"))]],
    ids=range(6),
)
def test_a_bad_data_set_is_refused(dataset):
    with pytest.raises(UserError, match="data set"):
        from_dataset(dataset)


def test_targets_that_contradict_the_items_are_refused(photos):
    source = from_dataset(ImageFolder(photos / "val", target_transform=lambda label: 2 - label))
    with pytest.raises(UserError, match=r"has label 2, but had 0.*\.targets"):
        source.read(0)
