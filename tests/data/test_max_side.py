"""`data.max_side` gives what plain Pillow gives by `draft` and `resize`, on every path."""

import io
import os
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.data import golden_reduced
from tests.data.support import DEIT, encoded, evaluated, make_config, picture, train_batches
from tests.data.test_decode import exif
from xbench.config.schema import DataConfig
from xbench.data import TrainLoader, Unreadable, from_dataset, open_split
from xbench.data.decode import decode
from xbench.data.pixel_limit import image_between_limits

SIDE, BICUBIC = 24, Image.Resampling.BICUBIC
DATA = DataConfig(max_side=SIDE)
LARGE = picture(3, 101, 203)


def by_pillow(stored, side=SIDE):
    image = Image.open(io.BytesIO(stored)) if isinstance(stored, bytes) else Image.fromarray(np.asarray(stored))
    size = [int(length * side / min(image.size) + 0.5) for length in image.size]
    if min(image.size) > side:
        image.draft(None, (side, side))
        # Rows, then columns. In one call, Pillow 13 sometimes takes the columns first, and so rounds differently.
        image = image.convert("RGB").resize((size[0], image.height), BICUBIC).resize(size, BICUBIC)
    return ImageOps.exif_transpose(image).convert("RGB")


def with_a_second_frame():
    return encoded(LARGE, "MPO", save_all=True, append_images=[Image.fromarray(picture(4))], exif=exif(6))


KINDS = {
    **{f"jpeg of {rows} rows": encoded(picture(1, rows, 211)) for rows in (23, 24, 25, 47, 48, 97, 192, 260)},
    **{f"orientation {number}": encoded(LARGE, exif=exif(number)) for number in range(2, 9)},
    "progressive": encoded(LARGE, progressive=True),
    "restarts": encoded(LARGE, restart_marker_blocks=3, subsampling=1),
    "grey": encoded(LARGE[..., 0]),
    "cmyk": encoded(Image.fromarray(LARGE).convert("CMYK")),
    "phone photo with a second frame": with_a_second_frame(),
    "png": encoded(LARGE, "PNG", exif=exif(8)),
    "gif": encoded(LARGE, "GIF"),
    "array": LARGE,
    "grey array": LARGE[..., 0],
    "PIL image": Image.fromarray(LARGE),
}


@pytest.mark.parametrize("kind", KINDS)
def test_decode_equals_pillow(kind):
    assert np.array_equal(decode(KINDS[kind], DATA), by_pillow(KINDS[kind]))


def test_a_turned_tiff_keeps_its_shape():
    content = encoded(LARGE, "TIFF", exif=exif(6), compression="tiff_lzw")
    assert np.array_equal(decode(content, DATA), by_pillow(np.rot90(LARGE, -1)))


def test_the_bits_are_the_same_without_vector_instructions(tmp_path, request):
    kernels = request.config.cache.mkdir("plain-reduction") if hasattr(request.config, "cache") else tmp_path
    switches = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_LOOP_VECTORIZE": "0"}
    switches |= {"JSIMD_FORCENONE": "1", "NUMBA_CACHE_DIR": str(kernels)}
    command = [sys.executable, "-m", "tests.data.golden_reduced"]
    output = subprocess.check_output(command, env=os.environ | switches, cwd=Path(__file__).parents[2], timeout=600)
    assert output.decode().strip() == golden_reduced.compute() == "5bb50bfc3f7eed23"


def square(image):
    return image.resize((32, 32))


@pytest.mark.parametrize("transform", [None, square])
def test_every_loader_sees_the_reduced_images(transform):
    plain = make_config("demo", *DEIT, f"train.global_batch={3 * len(KINDS)}")
    reducing = replace(plain, data=replace(plain.data, max_side=SIDE))
    large = from_dataset([(stored, 0) for stored in KINDS.values()])
    small = from_dataset([(by_pillow(stored), 0) for stored in KINDS.values()])

    def batch_hash(config, source, slots):
        with TrainLoader(config, source, range(1), slots, workers=0, transform=transform) as loader:
            return next(iter(loader)).hash

    slots = range(plain.train.global_batch)
    in_slices = sum(batch_hash(reducing, large, slots[start::2]) for start in (0, 1)) % 2**64
    assert in_slices == batch_hash(plain, small, slots)
    assert np.array_equal(evaluated(reducing, large).images, evaluated(plain, small).images)


def test_a_worker_reduces_alike(photos):
    config = make_config(photos, *DEIT, "data.max_side=20")
    assert [batch.hash for batch in train_batches(config, workers=1)] == [batch.hash for batch in train_batches(config)]


def test_a_scripts_open_jpeg_is_left_alone_and_gives_the_same_loaded_or_not():
    image = Image.open(io.BytesIO(encoded(LARGE)))
    first = decode(image, DATA)
    assert image.size == (203, 101)
    assert np.array_equal(first, by_pillow(image))


def test_a_lossless_jpeg_is_decoded_whole():
    """It has no scaled decoding. Here each sample is coded in one bit, as equal to the one before: mid-grey."""

    def segment(marker, content):
        return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content

    frame = segment(0xC3, struct.pack(">BHHB3B", 8, 96, 104, 1, 1, 0x11, 0))
    code, scan = segment(0xC4, bytes([0, 1, *[0] * 15, 0])), segment(0xDA, bytes([1, 1, 0, 1, 0, 0]))
    content = b"\xff\xd8" + frame + code + scan + bytes(96 * 104 // 8) + b"\xff\xd9"
    drafts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("PIL.JpegImagePlugin.JpegImageFile.draft", lambda *arguments: drafts.append(arguments))
        assert np.array_equal(decode(content, DATA), np.full((24, 26, 3), 128))
    assert not drafts


def test_the_pixel_limit_judges_the_stored_size():
    with pytest.raises(Unreadable, match="203 x 101"):
        decode(encoded(LARGE), replace(DATA, max_pixels=20_000))


def test_the_search_between_pixel_limits_follows_the_reduced_shape(tmp_path):
    """21 x 20 is reduced to 8 x 8, so evaluation resizes it to 36 x 36 and not to 37 x 36."""
    (tmp_path / "val" / "a").mkdir(parents=True)
    (tmp_path / "val" / "a" / "0.png").write_bytes(encoded(picture(0, 20, 21), "PNG"))
    data = make_config(tmp_path, "data.max_side=8", "data.max_pixels=1000").data
    assert image_between_limits(open_split(data, "val"), "val", data, 36 * 36, 0) == "a/0.png"
