"""What loader workers do: decode and resize. They hold no model, so they cannot attack stale weights."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..images import UnreadableImageError, read_image, to_picture
from ..models import Prompt
from ..models.chat import text_of

logger = logging.getLogger(__name__)

_UNREADABLE_AT_THE_START = 1000


@dataclass
class Row:
    picture: Tensor
    prompt: Prompt | None = None
    attacked: Tensor | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: int | str | None = None


@dataclass
class Rows:
    """One batch. An unreadable example keeps its place as `None`."""

    slots: list[Row | None]

    @property
    def readable(self) -> list[Row]:
        return [row for row in self.slots if row is not None]

    @staticmethod
    def stand_in() -> Row:
        """Scored with weight zero when a whole batch is unreadable, so that this rank keeps step with the others."""
        grey = torch.full((3, 64, 64), 100, dtype=torch.uint8)
        return Row(grey, attacked=grey, chosen=".", rejected=".", label=0)


def read_rows(examples: Sequence[Mapping[str, Any]], max_side: int | None) -> dict[str, Rows]:
    slots: list[Row | None] = []
    for example in examples:
        try:
            slots.append(_read_row(example, max_side))
        except UnreadableImageError as error:
            logger.warning("Skipping: %s.", error)
            slots.append(None)
    return {"rows": Rows(slots)}


def require_a_readable_row(dataset: Iterable[Mapping[str, Any]], name: str) -> Row:
    cause = "it is empty"
    for example in islice(dataset, _UNREADABLE_AT_THE_START):
        try:
            if row := _read_row(example, None):
                return row
            cause = "its images are missing or unreadable (see the warnings above)"
        except UnreadableImageError as error:
            cause = str(error)
    raise ValueError(f"No images can be read from the start of `{name}`: {cause}.")


def _read_row(example: Mapping[str, Any], max_side: int | None) -> Row | None:
    if "image" not in example and "images" not in example:
        raise ValueError(f"A row needs `image`, or `images` with one. Its columns are {list(example)}.")
    source = example["image"] if example.get("image") is not None else example.get("images")
    if isinstance(source, list):
        if len(source) != 1:
            raise ValueError(f"A row must hold one image, and this one holds {len(source)}.")
        source = source[0]
    if source is None:
        return None  # load_images has named it
    image, attacked = read_image(source), None
    if example.get("adversarial_image") is not None:
        # Resizing would alter the given perturbation.
        attacked = read_image(example["adversarial_image"])
        if attacked.size != image.size:
            raise ValueError(f"An `adversarial_image` is {attacked.size} pixels, but its `image` is {image.size}.")
    elif max_side is not None:
        image.thumbnail((max_side, max_side), Image.Resampling.BICUBIC)
    prompt = example.get("prompt")
    if not prompt and isinstance(example.get("chosen"), list):
        prompt = example["chosen"][:-1]  # TRL's implicit prompt
    chosen, rejected = (text_of(example[name]) if example.get(name) else None for name in ("chosen", "rejected"))
    given = to_picture(attacked) if attacked else None
    return Row(to_picture(image), prompt or None, given, chosen, rejected, example.get("label"))
