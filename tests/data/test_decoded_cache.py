"""The decoded cache changes the time that a batch takes, and nothing else."""

import errno
import fcntl
import logging
import os
import random
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from tests.data.support import DEIT, encoded, evaluated, hashes, make_config, picture, train_batches
from tests.data.test_max_side import KINDS, square
from tests.data.test_shards import run_pack
from xbench.config.plan import Hardware
from xbench.data import TrainLoader, from_dataset, open_split
from xbench.data.decoded import entry, store
from xbench.errors import ReadFailed
from xbench.train.cautions import cautions

ON = "data.cache_decoded_gb=1"
EPOCH = "train.global_batch=24"  # a step reads every image
HALF = 160_000  # bytes, about half of what the training images take


@pytest.fixture(autouse=True)
def whatever_the_disk_has_free(monkeypatch):
    monkeypatch.setattr(store, "_LEAST_RESERVE", 0)
    monkeypatch.setattr(store, "_MOST_RESERVE", 0)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache" / "decoded-v1"


@pytest.fixture
def decodes(monkeypatch):
    """Gives the number of JPEGs that Pillow has decoded since it was last asked."""
    calls, original = [], Image._getdecoder
    monkeypatch.setattr(Image, "_getdecoder", lambda *given: calls.append(given[1]) or original(*given))

    def since_last_time():
        count = calls.count("jpeg")
        calls.clear()
        return count

    return since_last_time


def entries(folder):
    return sorted(folder.glob("shelves/*/[0-9]*"))


def identities(folder):
    return {(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in entries(folder)}


def taken(folder):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in entries(folder))


def limit(size):
    return f"data.cache_decoded_gb={size / 1e9:.9f}"


def other_data(seed):
    return from_dataset([(encoded(picture(seed + number, 60, 70)), (seed + number) % 5) for number in range(24)])


@pytest.mark.parametrize("settings", [(), ("data.max_side=30",)])
def test_batches_are_the_same_cold_and_warm_and_a_warm_one_decodes_nothing(photos, decodes, settings):
    plain, cached = make_config(photos, *DEIT, *settings), make_config(photos, *DEIT, *settings, ON)
    expected = hashes(plain), evaluated(plain).images
    for is_warm in (False, True):
        decodes()
        assert hashes(cached) == expected[0]
        assert np.array_equal(evaluated(cached).images, expected[1])
        assert (decodes() == 0) == is_warm


@pytest.mark.parametrize("transform", [None, square])
def test_every_kind_of_item_of_a_scripts_data_set(transform, folder):
    source = from_dataset([(stored, 0) for stored in KINDS.values()])

    def epoch(*settings):
        config = make_config("demo", f"train.global_batch={len(KINDS)}", *settings)
        with TrainLoader(config, source, range(2), range(len(KINDS)), workers=0, transform=transform) as loader:
            return [batch.hash for batch in loader]

    assert epoch(ON) == epoch()
    assert len(entries(folder)) == sum(isinstance(stored, bytes) for stored in KINDS.values())


