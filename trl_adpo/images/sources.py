"""Folders, Parquet and JSON Lines files and Hub datasets, as `datasets` objects that decode on access."""

import logging
import mimetypes
import os
import re
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

import datasets
import pyarrow
from datasets import Dataset, IterableDataset
from PIL import Image
from pyarrow import parquet

from ..files import read_json_lines
from .decoding import FORMATS, UnreadableImageError, read_image

logger = logging.getLogger(__name__)

IMAGE_COLUMNS = ("image", "images", "adversarial_image")
_SIDECARS = {".caption", ".jsonl", ".parquet", ".xmp", ".npy", ".npz", ".yaml", ".yml", ".db"}


def load_images(
    source: str | os.PathLike[str], split: str = "train", *, name: str | None = None, streaming: bool | None = None
) -> Dataset | IterableDataset:
    """Open a folder tree, a Parquet or JSON Lines file, or a Hub dataset, without decoding any image.

    Rows give `image` as upright 8-bit RGB. An unreadable one is named in a warning and given as `None`, which the
    trainer counts and skips. `split` and `name` pick a Hub dataset's split and configuration. A Hub dataset is
    streamed unless `streaming=False`; local files are indexed unless `streaming=True`.
    """
    dataset = open_dataset(source, split, name=name, streaming=streaming)
    path = Path(source).expanduser().absolute()
    decode = partial(_decode_batch, root=path.parent if path.is_file() else path)
    if isinstance(dataset, IterableDataset):
        return dataset.map(decode, batched=True, batch_size=1, features=_decoded_features(dataset))
    return dataset.with_transform(decode)


def open_dataset(
    source: str | os.PathLike[str], split: str = "train", *, name: str | None = None, streaming: bool | None = None
) -> Dataset | IterableDataset:
    """As `load_images`, with the images left as they are stored."""
    path = Path(source).expanduser()
    if path.exists():
        dataset = _open_local(path.absolute(), streaming=bool(streaming))
    elif isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not _looks_local(path):
        dataset = datasets.load_dataset(source, name, split=split, streaming=streaming is not False)
    else:
        raise FileNotFoundError(f"{source} is neither a folder, a file nor a Hub dataset name (owner/name).")

    dataset = undecoded(dataset)
    if dataset.column_names is not None and not {"image", "images"} & set(dataset.column_names):
        typed = [column for column, kind in (dataset.features or {}).items() if isinstance(kind, datasets.Image)]
        if len(typed) != 1:
            raise ValueError(f"{source} has no `image` column. Its columns are {dataset.column_names}.")
        dataset = dataset.rename_column(typed[0], "image")
    return dataset


def undecoded(dataset: Any) -> Any:
    """Stop `datasets` from decoding images itself: one truncated file or bad EXIF tag would end the run."""
    if not isinstance(dataset, Dataset | IterableDataset):
        return dataset
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        return dataset  # its transform expects what it was written for
    for column, kind in (dataset.features or {}).items():
        if not isinstance(image := getattr(kind, "feature", kind), datasets.Image) or not image.decode:
            continue
        if isinstance(dataset, IterableDataset):
            return dataset.decode(False)
        dataset = dataset.with_format(None)  # a copy; a cast would rewrite a list column on disk
        getattr(dataset.info.features[column], "feature", dataset.info.features[column]).decode = False
    return dataset


def as_stored(dataset: Dataset, root: Path) -> tuple[Dataset, Path]:
    """Undo `load_images`, so that labels can be read without decoding. Also give the folder that names start from."""
    transform = dataset.format["format_kwargs"].get("transform")
    if isinstance(transform, partial) and transform.func is _decode_batch:
        return dataset.with_format(None), transform.keywords["root"]
    return undecoded(dataset if transform else dataset.with_format(None)), root


def list_images(folder: Path, recursive: bool = True) -> list[str]:
    """The relative names of a tree's images, sorted. Hidden files and folders are left out."""
    names, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if recursive and not name.startswith((".", "__MACOSX")))
        prefix = "" if Path(parent) == folder else f"{Path(parent).relative_to(folder).as_posix()}/"
        names += [prefix + name for name in files if not name.startswith(".") and _is_image(parent, name)]
    return sorted(names)


