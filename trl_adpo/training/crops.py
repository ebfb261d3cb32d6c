"""Random crops, smaller than a CLIP's or SigLIP's input: a few photos go further, and each costs less."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torchvision.transforms import InterpolationMode, v2

from ..attacks import seed_for
from ..models import AnsweringModel, TextMatcher
from .config import AdPOConfig
from .rows import STAND_IN, Row

_AREA = (0.35, 1.0)
_AT_FULL_SIZE = 0.15  # the last share of the run, which fits the tower to the size that it will be used at


@contextmanager
def cropped(model: AnsweringModel, rows: list[Row], args: AdPOConfig, step: int, max_steps: int) -> Iterator[list[Row]]:
    """Yield the rows of this step. Until it ends, the model takes pictures at their own size."""
    if not (args.crop_side and isinstance(model, TextMatcher)) or rows[0] is STAND_IN:
        yield rows
        return
    config = model.tower.config
    share = 1 if step >= (1 - _AT_FULL_SIZE) * max_steps else args.crop_side
    side = config.patch_size * max(round(share * (config.image_size // config.patch_size)), 1)
    crop = v2.Compose(
        [v2.RandomResizedCrop(side, _AREA, interpolation=InterpolationMode.BICUBIC), v2.RandomHorizontalFlip()]
    )
    crops = []
    with torch.random.fork_rng([]):
        for row in rows:  # by the pixels, so a crop is the same in any batch, on any rank, and after a resume
            torch.default_generator.manual_seed(seed_for(args.seed, step, zlib.crc32(row.pixels.numpy().data), "crop"))
            crops.append(replace(row, pixels=crop(row.pixels).contiguous(), inputs=None))
    with model.without_resizing():
        yield crops
