"""Turning any ordinary still image into the 8-bit RGB that a viewer shows."""

import errno
import io
import warnings
from typing import SupportsInt

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from xbench.config.schema import DataConfig
from xbench.data import jpeg
from xbench.data.bit_depth import to_eight_bits
from xbench.data.failures import Unreadable
from xbench.data.pixel_layout import Pixels, pixels_of
from xbench.data.reduction import reduced_size, resize

#: Raise it with any change to the pixels that a file gives, or to which files are unreadable. Caches depend on it.
DECODER_VERSION = 1

# HEIC is listed so that a phone's photos are reported as unreadable instead of being left out in silence.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
MAX_FILE_BYTES = 2**30
# Not all of Pillow's formats: it hands some, such as EPS, to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_TIFF_STARTS = (b"II*\0", b"MM\0*")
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
    """An upright RGB image, reduced to `data.max_side`; or `Unreadable`."""
    content = stored if isinstance(stored, bytes) else None
    try:
        with warnings.catch_warnings(action="ignore"):  # about damaged metadata, and sizes that are checked here
            image = _open(stored)
            if not 0 < image.width * image.height <= data.max_pixels:
                raise Unreadable(f"it has {image.width} x {image.height} pixels; data.max_pixels is {data.max_pixels}")
            size = reduced_size(*image.size, data.max_side)
            # Never a script's own PIL image: its pixels would depend on whether the script had loaded it already.
            if size != image.size and content is not None and jpeg.can_be_scaled(content):
                image.draft(None, (min(size), min(size)))
            image.load()
            if image.format == "TIFF":  # Pillow turns these itself, and some versions only while loading
                size = reduced_size(*image.size, data.max_side)
            turn = _turn_to_upright(image) if data.apply_exif else None
            image = _to_rgb(to_eight_bits(image, content))
    except UnidentifiedImageError as error:
        raise Unreadable(_why_unidentified(content or b"")) from error
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers fail in many types on damaged files
        if _is_from_the_disk(error):
            raise
        raise Unreadable(str(error) or type(error).__name__) from error
    image = resize(image, *size)
    return image if turn is None else image.transpose(turn)


def size_of(stored: bytes | Image.Image | NDArray[np.uint8]) -> tuple[int, int]:
    """Width and height as stored, from the header alone; or `Unreadable`. Pillow may warn of a large size."""
    try:
        return _open(stored).size
    except MemoryError:
        raise
    except Exception as error:
        raise Unreadable(str(error)) from error


def _why_unidentified(content: bytes) -> str:
    if content.startswith(_TIFF_STARTS):
        return "it is a damaged TIFF, or one that Pillow cannot read, as with 10 or 14 bits; save it with 8 or 16 bits"
    return "it is not a JPEG, PNG or other supported image" if content else "it is empty"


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
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_pixels(stored: bytes | Image.Image | NDArray[np.uint8], data: DataConfig) -> Pixels:
    """`decode`, in the layout that augmentation works on."""
    if isinstance(stored, np.ndarray) and stored.ndim == 2 and _is_taken_as_it_is(stored, data):
        return stored.repeat(4).reshape(*stored.shape, 4)  # for tiny grey images, Pillow's overhead would dominate
    return pixels_of(decode(stored, data))


def _is_taken_as_it_is(grey: NDArray[np.uint8], data: DataConfig) -> bool:
    return 0 < grey.size <= data.max_pixels and (data.max_side is None or min(grey.shape) <= data.max_side)
