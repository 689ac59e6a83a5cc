"""One folder of classes with its hold-out, and data sets as their makers ship them."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest
import scipy.io

from tests.data.support import encoded, hashes, make_config, picture
from tests.data.test_doctor import backends, doctor  # noqa: F401
from tests.data.test_shards import run_pack
from xbench import UserError
from xbench.data import open_split

TENTH = "data.val_fraction=0.1"
SIZES = {"big cat": 60, "crème": 25, "pair": 2, "single": 1, "train": 10}


def put(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = encoded(picture(sum(path.stem.encode()) * len(path.stem), 16, 16)) if content is None else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture(scope="module")
def one_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("one")
    names = ((name, number) for name, size in SIZES.items() for number in range(size))
    for seed, (name, number) in enumerate(names):
        put(root / name / f"{name} {number}.png", encoded(picture(seed, 16, 16), "PNG"))
    return root


def labelled(root, split, *settings):
    """Each file's class, by its bare name."""
    source = open_split(make_config(root, *settings).data, split)
    return {source.name(i).rpartition("/")[2]: source.classes[source.label(i)] for i in range(len(source))}


def test_a_hold_out_takes_its_share_of_each_class(one_folder):
    train, val = (labelled(one_folder, split, TENTH) for split in ("train", "val"))
    assert train | val == {path.name: path.parent.name for path in one_folder.glob("*/*")}
    assert not train.keys() & val.keys()
    assert [list(val.values()).count(name) for name in SIZES] == [6, 3, 1, 0, 1]
    assert labelled(one_folder, "val", TENTH, "seed=5") == val
    assert val.keys() < labelled(one_folder, "val", "data.val_fraction=0.3").keys()


def test_stored_runs_keep_their_hold_out(one_folder):
    held = [name for name, label in labelled(one_folder, "val", TENTH).items() if label == "crème"]
    assert held == ["crème 4.png", "crème 10.png", "crème 22.png"]


def test_a_new_photo_moves_at_most_one_other(one_folder, tmp_path):
    root = shutil.copytree(one_folder, tmp_path / "photos")
    before = labelled(root, "val", TENTH).keys()
    for number in range(12):
        put(root / "big cat" / f"a new one {number}.jpg")
        after = labelled(root, "val", TENTH).keys()
        assert len((before ^ after) - {f"a new one {number}.jpg"}) <= 1
        before = after


def test_folders_a_table_and_packs_hold_out_the_same_images(one_folder, tmp_path):
    paths = sorted(one_folder.glob("*/*"), reverse=True)
    for path in paths:
        put(tmp_path / "flat" / path.name, path.read_bytes())
    put(tmp_path / "flat/metadata.csv", "file_name,label\n" + "".join(f"{p.name},{p.parent.name}\n" for p in paths))
    assert run_pack(one_folder, tmp_path / "pack") == run_pack(tmp_path / "flat", tmp_path / "flat pack") == 0
    shutil.copytree(one_folder, tmp_path / "above/train")
    for other in ("flat", "pack", "flat pack", "above"):
        assert labelled(tmp_path / other, "val", TENTH) == labelled(one_folder, "val", TENTH)
        assert hashes(make_config(tmp_path / other, TENTH)) == hashes(make_config(one_folder, TENTH))


def test_a_large_hold_out_is_mapped_and_read_by_workers(one_folder, monkeypatch):
    expected = hashes(make_config(one_folder, TENTH))
    monkeypatch.setattr("xbench.data.sources.listing.CACHE_FROM", 0)
    assert open_split(make_config(one_folder, TENTH).data, "train").index.path.exists()
    assert hashes(make_config(one_folder, TENTH), workers=1) == expected


def test_a_validation_split_is_never_replaced_by_a_hold_out(root):
    assert labelled(root, "train", TENTH) == labelled(root, "train")
    with pytest.raises(UserError, match="no split named test"):
        labelled(root, "val", TENTH, "data.val_split=test")
    shutil.rmtree(root / "val")
    (root / "val").symlink_to(root / "away")
    with pytest.raises(UserError, match="broken link"):
        labelled(root, "val", TENTH)


