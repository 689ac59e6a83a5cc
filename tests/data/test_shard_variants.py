"""Shards as other people write them give the batches of the same images in class folders, or say what is wrong."""

import json
import random
import re
import shutil
import subprocess

import pytest

from tests.data.support import CLASSES, hashes, make_config
from tests.data.test_shards import run_pack, write_tar
from xbench.data import open_split
from xbench.data.sources.shard_patterns import ShardPattern
from xbench.errors import UserError

webdataset = pytest.importorskip("webdataset")


def opened(root, split="train"):
    return open_split(make_config(root, f"data.train_split={split}").data, "train")


def members_of(folder, key="{}", field="cls"):
    members = []
    for path in sorted(folder.glob("*/*")):
        name = path.parent.name
        label = f"{name}\n" if field == "cls" else json.dumps({"label": name})
        stem = key.format(path.stem)
        members += [(f"{stem}.jpg", path.read_bytes()), (f"{stem}.{field}", label.encode())]
    return members


def numbered(root, name="train-{:03d}.tar", mode="w"):
    """Shard n holds two samples of label n."""
    for number in range(3):
        keys = (f"{number}a", f"{number}b")
        pairs = [((f"{key}.jpg", key.encode()), (f"{key}.cls", b"%d" % number)) for key in keys]
        write_tar(root / name.format(number), [member for pair in pairs for member in pair], mode)
    return root


def contents(source):
    return [(source.read(index), source.label(index)) for index in range(len(source))]


@pytest.mark.parametrize(
    ("key", "field", "shuffled"),
    [("{}", "cls", False), ("{}", "json", True), ("v1.0/{}_jpg.rf.a1", "cls", False), ("photo.{}", "json", True)],
)
def test_text_labels_dotted_keys_and_any_order_equal_the_folder(photos, tmp_path, key, field, shuffled):
    members = members_of(photos / "train", key, field)
    if shuffled:
        random.Random(0).shuffle(members)
    write_tar(tmp_path / "data/train.tar", members)
    for _ in ("scanned", "cached"):
        source = opened(tmp_path / "data")
        assert (source.classes, source.fingerprint) == (CLASSES, opened(photos).fingerprint)
    assert hashes(make_config(tmp_path / "data")) == hashes(make_config(photos))


def test_a_split_that_lacks_a_named_class_keeps_the_others_labels(tmp_path):
    write_tar(tmp_path / "data/val.tar", [("a.jpg", b"x"), ("a.cls", "e\u0301lan".encode())])
    assert open_split(make_config(tmp_path / "data").data, "val", ["cat", "dog", "\u00e9lan"]).label(0) == 2


def test_keys_that_repeat_or_have_dotted_fields_are_read_as_webdataset_reads_them(tmp_path):
    members = [("a.jpg", b"1"), ("a.cls", b"0"), ("b.left.jpg", b"2"), ("b.cls", b"1"), ("b.left.cls", b"7")]
    write_tar(tmp_path / "data/train.tar", [*members, ("a.jpg", b"3"), ("a.cls", b"2")])
    theirs = webdataset.WebDataset(str(tmp_path / "data/train.tar"), shardshuffle=False)
    assert contents(opened(tmp_path / "data")) == [(s.get("jpg") or s["left.jpg"], int(s["cls"])) for s in theirs]


