"""What a step shows of its photos: small random crops, or the tiles that the saved processor would cut."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torchvision.transforms import InterpolationMode, v2

from ..attacks import seed_for
from ..data import DataRow
from ..models import AnsweringModel, TextMatcher
from .config import AdPOConfig
from .rows import STAND_IN, Row
from .settings import DEFAULT_PROMPT

_AREA = (0.35, 1.0)
_AT_FULL_SIZE = 0.15  # the last share of the run, which fits the tower to the size that it will be used at


@contextmanager
def shown(model: AnsweringModel, rows: list[Row], args: AdPOConfig, step: int, max_steps: int) -> Iterator[list[Row]]:
    """Yield the rows of this step. If they are crops, the model takes pictures at their own size until it ends."""
    if rows[0] is STAND_IN:
        yield rows
    elif args.crop_side and isinstance(model, TextMatcher):
        config = model.tower.config
        share = 1 if step >= (1 - _AT_FULL_SIZE) * max_steps else args.crop_side
        side = config.patch_size * max(round(share * (config.image_size // config.patch_size)), 1)
        crops = [_crop(row, side) for row in _seeded(rows, args.seed, step)]
        with model.without_resizing():
            yield crops
    elif args.tile_share:
        sizes = model.processor.image_processor
        share = sizes.max_image_size["longest_edge"] / sizes.size["longest_edge"]
        yield rows + [_tile(row, share) for row in _seeded(rows, args.seed, step) if torch.rand(()) < args.tile_share]
    else:
        yield rows


def _seeded(rows: list[Row], seed: int, step: int) -> Iterator[Row]:
    """Torch's draws follow from each row's pixels, so they are the same in any batch, on any rank, after a resume."""
    with torch.random.fork_rng([]):
        for row in rows:
            torch.default_generator.manual_seed(seed_for(seed, step, zlib.crc32(row.pixels.numpy().data), "crop"))
            yield row


def _crop(row: Row, side: int) -> Row:
    """A few photos go further this way, and a small crop costs less."""
    pixels = v2.RandomResizedCrop(side, _AREA, interpolation=InterpolationMode.BICUBIC)(row.pixels)
    return replace(row, pixels=v2.RandomHorizontalFlip()(pixels).contiguous(), inputs=None)


def _tile(row: Row, share: float) -> Row:
    """It keeps the photo's own pixels, so the processor enlarges an attack on it as tiling would.

    The row's own prompt and answers are about the whole photo, so the tile does not take them.
    """
    side = min(max(round(share * max(row.pixels.shape[1:])), 1), *row.pixels.shape[1:])
    data = DataRow(None, prompt=DEFAULT_PROMPT, label=row.data.label)
    return Row(v2.RandomCrop(side)(row.pixels).contiguous(), data, place=row.place, position=row.position)
