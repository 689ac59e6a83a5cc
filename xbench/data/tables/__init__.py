"""Tables that name images, and perhaps their labels."""

from xbench.data.tables.images import listed_images
from xbench.data.tables.read import is_table

__all__ = ["is_table", "listed_images"]