def test_damaged_files_are_unreadable_alike():
    generator, original, damaged = random.Random(0), encoded(picture(1, 70, 45)), []
    for _ in range(150):
        at = generator.randrange(2, len(original))
        damaged.append((original[:at] + b"\xff" + generator.randbytes(1) + original[at + 2 :], 0))
    # Training's short cut passes over this empty profile, and Pillow's parser does not.
    damaged.append((original[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + original[2:], 0))
    source = from_dataset(damaged)

    def outcome(*settings):
        config = make_config("demo", "train.global_batch=151", "data.max_pixels=100000", *settings)
        batches, scored = train_batches(config, range(2), source=source), evaluated(config, source)
        return [(batch.hash, batch.unreadable) for batch in batches], scored.unreadable, scored.images.numpy().tobytes()

    expected = outcome()
    assert expected[1]
    assert outcome(ON) == outcome(ON) == expected


@pytest.mark.parametrize("setting", ["data.max_side=30", "data.apply_exif=false", "data.max_pixels=5000"])
def test_other_settings_do_not_get_these_pixels(setting):
    source = from_dataset([(KINDS["orientation 6"], 0), (encoded(picture(0)), 1)])
    before = hashes(make_config("demo", ON), source=source)
    assert hashes(make_config("demo", ON, setting), source=source) == hashes(
        make_config("demo", setting), source=source
    )
    assert hashes(make_config("demo", setting), source=source) != before


def test_another_decoder_does_not_get_these_pixels(photos, decodes, monkeypatch):
    evaluated(make_config(photos, ON))
    monkeypatch.setattr("xbench.data.decoded.cache._decoder_versions", lambda: ("another",))
    evaluated(make_config(photos, ON))
    assert decodes() == 2 * 9


def test_a_file_rewritten_with_its_size_and_time_is_not_served_stale(tmp_path, folder):
    path = tmp_path / "data" / "val" / "a" / "0.bmp"
    path.parent.mkdir(parents=True)
    config = make_config(tmp_path / "data", ON)
    for level in (10, 20, 30):
        path.write_bytes(encoded(np.full((40, 40, 3), level, np.uint8), "BMP"))
        os.utime(path, ns=(0, 0))
        assert (evaluated(config).images == level).all()
    assert len(entries(folder)) == len(list(folder.glob("by-key/*"))) == 1


def test_a_read_fails_though_its_image_is_cached(root):
    config = make_config(root, EPOCH, ON, "run.retry_seconds=0")
    source = open_split(config.data, "train")
    hashes(config, source=source)
    (root / "train" / "Zebra" / "Zebra_3.jpg").unlink()
    with pytest.raises(ReadFailed, match="Zebra_3"):
        hashes(config, source=source)


def test_a_pack_and_a_grown_folder_use_the_images_that_are_there(root, tmp_path, decodes):
    hashes(make_config(root, EPOCH, ON))
    assert run_pack(root, tmp_path / "pack") == 0
    (root / "train" / "class2" / "added.jpg").write_bytes(encoded(picture(999)))
    decodes()
    hashes(make_config(tmp_path / "pack", EPOCH, ON))
    hashes(make_config(root, "train.global_batch=25", ON))
    assert decodes() == 1


def test_the_part_that_fits_stays(photos, folder, decodes):
    config = make_config(photos, EPOCH, limit(HALF))
    assert hashes(config, range(12)) == hashes(make_config(photos, EPOCH), range(12))
    kept = identities(folder)
    assert 0.7 * HALF < taken(folder) <= HALF
    decodes()
    hashes(config, range(12, 15))
    assert kept <= identities(folder)
    assert decodes() <= 3 * (24 - len(kept))


def test_data_that_is_in_use_keeps_its_room_and_then_gives_way(photos, folder):
    config = make_config(photos, EPOCH, limit(HALF))
    with TrainLoader(config, open_split(config.data, "train"), range(3), range(24), workers=0) as loader:
        list(loader)
        kept = identities(folder)
        hashes(config, source=other_data(0))
        assert kept <= identities(folder)
    hashes(config, source=other_data(0))
    assert len(kept & identities(folder)) <= 1
    assert 0.7 * HALF < taken(folder) <= HALF
    assert all(link.exists() for link in folder.glob("by-key/*"))


def test_the_data_that_was_used_longest_ago_gives_way_first(folder, decodes):
    config = make_config("demo", EPOCH, limit(850_000))  # for two of the three
    for seed in (0, 101, 202):
        hashes(config, range(1), source=other_data(seed))
        for marker in folder.glob("shelves/*/in-use"):  # further apart than any clock's tick
            os.utime(marker, (0, marker.stat().st_mtime - 10))
    decodes()
    hashes(config, range(1), source=other_data(101))
    assert decodes() == 0


def test_a_lower_limit_and_a_users_rm_are_noticed(photos, folder):
    hashes(make_config(photos, EPOCH, ON))
    config = make_config(photos, EPOCH, limit(HALF))
    hashes(config, range(0))
    assert 0.7 * HALF < taken(folder) <= HALF
    shutil.rmtree(folder / "shelves")
    hashes(config)
    assert 0.7 * HALF < taken(folder) <= HALF


def test_workers_of_two_runs_keep_one_copy_within_the_limit(folder):
    config, source = make_config("demo", EPOCH, limit(HALF)), other_data(0)
    expected = hashes(make_config("demo", EPOCH), range(6), source=source)
    one, two = (TrainLoader(config, source, range(6), range(24), workers=3) for _ in range(2))
    with one, two:
        assert [(a.hash, b.hash) for a, b in zip(one, two, strict=True)] == list(zip(expected, expected, strict=True))
    assert 0.7 * HALF < taken(folder) <= HALF
    assert len({path.read_bytes() for path in entries(folder)}) == len(entries(folder))


def in_a_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_many_writers_never_pass_the_limit(folder):
    def write(number):
        for turn in range(6):
            shelf = store.Store(str(folder), f"{number % 3}-{turn}", HALF)
            with shelf.in_use():
                for index in range(12):
                    shelf.add(index, bytes([number % 3, turn, index, *[0] * 13]), picture(index, 40, 50))
                with open(folder / "usage") as usage:
                    fcntl.flock(usage, fcntl.LOCK_EX)  # so that no file goes while they are listed
                    assert taken(folder) <= HALF

    children = [in_a_child(lambda number=number: write(number)) for number in range(8)]
    assert [exit_code(child) for child in children] == [0] * 8
    assert taken(folder) > 0


@pytest.mark.parametrize("where", ["xbench.data.decoded.entry._checksum", "xbench.data.decoded.store._cost"])
def test_a_writer_that_is_killed_leaves_a_working_cache(photos, folder, decodes, monkeypatch, where):
    config, expected = make_config(photos, EPOCH, ON), hashes(make_config(photos, EPOCH))

    def die():
        monkeypatch.setattr(where, lambda *given: os.kill(os.getpid(), signal.SIGKILL))
        hashes(config)

    assert exit_code(in_a_child(die)) == -signal.SIGKILL
    assert hashes(config) == expected
    decodes()
    assert hashes(config) == expected
    assert decodes() == 0


def test_damaged_entries_are_made_again(photos, folder, decodes):
    config = make_config(photos, EPOCH, ON)
    expected, paths = hashes(config), entries(folder)
    whole = [path.read_bytes() for path in paths]
    paths[0].write_bytes(b"")
    paths[1].write_bytes(whole[1][:-1])
    paths[2].write_bytes(whole[2][:4096].ljust(len(whole[2]), b"\0"))  # as after a power loss
    paths[3].write_bytes(whole[3][:24] + whole[3][28:32] + whole[3][24:28] + whole[3][32:])  # height for width
    paths[4].write_bytes(whole[5])
    (folder / "usage").write_bytes(b"\x7f" * 8)
    decodes()
    assert hashes(config) == expected
    assert decodes() == 5
    assert [path.read_bytes() for path in paths] == whole


def test_a_disk_that_fills_up_fails_nothing(photos, monkeypatch):
    def write_a_part(file, key, image):
        file.write(b"xbpixels" + key)
        raise OSError(errno.ENOSPC, "No space left on device")

    config, expected = make_config(photos, EPOCH, ON), hashes(make_config(photos, EPOCH))
    with monkeypatch.context() as patch:
        patch.setattr(entry, "write", write_a_part)
        assert hashes(config) == expected
    assert hashes(config) == expected


def test_a_tenth_of_the_disk_is_left_free(photos, folder, monkeypatch, caplog):
    def small_disk(path):
        free = 100_000 + HALF - taken(folder) - others
        return os.statvfs_result((1, 1, 1_000_000, free, free, 0, 0, 0, 0, 255))

    monkeypatch.setattr(store, "_MOST_RESERVE", 10**10)
    monkeypatch.setattr(os, "statvfs", small_disk)
    others = 0
    hashes(make_config(photos, EPOCH, ON))
    assert 0.7 * HALF < taken(folder) <= HALF
    assert not caplog.messages
    others = HALF
    hashes(make_config(photos, EPOCH, ON))
    assert "nearly full" in caplog.text


def test_a_read_only_cache_is_read_and_gets_one_warning(photos, folder, decodes, monkeypatch, caplog):
    def refuse(path, *given, **named):
        raise OSError(errno.EROFS, "Read-only file system")

    config = make_config(photos, EPOCH, ON)
    expected = hashes(config), evaluated(make_config(photos)).images
    monkeypatch.setattr(os, "open", refuse)
    decodes()
    with caplog.at_level(logging.WARNING):
        assert hashes(config) == expected[0]
        assert decodes() == 0
        assert np.array_equal(evaluated(config).images, expected[1])
    (message,) = caplog.messages
    assert "Read-only file system" in message
    assert "data.cache_dir" in message
    assert len(entries(folder)) == 24


def test_the_cache_may_be_deleted_under_a_run(photos, folder):
    config = make_config(photos, EPOCH, ON)
    with TrainLoader(config, open_split(config.data, "train"), range(3), range(24), workers=0) as loader:
        found = []
        for batch in loader:
            found.append(batch.hash)
            shutil.rmtree(folder, ignore_errors=True)
    assert found == hashes(make_config(photos, EPOCH))


def test_a_suspended_job_with_the_lock_does_not_hold_up_a_run(photos, folder, monkeypatch):
    monkeypatch.setattr(store, "_WRITER_PATIENCE", 0.01)
    folder.mkdir(parents=True)
    with open(folder / "usage", "w") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        assert hashes(make_config(photos, EPOCH, ON)) == hashes(make_config(photos, EPOCH))
    assert not entries(folder)


def test_nothing_is_written_when_it_is_off_or_has_no_use(photos, folder):
    hashes(make_config(photos))
    hashes(make_config("demo", ON))
    assert not folder.exists()


def notes(config, source=None):
    source = source or open_split(config.data, "train")
    return [
        note
        for note in cautions(config, Hardware("cpu", "CPU", 1, 1, "fp32"), source)
        if "data." in note or "GB" in note
    ]


def test_the_plan_says_where_the_cache_is_or_that_it_has_no_effect(photos, folder):
    assert notes(make_config(photos)) == []
    assert notes(make_config(photos, ON)) == [f"up to 1 GB of decoded images are kept in {folder}"]
    assert "has no effect" in notes(make_config("demo", ON))[0]
    assert "if your data set gives encoded bytes" in notes(make_config("demo", ON), other_data(0))[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["data.max_side=36"], ""),
        (["data.max_side=35"], "below the 36 px that evaluation resizes to"),
        (["data.max_side=40", "data.image_size=48", "data.eval_size=32", "data.crop_pct=1"], "48 px that training"),
    ],
)
def test_the_plan_notes_a_max_side_that_is_too_small(photos, settings, expected):
    found = notes(make_config(photos, *settings))
    assert [expected in note for note in found] == ([True] if expected else [])
