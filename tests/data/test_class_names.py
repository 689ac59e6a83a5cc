"""Classes that share a name stay apart, and a synset finds its line."""

import json

import pyarrow
import pytest
from pyarrow import parquet
from timm.data import ImageNetInfo

from tests.data.support import encoded, make_config, picture
from xbench.cli import main
from xbench.data import from_dataset, open_split
from xbench.errors import UserError

IMAGENET = ImageNetInfo()
SYNSETS = IMAGENET.label_names()
BIRD, MACHINE = SYNSETS.index("n02012849"), SYNSETS.index("n03126707")  # both are called crane
DESCRIBED = [f"{synset} {IMAGENET.label_name_to_description(synset, detailed=False)}" for synset in SYNSETS]


def opened(tmp_path, folders, lines):
    for name in folders:
        (tmp_path / "val" / name).mkdir(parents=True)
        (tmp_path / "val" / name / "0.jpg").write_bytes(encoded(picture(0)))
    (tmp_path / "map.txt").write_text("\n".join(lines))
    return open_split(make_config(tmp_path, f"data.class_map={tmp_path}/map.txt").data, "val")


def labels_by_folder(source):
    return {source.name(index).split("/")[0]: source.label(index) for index in range(len(source))}


def test_a_repeated_name_shifts_no_label(tmp_path):
    expected = {"tench": 1, "crane (label 2)": 2, "zebra": 3}
    source = opened(tmp_path, expected, ["crane", "tench", "crane", "zebra"])
    assert labels_by_folder(source) == expected
    assert source.classes == ("crane (label 0)", "tench", "crane (label 2)", "zebra")


@pytest.mark.parametrize("gap", [" ", "\t", ","])
def test_a_synset_or_a_description_finds_its_line(tmp_path, gap):
    lines = [line.replace(" ", gap, 1) for line in DESCRIBED]
    expected = {SYNSETS[BIRD]: BIRD, SYNSETS[MACHINE]: MACHINE, lines[7]: 7, DESCRIBED[0][10:]: 0}
    source = opened(tmp_path, expected, lines)
    assert labels_by_folder(source) == expected
    assert source.classes == tuple(lines)  # whole lines, since the fingerprints of stored runs are made of them


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["crane"], "could be any of 'n02012849 crane', 'n03126707 crane'.*Rename it"),
        (["n02012849", "n02012849 crane"], "both mean 'n02012849 crane'"),
        (["n02012849 stork"], "unknown class"),
    ],
)
def test_a_folder_that_is_not_one_class_of_its_own_is_refused(tmp_path, folders, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, folders, ["n02012849 crane", "n03126707 crane"])


def test_a_class_label_with_a_repeated_name_keeps_its_labels_through_a_pack(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["crane", "tench", "crane"]}}
    images = [{"bytes": encoded(picture(label)), "path": f"{label}.jpg"} for label in range(3)]
    table = pyarrow.table({"image": images, "label": [0, 1, 2]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    for split in ("train", "val"):
        parquet.write_table(table, tmp_path / f"{split}.parquet")
    assert main(["pack", str(tmp_path), str(tmp_path / "pack")]) == 0
    data = make_config(tmp_path / "pack").data
    val = open_split(data, "val", open_split(data, "train").classes)
    assert [(val.read(i), val.label(i)) for i in range(3)] == [(image["bytes"], i) for i, image in enumerate(images)]
    assert len(set(json.loads((tmp_path / "pack/_info.json").read_text())["xbench"]["classes"])) == 3


def test_a_scripts_data_set_with_a_repeated_name_keeps_its_labels():
    class Birds(list):
        classes = ("crane", "tench", "crane")

    birds = Birds((picture(label), label) for label in range(3))
    assert from_dataset(birds, from_dataset(birds).classes).labels.tolist() == [0, 1, 2]
