"""Turning any ordinary still image into the 8-bit RGB that a viewer shows."""

import errno
import io
import warnings
from typing import SupportsInt

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from xbench.config.schema import DataConfig
from xbench.data.failures import Unreadable

#: uint8 [height, width, 4]: red, green, blue and a spare byte, so that a pixel is one machine word.
Pixels = NDArray[np.uint8]

# HEIC is listed so that a phone's photos are reported as unreadable instead of being left out in silence.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
MAX_FILE_BYTES = 2**30
# Not all of Pillow's formats: it hands some, such as EPS, to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_file_size(size: SupportsInt) -> None:
    if int(size) > MAX_FILE_BYTES:
        raise Unreadable(f"the file is larger than {MAX_FILE_BYTES >> 30} GiB")


def decode(stored: bytes | Image.Image | NDArray[np.uint8], data: DataConfig) -> Image.Image:
    """An upright RGB image, or `Unreadable`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about damaged metadata, and sizes that are checked here
            image = _open(stored)
            if not 0 < image.width * image.height <= data.max_pixels:
                raise Unreadable(f"it has {image.width} x {image.height} pixels; data.max_pixels is {data.max_pixels}")
            image.load()
            turn = _turn_to_upright(image) if data.apply_exif else None
            image = _to_rgb(image)
    except UnidentifiedImageError as error:
        raise Unreadable("it is not a JPEG, PNG or other supported image" if stored else "it is empty") from error
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers fail in many types on damaged files
        if _is_from_the_disk(error):
            raise
        raise Unreadable(str(error) or type(error).__name__) from error
    return image if turn is None else image.transpose(turn)


def size_of(stored: bytes | Image.Image | NDArray[np.uint8]) -> tuple[int, int]:
    """Width and height as stored, from the header alone; or `Unreadable`. Pillow may warn of a large size."""
    try:
        return _open(stored).size
    except MemoryError:
        raise
    except Exception as error:
        raise Unreadable(str(error)) from error


def _is_from_the_disk(error: Exception) -> bool:
    """A script's PIL image may be read only now. EINVAL is a seek to where a damaged header points."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def _turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a damaged tag says nothing about the pixels
        return None


def _open(stored: bytes | Image.Image | NDArray[np.uint8]) -> Image.Image:
    if isinstance(stored, bytes):
        Image.init()
        return Image.open(io.BytesIO(stored), formats=[name for name in _FORMATS if name in Image.OPEN])
    if isinstance(stored, np.ndarray):
        return Image.fromarray(stored[..., 0] if stored.shape[2:] == (1,) else stored)
    return stored


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise Unreadable("its pixels are floating-point, with no known range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_pixels(stored: bytes | Image.Image | NDArray[np.uint8], data: DataConfig) -> Pixels:
    """`decode`, in the layout that augmentation works on."""
    if isinstance(stored, np.ndarray) and stored.ndim == 2 and 0 < stored.size <= data.max_pixels:
        return stored.repeat(4).reshape(*stored.shape, 4)  # for tiny grey images, Pillow's overhead would dominate
    image = decode(stored, data)
    return np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8).reshape(image.height, image.width, 4)