@pytest.mark.parametrize(
    ("names", "labels", "message"),
    [
        ("a.jpg b.jpg a.jpg a.cls b.cls a.cls", "0 1 2", "2 members are called a.jpg"),
        ("a.x.jpg a.y.jpg a.z.jpg a.x.cls a.z.cls", "0 1", r"sample a\.y has no label"),
        ("a.jpg b.jpg c.jpg a.cls c.cls", "0 1", "sample b has no label"),
        ("a.jpg a.mask.png a.cls", "0", "2 images|a.mask has no label"),
        ("a.jpg a.cls b.jpg b.cls", "cat 7", "class name 'cat', but b.jpg has the number 7"),
        ("a.jpg a.cls", "0.5", "no label"),
        ("a.jpg a.cls", "[1,4]", "no label"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, names, labels, message):
    texts = iter(labels.encode().split())
    write_tar(tmp_path / "data/train.tar", [(n, next(texts) if n.endswith("cls") else b"x") for n in names.split()])
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "data")


@pytest.mark.parametrize("text", ["a-{008..011}.tar", "{0..10}.tar", "{a,b}/{1..02}.tar::c.tar", "{3..1}.tar"])
def test_patterns_expand_as_in_webdataset(text):
    assert sorted(ShardPattern(text).names()) == sorted(webdataset.shardlists.expand_urls(text))


@pytest.mark.parametrize("split", ["part/x-{001..002}.tar|4", "part/x-{001,002}.tar", "part/x-002.tar::part/x-001.tar"])
def test_a_pattern_takes_the_shards_that_it_names(tmp_path, split):
    root = numbered(tmp_path, "part/x-{:03d}.tar")
    assert contents(opened(root, split)) == [(b"1a", 1), (b"1b", 1), (b"2a", 2), (b"2b", 2)]
    assert contents(opened(root, "part/x-000.tar")) == [(b"0a", 0), (b"0b", 0)]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("train-{000..002}.tar|7", "says 7 samples, but its shards hold 6"),
        ("train-{000..002}.tar|many", "'many' after the"),
        ("train-{000..003}.tar", "includes train-003.tar, which .* lacks"),
        ("train-{0..99999999999}.tar", "includes train-0.tar"),
        ("train-{000,000}.tar", "twice"),
        ("train-{000..002.tar", "not closed"),
        ("train-{000-002}.tar", "neither a range"),
        ("../data/train-{000..002}.tar", "inside data.root"),
    ],
)
def test_a_wrong_pattern_is_refused_even_with_a_cached_index(tmp_path, split, message):
    root = numbered(tmp_path / "data")
    assert len(opened(root, "train-{000..002}.tar|6")) == 6
    with pytest.raises(UserError, match=f"data.train_split.*{message}"):
        opened(root, split)


def test_a_pattern_in_a_pack_keeps_its_class_names(photos, tmp_path):
    assert run_pack(photos, tmp_path / "pack") == 0
    last = len(list(tmp_path.glob("pack/*train*.tar"))) - 1
    source = opened(tmp_path / "pack", f"xbench-train-{{00000..{last:05d}}}.tar|24")
    assert source.fingerprint == opened(photos).fingerprint
    with pytest.raises(UserError, match=r"part of a pack.*train or val"):
        opened(tmp_path / "pack", "xbench-train-{00000..00001}.tar")


@pytest.mark.skipif(not shutil.which("gzip"), reason="needs gzip")
@pytest.mark.parametrize(
    ("suffix", "found_by"), [("tar.gz", "name"), ("tgz", "info"), ("tar.gz", "pattern"), ("tar", "name")]
)
def test_the_advice_for_compressed_shards_works(tmp_path, suffix, found_by):
    root = numbered(tmp_path / "my data", f"train-{{}}.{suffix}", "w:gz")
    split = f"train-{{0..2}}.{suffix}" if found_by == "pattern" else "train"
    if found_by == "info":
        names = [f"train-{number}.{suffix}" for number in range(3)]
        (root / "_info.json").write_text(json.dumps({"splits": {"train": {"filenames": names}}}))
    for _ in range(3 if suffix == "tar" else 1):  # those with a misleading name are found one by one
        with pytest.raises(UserError, match="compressed with gzip") as refusal:
            opened(root, split)
        subprocess.run(re.search("`(.*)`", str(refusal.value))[1], shell=True, check=True)
    assert contents(opened(root, split)) == contents(opened(numbered(tmp_path / "plain")))