def test_without_a_fraction_the_message_gives_one(one_folder):
    with pytest.raises(UserError, match=r"no validation split.*data\.val_fraction=0\.1"):
        labelled(one_folder, "val")


@pytest.mark.parametrize(
    "files",
    [
        ("Training/a/1.jpg", "Testing/a/2.jpg"),
        ("train_images/1.jpg", "test_images/2.jpg"),
        ("trainset/a/1.jpg", "ValData/a/2.jpg"),
    ],
)
def test_splits_under_other_names_are_not_taken_for_classes(files, tmp_path):
    for name in files:
        put(tmp_path / "data" / name)
    put(tmp_path / "data/labels.csv", "id,label\n")
    with pytest.raises(UserError, match=r"no split named train.*labels\.csv.*data\.labels.*data\.train_split=\.$"):
        labelled(tmp_path / "data", "train", TENTH)


def test_classes_may_have_the_names_of_splits(tmp_path):
    for name in ("valid/1.jpg", "valid/2.jpg", "invalid/3.jpg", "invalid/4.jpg"):
        put(tmp_path / "data" / name)
    assert sorted(labelled(tmp_path / "data", "val", TENTH).values()) == ["invalid", "valid"]


@pytest.mark.parametrize(
    ("folders", "settings", "warning"),
    [
        (("fit/cat", "fit/dog", "check/cat", "check/dog"), (), "each holds the folders 'cat', 'dog'"),
        (("bus", "train/steam", "train/electric"), (), "images in 'bus' are not used"),
        (("sample", "test", "train"), (), "'test', 'train' is taken as a class"),
        (("cat", "dog", "val/cat"), ("data.train_split=.",), "'val' is taken as a class"),
    ],
)
def test_folders_that_could_be_splits_or_classes_get_a_warning(folders, settings, warning, tmp_path):
    for folder in folders:
        put(tmp_path / "data" / folder / "1.jpg")
    notes = open_split(make_config(tmp_path / "data", TENTH, *settings).data, "train").notes
    assert [note for note in notes if note.startswith("warning: ") and warning in note]


SYNSETS = ["n01440764", "n02119789", "n01443537"]  # in the order of the devkit's ids
TRUTH = [2, 1, 3, 3, 1]
VAL = {f"ILSVRC2012_val_{number:08}.JPEG": SYNSETS[label - 1] for number, label in enumerate(TRUTH, 1)}


def devkit_files():
    synsets = np.array(list(enumerate(SYNSETS, 1)), [("ILSVRC2012_ID", object), ("WNID", object)])
    scipy.io.savemat(meta := io.BytesIO(), {"synsets": synsets[:, None]})
    truth = "".join(f"{label}\n" for label in TRUTH).encode()
    home = "ILSVRC2012_devkit_t12/data"
    return {f"{home}/meta.mat": meta.getvalue(), f"{home}/ILSVRC2012_validation_ground_truth.txt": truth}


def ship(form, root):
    """Write a data set, and return the classes of its validation images."""
    if form == "cub":
        paths = [f"00{n % 2 + 1}.Bird_{n % 2}/Bird_{n}.jpg" for n in range(6)]
        for path in paths:
            put(root / "images" / path)
        put(root / "parts/parts.txt", "1 back\n")
        put(root / "images.txt", "".join(f"{n + 1} {path}\n" for n, path in enumerate(paths)))
        put(root / "train_test_split.txt", "".join(f"{n + 1} {int(n > 1)}\n" for n in range(6)))
        return {"Bird_0.jpg": "001.Bird_0", "Bird_1.jpg": "002.Bird_1"}
    images = root / "ILSVRC/Data/CLS-LOC" if form == "kaggle" else root
    inner = "images/" * (form == "tiny")
    for synset in SYNSETS:
        put(images / f"train/{synset}/{inner}{synset}_1.JPEG")
    for name in VAL:
        put(images / f"val/{inner}{name}")
    if form == "tiny":
        put(root / "val/val_annotations.txt", "".join(f"{name}\t{s}\t0\t32\t44\t62\n" for name, s in VAL.items()))
    elif form == "kaggle":
        rows = "".join(f"{name.removesuffix('.JPEG')},{s} 1 2 3 4 {s} 5 6 7 8 \n" for name, s in VAL.items())
        put(root / "LOC_val_solution.csv", f"ImageId,PredictionString\n{rows}")
    elif form == "devkit":
        put(root / "ILSVRC2012_img_val.tar", "the archive that was unpacked")
        for name, content in devkit_files().items():
            put(root / name, content)
    elif form == "devkit archive":
        with tarfile.open(root / "ILSVRC2012_devkit_t12.tar.gz", "w:gz") as tar:
            for name, content in devkit_files().items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return VAL


