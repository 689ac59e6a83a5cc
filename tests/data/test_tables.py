"""Tables of labels, held to the class folders and the values that they were written from."""

import csv
import io
import json
import shlex
import shutil
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.support import encoded, hashes, make_config, picture
from tests.data.test_shards import run_pack
from xbench import UserError
from xbench.data import data_notes, open_split
from xbench.data.tables import listed_images

CLASSES = ("007", "café au lait", "NA")
ROWS = [(f"img {n}.v2.jpg", CLASSES[n % 3], "val" if n >= 18 else "train") for n in range(24)]
HEADER = ("file_name", "label", "split")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The same files as class folders, and flat under images/."""
    home = tmp_path_factory.mktemp("tables")
    for seed, (name, label, split) in enumerate(ROWS):
        for path in (home / "folders" / split / label / name, home / "flat/images" / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(picture(seed, 24, 24 + seed)))
    return home


def delimited(rows, **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def config_for(stored, tmp_path, content, *settings, name="labels.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return make_config(stored / "flat", f"data.labels={tmp_path / name}", *settings)


def opened(config, split="train"):
    return open_split(config.data, split, task=config.train.task)


def by_name(source):
    return {source.name(i).rpartition("/")[2]: np.asarray(source.target(i)).tolist() for i in range(len(source))}


def parquet(rows):
    pq.write_table(pa.table(dict(zip(HEADER, zip(*rows, strict=True), strict=True))), file := io.BytesIO())
    return file.getvalue()


PLAIN = delimited([HEADER, *ROWS])
SAVED = {
    "plain.csv": PLAIN,
    "tabs.tsv": delimited([HEADER, *ROWS], delimiter="\t"),
    "lines.jsonl": "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in ROWS),
    "columns.parquet": parquet(ROWS),
    "spreadsheet.CSV": "\ufeff"
    + delimited(
        [("Photos, 2026", "", ""), ("", "", ""), ("File Name", "LABEL ", "Split"), *ROWS[:5], (), *ROWS[5:], ("",) * 3],
        delimiter=";",
        lineterminator="\r\n",
    ),
    "details above.csv": "sep=,\nFile,export.xlsx\nBy,Zoë\n\n" + PLAIN,
    "no header.csv": delimited(ROWS),
    "other words.csv": delimited([("Teil", "Art", "Foto"), *((s.title(), label, n) for n, label, s in ROWS)]),
    "pandas.csv": delimited([("", "id", *HEADER), *((n, n + 1, *row) for n, row in enumerate(ROWS))]),
    "no extension.csv": PLAIN.replace(".jpg", ""),
    "windows paths.csv": PLAIN.replace("img", ".\\images\\img").replace(".jpg", ".JPG"),
    "from a web page.csv": PLAIN.replace(" ", "\xa0"),
    "names in the index.csv": PLAIN.replace("file_name", ""),
    "another machine.csv": PLAIN.replace("img", "/kaggle/input/birds/images/img"),
    "from above.csv": PLAIN.replace("img", "downloads/flat/images/img"),
    "fastai.csv": PLAIN.replace("split", "is_valid").replace(",train", ",False").replace(",val\n", ",True\n"),
    "two spellings.csv": PLAIN.replace("train", "Training", 5).replace(",val", ",validation", 2),
    "long cell.csv": delimited([(*HEADER, "mask"), (*ROWS[0], "1 " * 70_000), *ROWS[1:]]),
    "macos.csv": unicodedata.normalize("NFD", PLAIN),
    "shuffled and repeated.csv": delimited([HEADER, *ROWS[::-1], ROWS[0]], quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_batches_of_class_folders(name, stored, tmp_path):
    config, folders = config_for(stored, tmp_path, SAVED[name], name=name), make_config(stored / "folders")
    assert opened(config).classes == CLASSES
    assert hashes(config) == hashes(folders)
    assert opened(config, "val").fingerprint == opened(folders, "val").fingerprint
    assert not [note for note in opened(config).notes if note.startswith("warning")]


def test_a_pack_of_a_table_gives_them_too(stored, tmp_path):
    (tmp_path / "labels.csv").write_text(PLAIN)
    assert run_pack(stored / "flat", tmp_path / "pack", "--labels", str(tmp_path / "labels.csv")) == 0
    assert hashes(make_config(tmp_path / "pack")) == hashes(make_config(stored / "folders"))
    assert len(opened(make_config(tmp_path / "pack"), "val")) == 6


@pytest.mark.parametrize("file", ["metadata.csv", "metadata.jsonl", "_classes.csv"])
def test_metadata_in_a_split_is_found(file, stored, tmp_path):
    for split in ("train", "val"):
        rows = [(f"images/{name}", label) for name, label, its_split in ROWS if its_split == split]
        (tmp_path / split / "images").mkdir(parents=True)
        for path, _ in rows:
            shutil.copy(stored / "flat" / path, tmp_path / split / path)
        lines = "".join(json.dumps({"file_name": path, "label": label}) + "\n" for path, label in rows)
        (tmp_path / split / file).write_text(lines if file.endswith("l") else delimited([HEADER[:2], *rows]))
    assert hashes(make_config(tmp_path)) == hashes(make_config(stored / "folders"))
    by_folders = opened(make_config(tmp_path, "data.labels=folders"))
    assert "single class, 'images'" in data_notes(by_folders, None)[-1]


@pytest.mark.parametrize(
    ("header", "row"), [("file_name,text", "{},a photo"), ("file_name,blurry,flash", "{},0,1"), ("class,count", "NA,6")]
)
def test_other_metadata_beside_class_folders_is_not_labels(header, row, stored, tmp_path):
    root = shutil.copytree(stored / "folders", tmp_path / "data")
    captions = [row.format(f"{label}/{name}") for name, label, split in ROWS if split == "train"]
    (root / "train/metadata.csv").write_text("\n".join([header, *captions]), encoding="utf-8")
    source = opened(make_config(root))
    assert source.classes == CLASSES
    assert "the class folders give the labels" in source.notes[0]


def test_what_is_left_out_is_counted_and_named(stored, tmp_path):
    rows = [*ROWS[2:], ("gone.jpg", "NA", "train"), ("Total", "23", ""), (ROWS[1][0], "", "train"), ("", "NA", "val")]
    source = opened(config_for(stored, tmp_path, delimited([HEADER, *rows[:-5], (*ROWS[-1][:2], "test"), *rows[-4:]])))
    assert source.left_out == {
        "rows that name no image": ["line 27"],
        "missing files": ["gone.jpg", "Total"],
        "images without a label": [f"images/{ROWS[1][0]}"],
        "unlisted images": [f"images/{ROWS[0][0]}"],
    }
    assert len(source) == 16
    assert any(
        note.startswith("warning") and "missing files are left out: 2 ('gone.jpg'" in note for note in source.notes
    )
    assert "not used: 'test' (1)" in source.notes[-1]


def test_a_slip_in_a_split_is_a_warning(stored, tmp_path):
    source = opened(config_for(stored, tmp_path, PLAIN.replace("train", "trian", 1).replace("split", "part")))
    assert source.left_out == {"images of an unknown split": [f"images/{ROWS[0][0]} in trian"]}
    assert len(source) == 17


NAMES = [name for name, _, _ in ROWS[:4]]
SETS = [["b c"], ["a", "b c"], [], ["a", "d"]]
FLAGS = dict(zip(NAMES, [[0, 1, 0], [1, 1, 0], [0, 0, 0], [1, 0, 1]], strict=True))


def with_names(header, cells, **options):
    return delimited([("image", *header), *((name, *row) for name, row in zip(NAMES, cells, strict=True))], **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("semicolons.csv", with_names(["labels"], [["; ".join(labels)] for labels in SETS])),
        ("commas.csv", with_names(["tags"], [[",".join(labels)] for labels in SETS])),
        ("pandas.csv", with_names(["labels"], [[repr(labels)] for labels in SETS])),
        ("columns.csv", with_names(["d", "b c", "a", "by"], [[*row[::-1], "me"] for row in FLAGS.values()])),
        ("floats.csv", with_names(["a", "b c", "d"], [[f"{flag:.2E}" for flag in row] for row in FLAGS.values()])),
        ("blanks.csv", with_names(["a", "b c", "d"], [["1" * flag for flag in row] for row in FLAGS.values()])),
        ("tuples.csv", with_names(["labels"], [[repr(tuple(labels))] for labels in SETS])),
        ("numpy.csv", with_names(["labels"], [[str(np.array(labels))] for labels in SETS])),
        ("celeba.csv", with_names(["a", "b c", "d"], [[2 * flag - 1 for flag in row] for row in FLAGS.values()])),
        (
            "crosses.csv",
            with_names(["a", "b c", "d", "fold"], [[*("x" * f for f in row), 1] for row in FLAGS.values()]),
        ),
        ("long.csv", delimited([("image", "label"), *((n, x) for n, s in zip(NAMES, SETS) for x in s or [""])])),  # noqa: B905
        ("lists.jsonl", "\n".join(json.dumps({"image": n, "labels": s}) for n, s in zip(NAMES, SETS, strict=True))),
    ],
)
def test_several_labels(name, content, stored, tmp_path):
    settings = ["data.label_separator=;"] * (name == "long.csv")
    source = opened(config_for(stored, tmp_path, content, "train.task=multilabel", *settings, name=name))
    assert (source.classes, by_name(source)) == (("a", "b c", "d"), FLAGS)


@pytest.mark.parametrize("write", [str, lambda row: str(np.array(row, float)), lambda row: " ".join(map(str, row))])
def test_a_zero_or_one_for_each_class_in_one_cell(write, stored, tmp_path):
    table = with_names(["labels"], [[write(row)] for row in FLAGS.values()])
    assert by_name(opened(config_for(stored, tmp_path, table, "train.task=multilabel"))) == FLAGS


def test_class_numbers_as_numpy_and_pandas_write_them(stored, tmp_path):
    table = with_names(["labels"], [[np.array(row)] for row in ([3, 14], [3], [], [14, 5])])
    assert opened(config_for(stored, tmp_path, table, "train.task=multilabel")).classes == ("3", "5", "14")
    assert opened(config_for(stored, tmp_path, with_names(["label"], [[0.0], [1.0], [""], [1.0]]))).classes == (
        "0",
        "1",
    )


def test_a_table_for_each_split(stored, tmp_path):
    (tmp_path / "val.csv").write_text(delimited([HEADER[:2], *(row[:2] for row in ROWS[18:])]), encoding="utf-8")
    config = config_for(
        stored, tmp_path, delimited([HEADER[:2], *(row[:2] for row in ROWS[:18])]), "data.val_split=val.csv"
    )
    for split in ("train", "val"):
        assert opened(config, split).fingerprint == opened(make_config(stored / "folders"), split).fingerprint
        assert opened(config, split).left_out == {}


def test_the_folders_of_the_images_give_the_splits(stored, tmp_path):
    shutil.copytree(stored / "folders", tmp_path / "root/data")
    rows = [(f"data/{split}/{label}/{name}", label) for name, label, split in ROWS]
    (tmp_path / "root/metadata.csv").write_text(delimited([HEADER[:2], *rows]), encoding="utf-8")
    assert hashes(make_config(tmp_path / "root")) == hashes(make_config(stored / "folders"))


def test_a_test_image_is_never_found_among_the_training_images(stored, tmp_path):
    table = delimited([HEADER[:2], (f"images/{NAMES[0]}", "a"), (f"test/images/{NAMES[1]}", "b")])
    assert opened(config_for(stored, tmp_path, table)).left_out["missing files"] == [f"test/images/{NAMES[1]}"]


def test_the_suggested_columns_can_be_typed(stored, tmp_path):
    table = with_names(["Weight, kg", "Size [cm]"], NUMBERS)
    with pytest.raises(UserError) as refusal:
        opened(config_for(stored, tmp_path, table, "train.task=regress"))
    (suggested,) = shlex.split(str(refusal.value).partition("list several: ")[2].removesuffix("."))
    assert opened(config_for(stored, tmp_path, table, "train.task=regress", suggested)).classes == (
        "Weight, kg",
        "Size [cm]",
    )


def test_labels_parted_by_spaces(stored, tmp_path):
    table = with_names(["tags"], [["haze"], ["haze road"], ["road water"], ["water"]])
    assert opened(config_for(stored, tmp_path, table, "train.task=multilabel")).classes == ("haze", "road", "water")


NUMBERS = [[1.5, -2], [1234.25, 0], [3, 1e-3], [4, 7]]


@pytest.mark.parametrize("decimal", ".,")
def test_numbers_in_a_table_and_in_its_pack(decimal, stored, tmp_path):
    cells = [[str(number).replace(".", decimal) for number in row] for row in NUMBERS]
    settings = "train.task=regress", "data.label_column=[y,X]"
    config = config_for(stored, tmp_path, with_names(["x", "y"], cells, delimiter=";"), *settings)
    source = opened(config)
    assert source.classes == ("y", "x")
    assert by_name(source) == dict(zip(NAMES, np.float32(NUMBERS)[:, ::-1].tolist(), strict=True))

    flags = ("--labels", config.data.labels, "--task", "regress", "--label-column", "y", "--label-column", "x")
    assert run_pack(stored / "flat", tmp_path / "pack", *flags) == 0
    packed = make_config(tmp_path / "pack", "train.task=regress")
    assert hashes(packed, source=opened(packed)) == hashes(config, source=source)
    assert opened(packed).fingerprint == source.fingerprint
    with pytest.raises(UserError, match=r"packed for train\.task=regress"):
        opened(make_config(tmp_path / "pack"))


def test_the_fingerprint_covers_the_numbers(stored, tmp_path):
    tables = (with_names(["age"], [[1], [2], [3], [last]]) for last in (4, 4.0, 5))
    first, same, other = (opened(config_for(stored, tmp_path, t, "train.task=regress")).fingerprint for t in tables)
    assert first == same != other


def test_whole_numbers_count_through_a_class_map(stored, tmp_path):
    (tmp_path / "map.txt").write_text("zebra\nant\nmole\n")
    table = with_names(["label"], [[2], [0], [2], [0]])
    source = opened(config_for(stored, tmp_path, table, f"data.class_map={tmp_path / 'map.txt'}"))
    assert [source.classes[by_name(source)[name]] for name in NAMES] == ["mole", "zebra", "mole", "zebra"]


REGRESS, MULTILABEL = "train.task=regress", "train.task=multilabel"


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (with_names(["breed", "colour"], ["ab"] * 4), (), r"'breed', 'colour'.*data\.label_column=breed"),
        (with_names(["x", "y"], NUMBERS), (REGRESS,), r"data\.label_column=\[x,y\]"),
        (with_names(["findings", "male"], [["a|b", 0], ["a", 1]] * 2), (MULTILABEL,), "not plain"),
        (with_names(["a", "b"], [[0, -1], [1, -1], [1, 1], [0, -1]]), (MULTILABEL,), r"line 2 .* '-1'"),
        (with_names(["patient_id", "weight"], [[7, "3.5 kg"]] * 4), (REGRESS,), r"'3\.5 kg'"),
        (with_names(["index", "price"], [[7, "$3.5"]] * 4), (REGRESS,), r"'\$3\.5'"),
        (with_names(["tags"], [["hot dog"], ["dog"], ["ice cream"], ["dog"]]), (MULTILABEL,), r"data\.label_separator"),
        (with_names(["label"], [["['a']"], ["['a', 'b']"]] * 2), (), r"line 3 .*train\.task=multilabel"),
        (PLAIN, ("data.label_column=kind",), r"data\.label_column: .* no column 'kind'"),
        (PLAIN + f"{ROWS[0][0]},NA,train\n", (), r"line 26 .* 'NA', but line 2 gives it '007'"),
        (PLAIN.replace("café au", "café, au"), (), r"line 3 .* more cells"),
        (PLAIN.replace("007", '"007', 1), (), "stray quote"),
        (PLAIN.replace("img", "other"), (), r"No column .* names a file"),
        (PLAIN.encode("cp1252"), (), "not UTF-8"),
        (PLAIN.encode("utf-16"), (), "not UTF-8"),
        (delimited([HEADER]), (), "no rows"),
        ("", (), "no rows"),
        (with_names(["age"], [[1], ["1,234"], [3], [4]]), (REGRESS,), r"line 3 .* '1,234'"),
        (with_names(["age"], [["1,5"], ["1.234"], [3], [4]]), (REGRESS,), r"line 2 .* '1,5'"),
        (with_names(["age"], [[1], ["nan"], [3], [4]]), (REGRESS,), "needs a finite number"),
        (with_names(["age"], [[1], ["1e39"], [3], [4]]), (REGRESS,), "needs a finite number"),
        (with_names(["a", "b"], [[0, 1], [1, -1], [1, 0], [0, 1]]), (MULTILABEL,), r"line 3 .* '-1'"),
        (with_names(["a", "b"], [[0, 1], [1, ""], [1, 0], [0, 1]]), (MULTILABEL,), r"line 3 .* ''"),
        (with_names(["a", "b"], [[0, 1], [1, 1], [1, 0], [0, 1]]), (), r"line 3 .*train\.task=multilabel"),
        (with_names(["tags"], [["a;b"], ["a|b"], ["a"], ["b"]]), (MULTILABEL,), r"data\.label_separator"),
        (with_names(["tags"], [["a b"], ["c d"], ["e"], ["f"]]), (MULTILABEL,), r"data\.label_separator"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_what_is_not_plain_is_refused(content, settings, message, stored, tmp_path):
    with pytest.raises(UserError, match=message):
        opened(config_for(stored, tmp_path, content, *settings))


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["cat", "Cat", "dog", "dog"], "'Cat', 'cat' are different classes"),
        (["0.5", "1.5", "2.25", "3"], "train.task=regress"),
        (["cat", "dog", "cat;dog", "dog"], "train.task=multilabel"),
    ],
)
def test_labels_that_look_misread_get_a_warning(labels, warning, stored, tmp_path):
    source = opened(config_for(stored, tmp_path, with_names(["label"], [[label] for label in labels])))
    assert warning in data_notes(source, None)[-1]


def test_labels_that_say_nothing_get_a_warning(stored, tmp_path):
    captions = delimited([("image", "text"), *((name, f"a photo of {name[:6]}") for name, _, _ in ROWS)])
    assert "a class of its own" in data_notes(opened(config_for(stored, tmp_path, captions)), None)[-1]
    tags = config_for(stored, tmp_path, with_names(["tags"], [["a;b"], ["a"]] * 2), MULTILABEL)
    assert "every training image has the label 'a'," in data_notes(opened(tags), None)[-1]


def test_names_that_repeat_between_folders(tmp_path):
    for seed, path in enumerate(["train/1.jpg", "train/2.jpg", "test/1.jpg", "test/3.jpg"]):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(encoded(picture(seed)))
    for name in ("train.csv", "labels.csv"):
        (tmp_path / name).write_text("id,label\n1,a\n2,b\n3,a\n")
    source = opened(make_config(tmp_path, "data.labels=train.csv"))
    assert [source.name(index) for index in range(len(source))] == ["train/1.jpg", "train/2.jpg"]
    assert source.left_out["missing files"] == ["3"]
    with pytest.raises(UserError, match=r"line 2 .* any of 'test/1\.jpg', 'train/1\.jpg'"):
        opened(make_config(tmp_path, "data.labels=labels.csv"))


@pytest.mark.parametrize("header", ["", "image\n", "New photos\n\nPhoto\n"])
def test_a_list_of_images_without_labels(header, stored, tmp_path):
    (tmp_path / "new.csv").write_text(f"{header}images/{NAMES[0]}\n{NAMES[1].removesuffix('.jpg')}\ngone.jpg\n")
    listed = list(listed_images(tmp_path / "new.csv", None, stored / "flat"))
    assert [path for _, path in listed] == [
        stored / "flat" / p for p in (*(f"images/{n}" for n in NAMES[:2]), "gone.jpg")
    ]
