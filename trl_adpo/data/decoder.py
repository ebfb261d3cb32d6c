"""The transform that decodes a batch's images when it is read."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..images import UnreadableImageError, read_image
from .columns import PLACE
from .folders import locate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decoder:
    """`root` is the folder that file names start from, and `name` is the source's."""

    root: Path
    name: str
    split: str | None
    renamed: Mapping[str, str]
    image_columns: tuple[str, ...]
    attacked_columns: tuple[str, ...]
    decodes: bool = True  # or else it only finds the files

    def __call__(self, batch: dict[str, list]) -> dict[str, list]:
        decoded = dict(batch)
        for column in batch.keys() & {*self.image_columns, *self.attacked_columns}:
            decoded[column] = [self._cell(value, column) for value in batch[column]]
        if PLACE in batch:
            decoded[PLACE] = [describe_place(self.name, place) for place in batch[PLACE]]
        return decoded

    def _cell(self, value: object, column: str) -> object:
        try:
            return self._decode(value)
        except UnreadableImageError as error:
            logger.warning("Skipping: %s.", error)
            # A missing attacked image must not look like a row that brought none.
            return locate(value, self.root) if column in self.attacked_columns else None

    def _decode(self, value: object) -> object:
        if isinstance(value, list):
            return [self._decode(item) for item in value]
        if value is None or not self.decodes:
            return locate(value, self.root)
        return read_image(locate(value, self.root))


def describe_place(name: str, place: int | str) -> str:
    return (
        f"{name}, row {place}"
        if isinstance(place, int)
        else place
        if place.startswith(f"{name}, ")
        else f"{name}, {place}"
    )