@pytest.mark.parametrize("form", ["kaggle", "devkit", "devkit archive", "tiny", "cub"])
def test_a_data_set_reads_and_packs_as_it_is_shipped(form, tmp_path):
    expected = ship(form, tmp_path / "data")
    assert run_pack(tmp_path / "data", tmp_path / "pack") == 0
    for root in (tmp_path / "data", tmp_path / "pack"):
        assert labelled(root, "val", TENTH) == expected
        train = labelled(root, "train", TENTH)
        assert len(train) == (4 if form == "cub" else 3)
        assert not train.keys() & expected.keys()


def test_imagenet_without_its_labels_says_where_they_are(tmp_path):
    ship("images alone", tmp_path / "data")
    with pytest.raises(UserError, match=r"ILSVRC2012_devkit_t12\.tar\.gz or Kaggle's LOC_val_solution\.csv"):
        labelled(tmp_path / "data", "val")
    put(tmp_path / "data/ILSVRC2012_devkit_t12.tar.gz", "half a download")
    with pytest.raises(UserError, match="Download it again"):
        labelled(tmp_path / "data", "val")


def test_tiny_imagenet_that_was_sorted_into_folders_keeps_them(tmp_path):
    ship("tiny", tmp_path / "data")
    for name in VAL:
        put(tmp_path / "data/val" / SYNSETS[0] / name)
    shutil.rmtree(tmp_path / "data/val/images")
    assert set(labelled(tmp_path / "data", "val").values()) == {SYNSETS[0]}


def doctors_warnings(root, capsys, *settings):
    assert doctor(root, "--json", "--sheet", str(root.parent / "sheet.png"), TENTH, *settings) == 0
    return json.loads(capsys.readouterr().out)["warnings"]


def test_the_doctor_warns_of_imbalance_copies_and_a_single_class(one_folder, tmp_path, capsys):
    root = shutil.copytree(one_folder, tmp_path / "photos")
    for name in ("pair", "single"):
        shutil.rmtree(root / name)
    assert doctors_warnings(root, capsys) == []
    put(root / "pair/IMG_1.jpg")
    shutil.copy(root / "pair/IMG_1.jpg", root / "pair/IMG_1 (copy).jpg")
    copies, imbalance = doctors_warnings(root, capsys)
    assert "1 of the 11 validation images are also trained on" in copies
    assert "'big cat' has 54 training images, and 'pair' has 1" in imbalance
    for name in ("pair", "crème", "train"):
        shutil.rmtree(root / name)
    assert "single class, 'big cat'" in doctors_warnings(root, capsys)[0]


@pytest.mark.parametrize("task", ["multilabel", "regress"])
def test_the_doctor_checks_a_table_for_another_task(task, one_folder, tmp_path, capsys):
    rows = "".join(f"{path.name},{number % 2}\n" for number, path in enumerate(sorted(one_folder.glob("*/*"))[1:]))
    put(tmp_path / "labels.csv", f"image,spots\n{rows}")
    settings = f"train.task={task}", f"data.labels={tmp_path / 'labels.csv'}", "--sheet", str(tmp_path / "sheet.png")
    assert doctor(one_folder, TENTH, *settings) == 0
    output = capsys.readouterr().out
    assert "train: 87 images, 1 " in output
    assert "unlisted images are left out: 1 ('big cat/big cat 0.png')" in output
