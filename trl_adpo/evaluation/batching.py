"""How many pictures are attacked together."""

import logging
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ..attacks.tokens import Encoder
from ..images import UnusableRowError
from ..terminal import printable

logger = logging.getLogger(__name__)

_PIXELS_IN_A_BATCH = {"cpu": 2**20, "accelerator": 2**21}
_LARGEST_BATCH = 32
_VALUES_IN_A_BATCH = 2**26


def suitable_batch_size(model: Encoder) -> int:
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
        except UnusableRowError as error:
            if skip is None:
                raise
            logger.warning("Skipping: %s.", printable(str(error)))
            skip(index, str(error))
            continue
        largest = max(each.numel() for each in (picture, *batch.values()))
        if batch and (len(batch) == size or largest * (len(batch) + 1) > _VALUES_IN_A_BATCH):
            yield batch
            batch = {}
        batch[index] = picture
    if batch:
        yield batch
