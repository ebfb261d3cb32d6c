"""What a folder tree holds, and where a row's image lies."""

import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote_to_bytes

from PIL import Image

from ..images.decoding import FORMATS

_SIDECARS = {".caption", ".jsonl", ".parquet", ".arrow", ".xmp", ".npy", ".npz", ".yaml", ".yml", ".db"}


def list_files(folder: Path) -> Iterator[str]:
    """The relative names of a tree's files. Hidden files and folders are left out."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        prefix = "" if Path(parent) == folder else f"{Path(parent).relative_to(folder).as_posix()}/"
        yield from (prefix + name for name in files if not name.startswith("."))


def list_images(folder: Path) -> list[str]:
    """The relative names of a tree's images, sorted."""
    return sorted(name for name in list_files(folder) if is_image(folder, name))


def is_image(folder: Path, name: str) -> bool:
    suffix = name[name.rfind(".") :].lower()
    if kind := mimetypes.types_map.get(suffix):
        return kind.startswith("image/")
    if suffix in _SIDECARS or not (path := folder / name).is_file():
        return False
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError:
        return suffix in Image.registered_extensions()  # broken, so it is reported when read


def storable(folder: Path, name: str) -> str:
    """The whole path, which still holds in a dataset that is joined to another.

    Arrow holds only valid UTF-8, so a name in another encoding is kept as a file address.
    """
    path = f"{folder}/{name}"
    return path if path.isprintable() else Path(path).as_uri()


def locate(value: object, root: Path) -> object:
    """Resolve a relative file name against the folder of the file that holds it."""
    if isinstance(value, dict) and not value.get("bytes"):
        value = value.get("path")
    if isinstance(value, str) and value.startswith("file:///"):
        return Path(os.fsdecode(unquote_to_bytes(value.removeprefix("file://"))))
    if not isinstance(value, str) or "://" in value:
        return value
    # As it may have been typed: on Windows, with a space after the comma, or from the home folder.
    tidied = os.path.expanduser(value.strip().replace("\\", "/"))  # noqa: PTH111
    return root / value if tidied == value or os.path.exists(root / value) else root / tidied  # noqa: PTH110
