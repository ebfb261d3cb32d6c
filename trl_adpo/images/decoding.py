"""One image, however it was stored, as the 8-bit RGB that a viewer would show.

A "picture" is a `(3, height, width)` tensor of levels from 0 to 255: uint8 at rest, float32 during an attack.
"""

import io
import os
import warnings
from contextlib import suppress

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from pillow_heif import register_heif_opener
from torch import Tensor

from ..terminal import printable

register_heif_opener(thumbnails=False)

MAX_PIXELS = 120_000_000
# Raster formats only: Pillow hands some others, such as EPS, to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnusableRowError(ValueError):
    """Says why a row cannot be used. Such a row is named, counted and skipped."""


class UnreadableImageError(UnusableRowError):
    """Names an image and why it cannot be used."""


def read_image(source: object) -> Image.Image:
    """Decode a path, bytes, a `datasets` image record, a PIL image, or an array of levels."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = _open(source)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
        return _upright(_to_rgb(image), image)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"{_name(source)} is past the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(f"{_name(source)} is not an image in {', '.join(FORMATS)} format") from error
    except Exception as error:  # decoders raise many kinds on damaged files
        raise UnreadableImageError(f"{_name(source)} cannot be read: {printable(str(error))}") from error


def read_picture(source: object) -> Tensor:
    return to_picture(read_image(source))


def to_picture(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(image.getchannel(band)) for band in range(3)]))


def to_image(picture: Tensor) -> Image.Image:
    return Image.merge("RGB", [Image.fromarray(band) for band in picture.cpu().numpy()])


def _name(source: object) -> str:
    path = source.get("path") if isinstance(source, dict) else getattr(source, "filename", source)
    return printable(str(path)) if isinstance(path, str | os.PathLike) and path else "An image without a file name"


def _open(source: object) -> Image.Image:
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, bytes):
        source = io.BytesIO(source)
    if isinstance(source, str) and "://" in source:
        from datasets.utils.file_utils import xopen

        if not source.rpartition("::")[2].startswith("hf://"):
            raise ValueError("addresses are not fetched; download the file first")
        with xopen(source, "rb") as remote:  # how a streamed Hub dataset names its files
            source = io.BytesIO(remote.read())
    if isinstance(source, str | os.PathLike | io.BytesIO):
        return Image.open(source, formats=FORMATS)
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, Tensor | np.ndarray):
        return _from_array(torch.as_tensor(source), channels_first=isinstance(source, Tensor))
    raise ValueError(f"expected a path, bytes, a PIL image or an array, found {type(source).__name__}")


def _from_array(array: Tensor, channels_first: bool) -> Image.Image:
    if array.is_floating_point():
        if not 0 <= array.min() <= array.max() <= 1:
            raise ValueError("a float array must lie between 0 and 1")
        array = (array * 255).round()
    elif not 0 <= array.min().item() <= array.max().item() <= 255:
        raise ValueError("an integer array must lie between 0 and 255")
    if array.ndim == 3 and array.shape[0] <= 4 and (channels_first or array.shape[2] > 4):
        array = array.permute(1, 2, 0)
    if array.ndim not in (2, 3) or (array.ndim == 3 and array.shape[2] > 4):
        raise ValueError(f"an array of shape {tuple(array.shape)} is not one image")
    return Image.fromarray((array.squeeze(2) if array.ndim == 3 else array).detach().byte().cpu().numpy())


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # convert("RGB") clips these to white. Only I;16 says what its range is.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
        white = next((top for top in ranges if values.max() <= top), values.max())
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info = {}  # so that nothing downstream rotates it a second time
    return rgb


def _upright(rgb: Image.Image, original: Image.Image) -> Image.Image:
    # ImageOps.exif_transpose rewrites every tag, and fails on any malformed one.
    with suppress(Exception):
        if (turn := _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            return rgb.transpose(turn)
    return rgb
