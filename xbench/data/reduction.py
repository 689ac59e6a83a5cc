"""`data.max_side`: making a large image smaller before anything else is done with it."""

from PIL import Image

from xbench.data.pixel_layout import image_of, pixels_of


def reduced_size(width: int, height: int, max_side: int | None) -> tuple[int, int]:
    """The longer side is rounded to the nearest pixel, and halves up."""
    shorter = min(width, height)
    if max_side is None or shorter <= max_side:
        return width, height
    return (width * max_side + shorter // 2) // shorter, (height * max_side + shorter // 2) // shorter


def resize(image: Image.Image, width: int, height: int) -> Image.Image:
    """Pillow's bicubic resize of an RGB image, in a fraction of its time, and always of rows and then columns."""
    if image.size == (width, height):
        return image
    from xbench.data.augment import kernels  # brings Numba, which an evaluation of small images never needs

    return image_of(kernels.resized(pixels_of(image), height, width))