def _is_image(parent: str, name: str) -> bool:
    suffix = name[name.rfind(".") :].lower()
    if kind := mimetypes.types_map.get(suffix):
        return kind.startswith("image/")
    if suffix in _SIDECARS or not (path := Path(parent, name)).is_file():
        return False
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError:
        return suffix in Image.registered_extensions()  # broken, so it is reported when read


def _looks_local(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".jsonl", ".json") or path.parent.is_dir()


def _open_local(path: Path, streaming: bool) -> Dataset | IterableDataset:
    if path.is_dir():
        if not (names := list_images(path)):
            raise ValueError(f"No images were found in {path} or its subfolders.")
        dataset = Dataset.from_dict({"image": [_storable(f"{path}/{name}") for name in names]})
    elif path.suffix.lower() == ".parquet":
        return _open_parquet(path, streaming)
    elif path.suffix.lower() in (".jsonl", ".json", ".ndjson"):
        dataset = _open_json_lines(path)
    else:
        raise ValueError(f"{path} is not a folder, a Parquet file or a JSON Lines file.")
    return dataset.to_iterable_dataset() if streaming else dataset


def _storable(path: str) -> str:
    """Arrow holds only valid UTF-8, so a name in another encoding is kept as a file address."""
    return path if path.isprintable() else Path(path).as_uri()


def _open_parquet(path: Path, streaming: bool) -> Dataset | IterableDataset:
    try:
        rows = parquet.read_metadata(path).num_rows
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error
    if not rows:
        raise ValueError(f"No images were found in {path}: it has no rows.")
    return Dataset.from_parquet(escape(str(path)), streaming=streaming)


def _open_json_lines(path: Path) -> Dataset:
    rows = []
    for place, row in read_json_lines(path):
        if not (row.get("image") or row.get("images")):
            raise ValueError(f"{path}, {place}: a row needs `image`. Its keys are {list(row)}.")
        rows.append(row)
    if not rows:
        raise ValueError(f"No images were found in {path}: it has no rows.")
    columns = dict.fromkeys(column for row in rows for column in row)
    try:
        return Dataset.from_dict({column: [row.get(column) for row in rows] for column in columns})
    except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError) as error:
        raise ValueError(f"{path}: each key must hold the same type of value on every line ({error}).") from error


def locate(value: Any, root: Path) -> Any:
    """Resolve a relative file name against the folder of the file that holds it."""
    if isinstance(value, dict) and not value.get("bytes"):
        value = value.get("path")
    if isinstance(value, str) and value.startswith("file:///"):
        return Path(os.fsdecode(unquote_to_bytes(value.removeprefix("file://"))))
    if isinstance(value, str) and "://" not in value:
        return root / value if (root / value).exists() else root / value.replace("\\", "/")  # written on Windows
    return value


def _decoded_features(stream: IterableDataset) -> datasets.Features | None:
    """`map` forgets a stream's column types, class names included, unless it is told them."""
    if not stream.features:
        return None
    features = stream.features.copy()
    for column in set(IMAGE_COLUMNS) & set(features):
        is_list = hasattr(features[column], "feature")
        features[column] = datasets.List(datasets.Image()) if is_list else datasets.Image()
    return features


def _decode_batch(batch: dict[str, list[Any]], root: Path) -> dict[str, list[Any]]:
    decoded = dict(batch)
    for column in set(IMAGE_COLUMNS) & set(batch):
        decoded[column] = []
        for row, value in enumerate(batch[column]):
            try:
                decoded[column].append(_decode(value, root))
            except UnreadableImageError as error:
                # A missing attacked image must not look like a row that brought none.
                decoded[column].append(locate(batch[column][row], root) if column == "adversarial_image" else None)
                logger.warning("Skipping: %s.", error)
    return decoded


def _decode(value: Any, root: Path) -> Any:
    if isinstance(value, list):
        return [_decode(item, root) for item in value]
    return None if value is None else read_image(locate(value, root))
