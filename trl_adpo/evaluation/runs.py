"""A resumable run: its folder, its settings, each photo's record, and its share of the work on each rank."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor

from .. import __version__
from ..files import atomic_file, read_json, require_empty, write_json
from ..images import UnreadableImageError, to_image

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PIXELS_IN_A_BATCH = {"cpu": 2**20, "accelerator": 2**21}
_LARGEST_BATCH = 32
_VALUES_IN_A_BATCH = 2**26


def process_state() -> Any:
    # Ranks wait for the slowest only at the end, which can be hours later.
    return PartialState(cpu=not torch.accelerator.is_available(), timeout=timedelta(days=7))


def versions() -> dict[str, str]:
    return {"trl-adpo": __version__, **{name: version(name) for name in ("transformers", "torch", "pillow")}}


def describe(model: Any) -> dict[str, Any]:
    """What identifies a loaded model or encoder in a result."""
    weights = hashlib.sha256()
    for weight in model.model.state_dict().values():
        weights.update(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return {
        "weights_sha256": weights.hexdigest(),
        "preprocessing": json.loads(model.preprocess.image_processor.to_json_string()),
    }


def suitable_batch_size(model: Any) -> int:
    probe = torch.zeros((3, 480, 640), dtype=torch.uint8)
    pixels = model.preprocess([probe], torch.device("cpu"))["pixel_values"].numel() // 3
    return min(
        max(_PIXELS_IN_A_BATCH["cpu" if model.device.type == "cpu" else "accelerator"] // pixels, 1), _LARGEST_BATCH
    )


def picture_batches(
    indices: Iterable[int], read: Callable[[int], Tensor], size: int, skip: Callable[[int, str], None] | None = None
) -> Iterator[dict[int, Tensor]]:
    """Up to `size` pictures at a time, and fewer when they are large: a search holds a dozen float copies of each."""
    batch: dict[int, Tensor] = {}
    for index in indices:
        try:
            picture = read(index)
        except UnreadableImageError as error:
            if skip is None:
                raise
            logger.warning("Skipping: %s.", error)
            skip(index, str(error))
            continue
        largest = max(each.numel() for each in (picture, *batch.values()))
        if batch and (len(batch) == size or largest * (len(batch) + 1) > _VALUES_IN_A_BATCH):
            yield batch
            batch = {}
        batch[index] = picture
    if batch:
        yield batch


class Run:
    """Every file appears whole or not at all, so a kill loses at most the batch in hand."""

    def __init__(self, folder: str, manifest: str, settings: dict[str, Any]) -> None:
        self.folder = Path(folder)
        self.state = process_state()
        self.pin(manifest, {"format_version": FORMAT_VERSION, **settings}, must_be_first=True)

    def pin(self, name: str, content: dict[str, Any], must_be_first: bool = False) -> None:
        """Write `content`, or refuse to go on if the run began with something else."""
        problem: list[Exception | None] = [None]
        if self.state.is_main_process:
            try:
                self._pin(self.folder / name, json.loads(json.dumps(content)), must_be_first)
            except (ValueError, OSError) as error:
                problem[0] = error
        if self.state.num_processes > 1:
            broadcast_object_list(problem)
        if problem[0] is not None:
            raise problem[0]

    def _pin(self, path: Path, content: dict[str, Any], must_be_first: bool) -> None:
        if not path.is_file():
            if must_be_first:
                require_empty(self.folder)
            write_json(path, content)
            return
        earlier = read_json(path)
        if changed := [key for key in content if content[key] != earlier.get(key)]:
            details = "; ".join(f"{key} was {earlier.get(key)!r:.80}, now {content[key]!r:.80}" for key in changed)
            raise ValueError(f"{self.folder} holds a run with other settings ({details}). Choose another output_dir.")

    def share(self, count: int) -> range:
        return range(self.state.process_index, count, self.state.num_processes)

    def has(self, key: str) -> bool:
        return self._path(key).is_file()

    def read(self, key: str) -> dict[str, Any]:
        return read_json(self._path(key))

    def write(self, key: str, record: dict[str, Any]) -> None:
        write_json(self._path(key), record)

    def save_picture(self, name: str, picture: Tensor) -> None:
        with atomic_file(self.folder / name) as scratch:
            to_image(picture).save(scratch, format="PNG", compress_level=1)

    def _path(self, key: str) -> Path:
        return self.folder / "records" / f"{key}.json"
