"""Validation images that are also trained on."""

import pytest

from tests.data.support import CLASSES, encoded, make_config, picture
from tests.data.test_doctor import backends, doctor  # noqa: F401
from tests.data.test_shards import run_pack
from xbench.data import from_dataset, open_split, overlap_notes


@pytest.fixture
def apart(tmp_path):
    """The splits share no image, although all files have one size, and every folder has the same names."""
    paths = [f"{split}/{name}/{number}.bmp" for split in ("train", "val") for name in CLASSES for number in range(15)]
    for seed, name in enumerate(paths):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(encoded(picture(seed, 8, 8), "BMP"))
    return tmp_path / "data"


def notes(root, *settings, most_reads=0):
    """By default as for a data set that is too large to compare whole."""
    data = make_config(root, *settings).data
    return overlap_notes(open_split(data, "train"), open_split(data, "val"), most_reads)


def test_splits_that_only_look_alike_get_no_note(apart):
    assert notes(apart) == notes(apart, most_reads=90) == notes("demo") == []
    assert overlap_notes(open_split(make_config(apart).data, "train"), None) == []


def test_a_link_to_the_data_root(apart, tmp_path, capsys):
    (apart / "train/Zebra/up").symlink_to(apart)
    (note,) = notes(apart)
    assert note.startswith("warning: about 45 of the 45 validation images are also trained on")
    assert "class2/0.bmp is the training image Zebra/up/val/class2/0.bmp" in note
    assert run_pack(apart, tmp_path / "pack") == 0
    assert notes(tmp_path / "pack") == [note]
    assert doctor(apart) == 0
    assert "warning: 45 of the 45 validation images" in capsys.readouterr().out


def test_one_folder_or_data_set_as_both_splits(apart):
    assert "45 of the 45" in notes(apart, "data.val_split=train")[0]
    dataset = [(picture(0), 0)]
    assert "one data set" in overlap_notes(from_dataset(dataset), from_dataset(dataset))[0]


def test_a_single_copied_file(apart):
    for split in ("train", "val"):
        for path in apart.glob(f"{split}/*/*"):
            path.rename(path.with_name(f"{split}-{path.name}"))
    (apart / "train/Zebra/val-7.bmp").write_bytes((apart / "val/Zebra/val-7.bmp").read_bytes())
    assert "1 of the 45" in notes(apart)[0]


def test_a_renamed_copy(apart):
    (apart / "train/Zebra/another name.bmp").write_bytes((apart / "val/class2/7.bmp").read_bytes())
    (note,) = notes(apart, most_reads=91)
    assert "1 of the 45" in note
    assert "class2/7.bmp is the training image Zebra/another name.bmp" in note
