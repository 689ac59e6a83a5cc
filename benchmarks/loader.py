"""Our training loader beside timm's, on the same images with DeiT's augmentation, in turn in one run.

    python benchmarks/loader.py FOLDER [--workers 1] [--rounds 3] [--only folder|photos] [--json]

FOLDER holds a folder of images for each class. They are timed as they are, and as 12-megapixel photos that are made of
them. With one worker that takes 2 GB in the temporary folder. CPU time is read from /proc, so this needs Linux.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import timm.data
import torch
from PIL import ExifTags, Image, ImageOps

from xbench.config import Config, load_config, override, resolve
from xbench.data import TrainLoader, open_split
from xbench.data.decoded.cache import decoded_folder

WARM_UP = 2  # batches per worker that are not timed
PHOTO_SIZE, PHOTO_TILES, PHOTO_KINDS = (4032, 3024), 4, 8
MAX_SIDE = 512
SLOW_BATCH = 6  # where a photo is decoded, a whole batch would take many seconds


class Contender(NamedTuple):
    start: Callable[[], Iterator[object]]
    batch_size: int
    batches: int  # timed; the faster ones run for more, so that all are timed for a similar span


def cpu_seconds() -> float:
    """Of this process and its live children, user and system."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if int(fields[1]) == os.getpid():
                ticks += int(fields[11]) + int(fields[12])
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def xbench_batches(config: Config, workers: int) -> Iterator[object]:
    source = open_split(config.data, "train")
    with TrainLoader(config, source, range(10**9), range(config.train.global_batch), workers=workers) as loader:
        yield from loader


def filling_batches(config: Config, workers: int) -> Iterator[object]:
    """A first epoch: every image is decoded whole, and written to an empty cache."""
    try:
        yield from xbench_batches(config, workers)
    finally:
        shutil.rmtree(config.data.cache_dir)


def timm_batches(config: Config, workers: int, folder: Path, count: int) -> Iterator[object]:
    """Up to the uint8 batch. timm then normalises and erases on the device, which is not timed."""
    augment, dataset = config.augment, timm.data.create_dataset("", str(folder))
    if len(dataset) < count:  # one long epoch, so that timm never pays for starting another
        dataset.reader.samples = list(islice(cycle(dataset.reader.samples), count))
    collate = timm.data.FastCollateMixup(
        augment.mixup,
        augment.cutmix,
        label_smoothing=augment.label_smoothing,
        num_classes=len(dataset.reader.class_to_idx),
    )
    prefetcher = timm.data.create_loader(
        dataset,
        (3, config.data.image_size, config.data.image_size),
        config.train.global_batch,
        is_training=True,
        auto_augment=augment.policy,
        interpolation=augment.interpolation,
        collate_fn=collate,
        num_workers=workers,
        persistent_workers=False,
        use_prefetcher=True,
        device=torch.device("cpu"),
    )
    yield from prefetcher.loader


def decoded_batches(config: Config, folder: Path) -> Iterator[object]:
    """Pillow opening and decoding whole files, in this process."""
    paths = cycle(some_files(config, folder))
    while True:
        for path in islice(paths, config.train.global_batch):
            with Image.open(path) as image:
                image.load()
        yield None


