"""Files and datasets to 8-bit RGB pictures."""

from .decoding import MAX_PIXELS, UnreadableImageError, read_image, read_picture, to_image, to_picture
from .sources import list_images, load_images, locate, open_dataset, undecoded

__all__ = [
    "MAX_PIXELS",
    "UnreadableImageError",
    "list_images",
    "load_images",
    "locate",
    "open_dataset",
    "read_image",
    "read_picture",
    "to_image",
    "to_picture",
    "undecoded",
]
