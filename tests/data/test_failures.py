"""A bad file gets a stand-in. A failed read never does, from any source."""

import errno
import io
import os
import shutil
import subprocess
from urllib.error import URLError

import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from tests.data.support import encoded, evaluated, hashes, make_config, picture, train_batches
from tests.data.test_doctor import backends, doctor  # noqa: F401
from tests.data.test_shards import run_pack, write_parquet
from xbench.data import TrainLoader, Unreadable, from_dataset, open_split
from xbench.data.sources import folder, listing, parquet
from xbench.data.sources.items import ItemSource
from xbench.errors import ReadFailed, UserError

WHOLE = ("train.global_batch=24", "run.retry_seconds=0")


def cut_short(path):
    os.truncate(path, path.stat().st_size // 8)


def replace_with_a_folder(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize("fault", [os.unlink, cut_short, replace_with_a_folder])
@pytest.mark.parametrize("name", ["data/train/Zebra/Zebra_3.jpg", "pack/xbench-train-00001.tar"])
def test_a_file_that_changes_under_a_run_is_no_bad_file(root, tmp_path, name, fault):
    assert run_pack(root, tmp_path / "pack") == 0
    config = make_config(tmp_path / name.partition("/")[0], *WHOLE)
    source = open_split(config.data, "train")
    fault(tmp_path / name)
    with pytest.raises(ReadFailed, match=os.path.basename(name)):
        train_batches(config, source=source)
    with pytest.raises(ReadFailed):
        evaluated(config, source)


class Raising(list):
    def __init__(self, errors):
        super().__init__((picture(label), label) for label in range(12))
        self.targets, self.errors = range(12), errors

    def __getitem__(self, index):
        if error := self.errors(index):
            raise error
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "Input/output error"), TimeoutError(), URLError("no route"), OSError("AWS Error")]
)
def test_a_scripts_io_errors_get_no_stand_in(error):
    source = from_dataset(Raising({3: error}.get))
    with pytest.raises(ReadFailed, match=r"Cannot read item 3: \S.*raise xbench\.data\.Unreadable"):
        train_batches(make_config("demo", *WHOLE), source=source)


def test_a_scripts_bad_files_do(root):
    (root / "train/Zebra/Zebra_0.jpg").write_bytes(b"junk")
    cut_short(root / "train/Zebra/Zebra_3.jpg")
    for dataset in (ImageFolder(root / "train"), Raising(dict.fromkeys((3, 4), Unreadable("lost")).get)):
        (batch,) = train_batches(make_config("demo", *WHOLE), range(1), source=from_dataset(dataset))
        assert len(batch.unreadable) == 2


def test_a_stand_in_that_cannot_be_read_is_not_passed_over():
    source = from_dataset(Raising(lambda index: Unreadable("bad") if index == 3 else OSError(errno.EIO, "I/O")))
    config = make_config("demo", "run.retry_seconds=0")
    for slot in range(12):
        with pytest.raises(ReadFailed):
            train_batches(config, range(1), range(slot, slot + 1), source=source)


def test_an_image_that_pillow_reads_late():
    class Dropping(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 1000:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(min(size, 500))

    image = Image.open(Dropping(encoded(picture(0, 200, 200))))
    with pytest.raises(ReadFailed, match="Input/output error"):
        evaluated(make_config("demo", *WHOLE), from_dataset([(image, 0)]))


def test_reads_that_each_fail_once_change_nothing():
    reads = iter(range(10**6))
    flaky = from_dataset(Raising(lambda index: next(reads) % 2 == 0 and OSError(errno.EIO, "Input/output error")))
    config = make_config("demo", "run.retry_seconds=2")
    assert hashes(config, range(1), source=flaky) == hashes(config, range(1), source=from_dataset(Raising({}.get)))


def test_workers_are_asked_again_for_a_failed_batch(root):
    config = make_config(root, "run.retry_seconds=0")
    expected = hashes(config, range(8))
    with TrainLoader(config, open_split(config.data, "train"), range(8), range(12), workers=1) as loader:
        (root / "train").rename(root / "away")
        pipeline = loader.pipeline()
        with pytest.raises(ReadFailed, match="No such file"):
            pipeline.take()
        for jobs, _ in pipeline._pending:
            for job in jobs:
                job.promise.exception()  # all that was prepared ahead has failed too
        (root / "away").rename(root / "train")
        assert [batch.hash for batch in iter(pipeline.take, None)] == expected


def test_a_failed_read_does_not_enter_a_fingerprint():
    with pytest.raises(ReadFailed):
        _ = ItemSource(Raising({0: OSError(errno.EIO, "Input/output error")}.get), lambda size: {}).fingerprint


def test_a_list_made_while_linked_files_are_away_is_not_kept(root, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "CACHE_FROM", 0)
    data, disk = make_config(root).data, tmp_path / "disk"
    shutil.copytree(root / "val/Zebra", disk)
    (root / "train/Zebra/more").symlink_to(disk)
    disk.rename(tmp_path / "away")
    assert len(open_split(data, "train")) == 24
    (tmp_path / "away").rename(disk)
    assert len(open_split(data, "train")) == 27
    (root / "train/Zebra/linked.jpg").symlink_to(tmp_path / "away.jpg")
    with pytest.raises(UserError, match=r"linked\.jpg is a broken link") as refusal:
        open_split(data, "train")
    subprocess.run(str(refusal.value).split("`")[1], shell=True, check=True)
    assert list(open_split(data, "train").sizes).count(0) == 1  # as the first release listed the link


def test_packing_goes_on_after_a_failed_read_of_parquet(photos, tmp_path, monkeypatch):
    write_parquet(photos, tmp_path / "hub", "names")
    file_type = pytest.importorskip("pyarrow.parquet").ParquetFile
    iter_batches, reads = file_type.iter_batches, iter(range(10**6))

    def failing_once(self, *args, **options):
        for batch in iter_batches(self, *args, **options):
            if next(reads) == 5:
                raise OSError(errno.ESTALE, "Stale file handle")
            yield batch

    monkeypatch.setattr(parquet, "_ROWS_AT_ONCE", 2)
    monkeypatch.setattr(file_type, "iter_batches", failing_once)
    assert run_pack(tmp_path / "hub", tmp_path / "pack") == 0
    assert hashes(make_config(tmp_path / "pack")) == hashes(make_config(photos))


def test_the_doctor_lists_failed_reads_without_waiting(root, monkeypatch, capsys):
    read = folder.FolderSource.read

    def refusing(self, index):
        if self.name(index) == "Zebra/Zebra_9.jpg":
            raise PermissionError(errno.EACCES, "Permission denied")
        return read(self, index)

    monkeypatch.setattr(folder.FolderSource, "read", refusing)
    assert doctor(root) == 1
    assert "train: Cannot read Zebra/Zebra_9.jpg: Permission denied" in capsys.readouterr().out
