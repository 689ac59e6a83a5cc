"""Prints a hash of the stored JPEGs at each scale of decoding: python -m tests.data.golden_reduced"""

from pathlib import Path

import xxhash

from xbench.config.schema import DataConfig
from xbench.data.decode import decode

PHOTOS = sorted((Path(__file__).parent / "fixtures" / "train").glob("*/*.jpg"))


def compute() -> str:
    """Their shorter sides are 50 to 68, so these limits decode at 1/8, 1/4, 1/2 and in full."""
    images = (decode(path.read_bytes(), DataConfig(max_side=side)) for path in PHOTOS for side in (8, 12, 23, 45))
    return xxhash.xxh3_64_hexdigest(b"".join(image.tobytes() for image in images))


if __name__ == "__main__":
    print(compute())
