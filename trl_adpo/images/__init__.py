"""One image, however it was stored, as 8-bit RGB."""

from .decoding import MAX_PIXELS, UnreadableImageError, UnusableRowError, read_image, read_picture, to_image, to_picture

__all__ = [
    "MAX_PIXELS",
    "UnreadableImageError",
    "UnusableRowError",
    "read_image",
    "read_picture",
    "to_image",
    "to_picture",
]
