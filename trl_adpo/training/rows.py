"""What loader workers do: decode and resize. They hold no model, so they cannot attack stale weights."""

import logging
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import torch
from datasets import Dataset
from PIL import Image
from torch import Tensor

from ..data import PLACE, DataRow, find_layout, parse_row, require_mostly_usable, spread
from ..images import UnusableRowError, read_image, to_picture
from ..models.pixels import ImageInputs, Preprocessor
from ..terminal import printable

logger = logging.getLogger(__name__)

StoredRow = Mapping[str, object]  # as a dataset gives it


@dataclass
class Row:
    """One row of training data, decoded.

    Attributes:
        pixels: The image, as a `(3, height, width)` tensor of 8-bit levels.
        data: Its prompt, answers and label, under one set of names.
        attacked: The attacked image that it brings, if any.
        place: Where it stands in its file.
        position: Where it stands in the optimizer's whole batch, counted through all devices and accumulation steps.
        inputs: What the processor makes of `pixels`, if a loader worker has done that already.
    """

    pixels: Tensor
    data: DataRow
    attacked: Tensor | None = None
    place: str = "a row"
    position: int = 0
    inputs: ImageInputs | None = None


_GREY = torch.full((3, 64, 64), 100, dtype=torch.uint8)
# Scored with weight zero when a whole batch is unusable, so that this rank keeps step with the others.
STAND_IN = Row(_GREY, DataRow(None, prompt=".", chosen=".", rejected=".", label=0), _GREY)


@dataclass
class Rows:
    """One batch. A row that cannot be used keeps its place as `None`."""

    slots: list[Row | None]

    @property
    def readable(self) -> list[Row]:
        return [row for row in self.slots if row is not None]


class NumberedRows(torch.utils.data.Dataset):
    """An indexed dataset whose rows know their place. Those of `load_images` know a better one already."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> StoredRow:
        return {PLACE: f"row {index + 1} of the dataset", **self.dataset[index]}


def draw_rows(dataset: Iterable[StoredRow], count: int, seed: int) -> list[StoredRow]:
    """A fixed sample. A stream gives its first rows."""
    if not isinstance(dataset, Dataset):
        return list(islice(dataset, count))
    rows = NumberedRows(dataset)
    return [rows[at] for at in random.Random(seed).sample(range(len(rows)), min(count, len(rows)))]


def skip(error: UnusableRowError) -> None:
    logger.warning("Skipping %s.", printable(str(error)))


def read_rows(
    stored: Sequence[StoredRow], max_side: int | None, preprocess: Preprocessor | None = None
) -> dict[str, Rows]:
    """The loader's collate function."""
    slots: list[Row | None] = []
    for each in stored:
        try:
            slots.append(read_row(each, max_side))
        except UnusableRowError as error:
            skip(error)
            slots.append(None)
    for row in filter(None, slots):
        with suppress(ValueError, RuntimeError, ArithmeticError):  # the trainer names a shape that is refused
            row.inputs = preprocess.inputs_of(row.pixels) if preprocess else None
    return {"rows": Rows(slots)}


def require_usable_rows(
    dataset: Iterable[StoredRow], name: str, max_side: int | None, check: Callable[[Row], object] = id
) -> None:
    """Refuse data whose rows mostly cannot be read, or mostly fail `check`. A stream is judged by its start."""
    stored = map(NumberedRows(dataset).__getitem__, spread(len(dataset))) if isinstance(dataset, Dataset) else dataset
    require_mostly_usable(stored, lambda each: check(read_row(each, max_side)), f"`{name}`")


def read_row(stored: StoredRow, max_side: int | None) -> Row:
    layout, place = find_layout(tuple(stored)), str(stored.get(PLACE) or "a row")
    try:
        data = parse_row(stored, layout)
        image, attacked = read_image(data.image), None
        if data.adversarial_image is not None:
            # Resizing would alter the given perturbation.
            attacked = read_image(data.adversarial_image)
            if attacked.size != image.size:
                raise UnusableRowError(f"its attacked image is {attacked.size} pixels, but its image is {image.size}")
        elif max_side is not None:
            image.thumbnail((max_side, max_side), Image.Resampling.BICUBIC)
    except UnusableRowError as error:
        raise UnusableRowError(f"{place}: {error}") from error
    without_images = data._replace(image=None, adversarial_image=None)
    return Row(to_picture(image), without_images, to_picture(attacked) if attacked else None, place)
