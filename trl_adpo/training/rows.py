"""What loader workers do: decode and resize. They hold no model, so they cannot attack stale weights."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from datasets import Dataset
from PIL import Image
from torch import Tensor

from ..data import PLACE, find_layout, parse_row, require_mostly_usable, spread
from ..images import UnusableRowError, read_image, to_picture
from ..models import Prompt
from ..terminal import printable

logger = logging.getLogger(__name__)

Example = Mapping[str, object]


@dataclass
class Row:
    picture: Tensor
    prompt: Prompt | None = None
    attacked: Tensor | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: int | str | None = None
    question: str | None = None
    choices: tuple[str, ...] = ()
    system: str | None = None
    place: str = "a row"
    is_undesirable: bool = False  # `rejected` must not be trained towards, even if the model writes it as chosen


@dataclass
class Rows:
    """One batch. An example that cannot be used keeps its place as `None`."""

    slots: list[Row | None]

    @property
    def readable(self) -> list[Row]:
        return [row for row in self.slots if row is not None]

    @staticmethod
    def stand_in() -> Row:
        """Scored with weight zero when a whole batch is unreadable, so that this rank keeps step with the others."""
        grey = torch.full((3, 64, 64), 100, dtype=torch.uint8)
        return Row(grey, ".", attacked=grey, chosen=".", rejected=".", label=0)


class NumberedRows(torch.utils.data.Dataset):
    """An indexed dataset whose rows know their place. Those of `load_images` know a better one already."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Example:
        return {PLACE: f"row {index + 1} of the dataset", **self.dataset[index]}


def skip(error: UnusableRowError) -> None:
    logger.warning("Skipping %s.", printable(str(error)))


def read_rows(examples: Sequence[Example], max_side: int | None) -> dict[str, Rows]:
    slots: list[Row | None] = []
    for example in examples:
        try:
            slots.append(_read_row(example, max_side))
        except UnusableRowError as error:
            skip(error)
            slots.append(None)
    return {"rows": Rows(slots)}


def require_usable_rows(
    dataset: Iterable[Example], name: str, max_side: int | None, check: Callable[[Row], object] = id
) -> None:
    """Refuse data whose rows mostly cannot be read, or mostly fail `check`. A stream is judged by its start."""
    examples = map(NumberedRows(dataset).__getitem__, spread(len(dataset))) if isinstance(dataset, Dataset) else dataset
    require_mostly_usable(examples, lambda example: check(_read_row(example, max_side)), f"`{name}`")


def _read_row(example: Example, max_side: int | None) -> Row:
    layout, place = find_layout(tuple(example)), str(example.get(PLACE) or "a row")
    try:
        row = parse_row(example, layout)
        image, attacked = read_image(row.image), None
        if row.adversarial_image is not None:
            # Resizing would alter the given perturbation.
            attacked = read_image(row.adversarial_image)
            if attacked.size != image.size:
                raise UnusableRowError(f"its attacked image is {attacked.size} pixels, but its image is {image.size}")
        elif max_side is not None:
            image.thumbnail((max_side, max_side), Image.Resampling.BICUBIC)
    except UnusableRowError as error:
        raise UnusableRowError(f"{place}: {error}") from error
    given = to_picture(attacked) if attacked else None
    asked = row.question, row.choices, row.system
    return Row(
        to_picture(image),
        row.prompt,
        given,
        row.best_answer,
        row.rejected,
        row.label,
        *asked,
        place,
        row.is_undesirable,
    )
