"""Opening whatever holds the rows: a folder, a file, shards, a saved dataset or the Hub."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from glob import escape
from pathlib import Path, PurePosixPath
from typing import Literal

import datasets
import pyarrow
from datasets import Dataset, IterableDataset
from pyarrow import parquet

from ..files import read_json_lines
from ..terminal import printable
from .columns import FOLDER, PLACE, role_of
from .documents import json_rows
from .folders import is_image, list_files, storable
from .splits import choose_split, files_by_split
from .text_files import Rows, csv_rows, from_columns, to_dataset

logger = logging.getLogger(__name__)

Naming = Literal["as written", "from the root", "by row"]  # what results call a photo

_JSON_LINES, _TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
_SHARDS = {".tar": "webdataset", ".parquet": "parquet"}  # img2dataset writes both, with the photos in the first
_FEW_PICTURES = 10
_METADATA = ("metadata.jsonl", "metadata.csv")


@dataclass
class Container:
    """A local path or a Hub name. `split` is the one asked for, and `preferred` are tried if none was."""

    source: str
    root: Path | None
    split: str | None
    preferred: Sequence[str]
    config_name: str | None
    streaming: bool | None
    annotations: str | None
    needs_answers: bool
    image_column: str | None
    chosen_split: str | None = None  # set once one has been chosen
    naming: Naming = "as written"

    def open(self) -> tuple[Dataset | IterableDataset, Path]:
        """The rows as they are stored, and the folder that their file names start from."""
        path = Path(self.source).expanduser()
        if not path.exists():
            return self._hub(path), self.root or Path.cwd()
        if self.config_name:
            raise ValueError(f"A configuration's name applies to a Hub dataset, and {self.source} is local.")
        path = path.absolute()
        root = self.root or (path if path.is_dir() else path.parent)
        dataset = self._folder(path) if path.is_dir() else self._file(path, root)
        if isinstance(dataset, Dataset) and not len(dataset):
            raise ValueError(f"No images were found in {path}: it has no rows.")
        return dataset, root

    def _choose(self, offered: Collection[str]) -> str:
        self.chosen_split = choose_split(offered, self.split, self.preferred, self.source)
        return self.chosen_split

    def _hub(self, path: Path) -> Dataset | IterableDataset:
        is_local = path.suffix.lower() in (*_SHARDS, *_JSON_LINES, *_TABLES, ".json") or path.parent.is_dir()
        if is_local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.source):
            raise FileNotFoundError(
                f"There is no file or folder at {self.source}. "
                f"{self.source} is neither a local path nor a Hub dataset's name (owner/name)."
            )
        self.chosen_split, self.naming = self.split, "by row"
        if self.split is None:
            offered = datasets.load_dataset(self.source, self.config_name, split=None, streaming=True)
            self._choose(list(offered) if isinstance(offered, dict) else self.preferred[:1])
        streaming = self.streaming is not False
        return datasets.load_dataset(self.source, self.config_name, split=self.chosen_split, streaming=streaming)

    def _file(self, path: Path, root: Path) -> Dataset | IterableDataset:
        suffix = path.suffix.lower()
        if suffix in _SHARDS:
            return self._shards([path])
        if suffix == ".json":
            return to_dataset(json_rows(path, root, self._choose, self.annotations, self.needs_answers))
        if suffix in (*_JSON_LINES, *_TABLES):
            return to_dataset(self._text_rows(path))
        if is_image(path.parent, path.name):
            return from_columns(self._listing(path.parent, [path.name]))
        raise ValueError(f"{path} is not a folder, an image, or a JSON, JSON Lines, CSV, Parquet or WebDataset file.")

    def _text_rows(self, path: Path) -> Rows:
        return csv_rows(path, self.image_column) if path.suffix.lower() in _TABLES else read_json_lines(path)

    def _folder(self, folder: Path) -> Dataset | IterableDataset:
        if (folder / "dataset_dict.json").is_file() or all(
            (folder / f"{each}.json").is_file() for each in ("state", "dataset_info")
        ):
            saved, self.naming = datasets.load_from_disk(str(folder)), "by row"
            return saved[self._choose(list(saved))] if isinstance(saved, dict) else saved
        files = sorted(list_files(folder))
        images = [name for name in files if is_image(folder, name)]
        if metadata := [name for name in files if name.rpartition("/")[2].lower() in _METADATA]:
            return self._described(folder, metadata, images)
        shards = next(filter(None, ([name for name in files if name.lower().endswith(end)] for end in _SHARDS)), [])
        # A dataset's repository has a few pictures for its README, and a folder of photos may have a table about them.
        is_repository = any(name.startswith("data/") for name in shards) and len(images) < _FEW_PICTURES
        is_sharded = is_repository or len(shards) > len(images)
        if shards and images:
            left_out = f"{len(images)} images" if is_sharded else shards[0]
            logger.warning(printable(f"{folder} holds both images and shards. Leaving out {left_out}."))
        if is_sharded:
            return self._shards([folder / name for name in self._of_one_split(shards)])
        if not images:
            raise ValueError(f"No images were found in {folder} or its subfolders.")
        columns = self._listing(folder, images)
        if any("/" in name for name in images):
            columns[FOLDER] = [printable(name.partition("/")[0]) if "/" in name else None for name in images]
        return from_columns(columns)

    def _listing(self, folder: Path, images: list[str]) -> dict[str, list]:
        self.naming = "from the root"
        return {"image": [storable(folder, name) for name in images], PLACE: list(map(printable, images))}

    def _of_one_split(self, names: list[str]) -> list[str]:
        splits = files_by_split(names)
        return splits[self._choose(splits)] if splits else names

    def _described(self, folder: Path, metadata: list[str], images: list[str]) -> Dataset:
        """An image folder whose metadata files name their photos from their own folders."""
        if len({PurePosixPath(name).parent for name in metadata}) < len(metadata):
            raise ValueError(f"{folder} has both metadata.jsonl and metadata.csv. Name the one to read.")
        chosen = self._of_one_split(metadata)

        def rows() -> Rows:
            for name in chosen:
                prefix = name[: name.rfind("/") + 1]
                for place, row in self._text_rows(folder / name):
                    for key, value in row.items():
                        is_photo = role_of(key) in ("image", "adversarial_image") or key == self.image_column
                        if prefix and is_photo and value:
                            row[key] = (
                                [str(PurePosixPath(prefix, str(each))) for each in value]
                                if isinstance(value, list)
                                else str(PurePosixPath(prefix, str(value)))
                            )
                    yield f"{printable(name)}, {place}", row

        dataset = to_dataset(rows())
        if chosen == metadata and len(images) > len(dataset):
            logger.warning(
                "%s has %d images, but its metadata has %d rows. The others are left out.",
                printable(str(folder)),
                len(images),
                len(dataset),
            )
        return dataset

    def _shards(self, paths: list[Path]) -> Dataset | IterableDataset:
        kind, self.naming = _SHARDS[paths[0].suffix.lower()], "by row"
        if kind == "parquet":
            paths = [path for path in paths if _parquet_rows(path)]
            if not paths:
                return from_columns({})
        try:
            files = [escape(str(path)) for path in paths]
            return datasets.load_dataset(kind, data_files=files, split="train", streaming=bool(self.streaming))
        except Exception as error:  # the builders raise many kinds on damaged files, and on shards that disagree
            raise ValueError(f"{self.source} cannot be read as {kind}: {error.__cause__ or error}") from error


def _parquet_rows(path: Path) -> int:
    try:
        return parquet.read_metadata(path).num_rows
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error