def some_files(config: Config, folder: Path) -> list[Path]:
    source = open_split(config.data, "train")
    return [folder / source.name(i) for i in range(0, len(source), max(1, len(source) // 5000))]


def made_photo(paths: Iterator[Path], orientation: int) -> bytes:
    """A mosaic, since one image enlarged so far would have too little detail, and would decode too fast."""
    photo, (width, height) = Image.new("RGB", PHOTO_SIZE), (side // PHOTO_TILES for side in PHOTO_SIZE)
    for number, path in enumerate(islice(paths, PHOTO_TILES**2)):
        with Image.open(path) as image:
            tile = ImageOps.fit(image.convert("RGB"), (width, height))
        photo.paste(tile, (number % PHOTO_TILES * width, number // PHOTO_TILES * height))
    tags, file = Image.Exif(), io.BytesIO()
    tags[ExifTags.Base.Orientation] = orientation
    photo.save(file, "JPEG", quality=95, exif=tags)
    return file.getvalue()


def write_distinct(folder: Path, contents: Iterator[bytes], count: int) -> Path:
    """Files that all differ, since the cache would keep equal ones once. In a JPEG, the difference is a comment."""
    for number, content in enumerate(islice(contents, count)):
        mark, path = b"%08d" % number, folder / str(number % 2) / f"{number}.jpg"
        is_jpeg = content.startswith(b"\xff\xd8")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content[:2] + b"\xff\xfe\0\x0a" + mark + content[2:] if is_jpeg else content + mark)
    return folder


def measure(contender: Contender, warm_up: int) -> dict[str, float]:
    with closing(contender.start()) as batches:
        for _ in islice(batches, warm_up):
            pass
        cpu, wall = cpu_seconds(), time.perf_counter()
        images = sum(contender.batch_size for _ in islice(batches, contender.batches))
        wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
    return {"cpu_ms": 1000 * cpu / images, "wall_ms": 1000 * wall / images}


def summarise(rounds: list[dict[str, dict[str, float]]]) -> dict[str, dict[str, float]]:
    """Medians over the rounds. Each ratio is taken within a round, so that drift in the machine cancels."""
    summary: dict[str, dict[str, float]] = {name: {} for name in rounds[0]}
    for name, row in summary.items():
        for clock in ("cpu", "wall"):
            ratios = [each["timm"][f"{clock}_ms"] / each[name][f"{clock}_ms"] for each in rounds]
            row[f"{clock}_ms"] = statistics.median(each[name][f"{clock}_ms"] for each in rounds)
            row |= {
                f"{clock}_x": statistics.median(ratios),
                f"{clock}_x_min": min(ratios),
                f"{clock}_x_max": max(ratios),
            }
    return summary


class Race:
    """The contenders for each kind of image, and what they need in the temporary folder."""

    def __init__(self, folder: Path, scratch: Path, workers: int, batch_size: int, batches: int) -> None:
        self.folder, self.scratch, self.workers, self.batch_size = folder, scratch, workers, batch_size
        self.warm_up, self.count = WARM_UP * max(workers, 1), batches * max(workers, 1)
        self.first_epoch = 2 * self.warm_up + self.count  # in batches; those that are made ahead must be new too

    def on_the_folder(self) -> tuple[dict[str, Contender], dict[str, float]]:
        config = self._config(self.folder, self.batch_size)
        files, count = some_files(config, self.folder), self.count
        contents = (path.read_bytes() for path in cycle(files))
        distinct = write_distinct(self.scratch / "distinct", contents, self.first_epoch * self.batch_size)
        warm = override(self._config(distinct, self.batch_size), self._cache("folder"))
        contenders = {
            "timm": self._timm(config, self.folder, count),
            "xbench": self._xbench(config, 2 * count),
            "xbench, 3 repeats": self._xbench(override(config, ["augment.repeats=3"]), 4 * count),
            "xbench, filling the cache": self._filling(warm, count),
            "xbench, warm cache": self._xbench(warm, 6 * count),
            "decode alone": Contender(lambda: decoded_batches(config, self.folder), self.batch_size, count),
        }
        return contenders, self._fill(warm, distinct)

    def on_photos(self) -> tuple[dict[str, Contender], dict[str, float]]:
        """Every other one is stored on its side, as phones do."""
        paths = cycle(some_files(self._config(self.folder, self.batch_size), self.folder))
        photos = [made_photo(paths, orientation) for orientation in islice(cycle((1, 6)), PHOTO_KINDS)]
        # No fewer than a batch, or one reading would serve several of its slots.
        files = max(self.batch_size, self.first_epoch * SLOW_BATCH)
        folder = write_distinct(self.scratch / "photos", cycle(photos), files)
        whole = self._config(folder, SLOW_BATCH)
        reduced = override(whole, [f"data.max_side={MAX_SIDE}"])
        warm = override(reduced, [*self._cache("photos"), f"train.global_batch={self.batch_size}"])
        contenders = {
            "timm": self._timm(whole, folder, self.count),
            "xbench": self._xbench(whole, self.count),
            "xbench, max_side": self._xbench(reduced, self.count),
            "xbench, filling the cache": self._filling(reduced, self.count),
            "xbench, warm cache": self._xbench(warm, 4 * self.count),
        }
        return contenders, self._fill(warm, folder)

    def _config(self, folder: Path, batch_size: int) -> Config:
        settings = [f"data.root={folder.parent}", f"data.train_split={folder.name}", f"train.global_batch={batch_size}"]
        return resolve(load_config("deit_small", [*settings, "augment.repeats=1"]))

    def _cache(self, name: str) -> list[str]:
        return [f"data.cache_dir={self.scratch / 'caches' / name}", "data.cache_decoded_gb=1000"]

    def _timm(self, config: Config, folder: Path, batches: int) -> Contender:
        size = config.train.global_batch
        images = 2 * (self.warm_up + batches) * size
        return Contender(lambda: timm_batches(config, self.workers, folder, images), size, batches)

    def _xbench(self, config: Config, batches: int) -> Contender:
        return Contender(lambda: xbench_batches(config, self.workers), config.train.global_batch, batches)

    def _filling(self, config: Config, batches: int) -> Contender:
        empty = override(config, self._cache("empty"))
        return Contender(lambda: filling_batches(empty, self.workers), config.train.global_batch, batches)

    def _fill(self, config: Config, folder: Path) -> dict[str, float]:
        """Warm the cache by two epochs, and say how large the files and the cache are."""
        images = len(open_split(config.data, "train"))
        with closing(xbench_batches(config, 0)) as batches:
            for _ in islice(batches, 2 * images // self.batch_size):
                pass
        return {
            "images": images,
            "files_mb": megabytes_in(folder),
            "cache_mb": megabytes_in(decoded_folder(config.data)),
        }


def megabytes_in(folder: Path) -> float:
    return sum(path.lstat().st_blocks for path in folder.rglob("*")) * 512 / 1e6


def show(title: str, summary: dict[str, dict[str, float]], sizes: dict[str, float]) -> None:
    print(f"{title:<26}  CPU ms/image   x timm (range)        images/s  x timm")
    for name, row in summary.items():
        print(
            f"{name:<26}  {row['cpu_ms']:12.2f}  {row['cpu_x']:6.2f} ({row['cpu_x_min']:6.2f}-{row['cpu_x_max']:6.2f})"
            f"  {1000 / row['wall_ms']:8.0f}  {row['wall_x']:6.2f}"
        )
    images, files, cache = sizes["images"], sizes["files_mb"], sizes["cache_mb"]
    print(
        f"The cache takes {cache:.0f} MB for {images} images: {cache / images:.2f} MB each, "
        f"against {files / images:.2f} MB as files.\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--batches", type=int, default=4, help="timm's timed batches per worker and round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("folder", "photos"))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        race = Race(args.folder.resolve(), Path(scratch), args.workers, args.batch, args.batches)
        for kind, prepare in (("folder", race.on_the_folder), ("photos", race.on_photos)):
            if args.only not in (None, kind):
                continue
            contenders, sizes = prepare()
            summary = summarise(
                [{name: measure(each, race.warm_up) for name, each in contenders.items()} for _ in range(args.rounds)]
            )
            results[kind] = {"loaders": summary, **sizes}
            if not args.json:
                show(kind, summary, sizes)
    if args.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
