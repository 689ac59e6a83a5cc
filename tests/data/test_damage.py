"""Flipped bytes in what xbench stores, and the packs of the first release.

fixtures/pack-v1 was written by the first release, which also gave the numbers below. Never make it again.
"""

import os
import random
import re
import shutil
import subprocess
import tarfile
from collections import Counter
from pathlib import Path

import pytest

from tests.data.support import CLASSES, hashes, make_config, train_batches
from tests.data.test_shards import run_pack
from xbench.data import open_split
from xbench.data.sources import listing
from xbench.errors import ReadFailed, UserError

PACK_V1 = Path(__file__).parent / "fixtures" / "pack-v1"


def contents(source):
    images = [(source.name(i), source.label(i), source.read(i)) for i in range(len(source))]
    return source.classes, source.named, source.fingerprint, images


def flips(path, count):
    """Leaves the file with one byte changed at each turn."""
    sound, generator = path.read_bytes(), random.Random(0)
    for _ in range(count):
        damaged = bytearray(sound)
        damaged[generator.randrange(len(sound))] ^= generator.choice([1 << generator.randrange(8), 0xFF])
        path.write_bytes(damaged)
        yield


def test_no_flipped_byte_in_a_packs_index_goes_unnoticed(photos, tmp_path):
    assert run_pack(photos, tmp_path / "pack") == 0
    data = make_config(tmp_path / "pack").data
    open_split(data, "train")  # a sound copy in the cache must not hide the damage
    for _ in flips(tmp_path / "pack/xbench-train.index", 1000):
        with pytest.raises(UserError, match=r"xbench-train\.index.* is damaged.* pack the data again"):
            open_split(data, "train")


@pytest.mark.parametrize("stored_as", ["folder", "pack"])
def test_a_flipped_byte_in_a_cached_index_changes_nothing(photos, tmp_path, monkeypatch, stored_as):
    monkeypatch.setattr(listing, "CACHE_FROM", 0)
    assert run_pack(photos, tmp_path / "pack") == 0
    shutil.rmtree(tmp_path / "cache")
    data = make_config(photos if stored_as == "folder" else tmp_path / "pack").data
    expected = contents(open_split(data, "train"))
    (cached,) = tmp_path.glob("cache/*/*")
    for _ in flips(cached, 40):
        assert contents(open_split(data, "train")) == expected


def test_a_packs_index_is_not_mapped_from_the_datas_disk(photos, tmp_path):
    assert run_pack(photos, tmp_path / "pack") == 0
    source = open_split(make_config(tmp_path / "pack").data, "train")
    expected, index = contents(source), tmp_path / "pack/xbench-train.index"
    with index.open("r+b") as file:
        file.write(bytes(index.stat().st_size))
    assert contents(source) == expected


def test_a_flipped_byte_in_an_image_stops_the_loader_and_the_advice_works(photos, tmp_path):
    assert run_pack(photos, tmp_path / "pack") == 0
    config = make_config(tmp_path / "pack", "train.global_batch=24", "run.retry_seconds=0")
    shard = tmp_path / "pack/xbench-train-00000.tar"
    with tarfile.open(shard) as tar:
        image = tar.next()
    with shard.open("r+b") as file:
        os.pwrite(file.fileno(), b"\x55", image.offset_data + image.size - 40)  # it would still decode
    with pytest.raises(ReadFailed, match=r"do not match their checksum: .*xbench-train-00000\.tar") as stop:
        train_batches(config)
    subprocess.run(re.findall("`(.*)`", str(stop.value))[0], shell=True, check=True, capture_output=True)
    (message,) = train_batches(config)[0].unreadable
    assert "marked as lost" in message and "stands in" in message


def test_a_pack_of_the_first_release_opens_whole(tmp_path):
    config = make_config(PACK_V1)
    train, val = (open_split(config.data, split) for split in ("train", "val"))
    assert (train.fingerprint, val.fingerprint) == ("0c5e7b6ee996acbd", "810e6bc13a5e7f25")
    assert [train.name(i) for i in range(9)] == [f"{name}/train_{i}.jpg" for name in CLASSES for i in range(3)]
    assert hashes(config) == [5659668114597591112, 11167698819451462400, 9419294734183770978]

    for index in range(9):
        path = tmp_path / "unpacked/train" / train.name(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(train.read(index))
    assert run_pack(tmp_path / "unpacked", tmp_path / "repacked") == 0
    assert contents(open_split(make_config(tmp_path / "repacked").data, "train")) == contents(train)


def test_damage_to_a_first_release_index_gives_no_traceback(tmp_path):
    shutil.copytree(PACK_V1, tmp_path / "pack")
    data, outcomes = make_config(tmp_path / "pack").data, Counter()
    for _ in flips(tmp_path / "pack/xbench-train.index", 300):
        try:
            contents(open_split(data, "train"))
            outcomes["opened"] += 1
        except UserError:
            outcomes["refused"] += 1
    assert outcomes["refused"] > outcomes["opened"] > 0
