"""A photo far larger than the model's input is searched through a smaller copy, and the change is then enlarged.

The model averages many of the photo's pixels into each of its own, so a finer change would buy almost nothing. What is
delivered and scored is still the whole photo, and no value of it moves by more than the copy's did.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..models.pixels import Preprocessor

_SMALLEST_PHOTO = 2_000_000  # pixels. Anything smaller is searched as it is.
_SMALLEST_COPY = 256**2
_FINE_UP_TO = 2**18  # pixels of input. A copy has 3 x 3 pixels for each of them, or past this 2 x 2.
_TRIES, _CLOSE_ENOUGH = 6, 1.0  # levels


@dataclass(frozen=True)
class Reduced:
    """`copy` is the photo itself, where that is small enough."""

    photo: Tensor
    copy: Tensor

    @property
    def scale(self) -> float:
        return self.copy.shape[1] / self.photo.shape[1]

    def enlarged(self, attacked: Tensor) -> Tensor:
        """The photo with the change that makes `copy` into `attacked`."""
        if self.copy is self.photo:
            return attacked
        change = attacked.detach().cpu().short() - self.copy
        rows, columns = (
            _nearest(size, whole) for size, whole in zip(change.shape[1:], self.photo.shape[1:], strict=True)
        )
        result = torch.empty_like(self.photo)
        for channel, part in enumerate(change):
            result[channel] = part[:, columns][rows].add_(self.photo[channel]).clamp_(0, 255)
        return result

    def shrunk(self, attacked: Tensor) -> Tensor:
        """The reverse, for an attacked photo that a search starts from."""
        if self.copy is self.photo:
            return attacked
        rows, columns = (
            _nearest(whole, size) for size, whole in zip(self.copy.shape[1:], self.photo.shape[1:], strict=True)
        )
        change = attacked[:, rows][:, :, columns].short() - self.photo[:, rows][:, :, columns]
        return (self.copy + change).clamp(0, 255).byte()


def reduced(photo: Tensor, preprocess: Preprocessor) -> Reduced:
    """Of a few sizes, the first that the model sees as it sees the photo. A processor's rounding can shift a crop."""
    _, height, width = photo.shape
    if height * width < _SMALLEST_PHOTO:
        return Reduced(photo, photo)
    seen = preprocess.levels(photo).float()
    inputs = seen.numel() // 3
    area = max((9 if inputs <= _FINE_UP_TO else 4) * inputs * max(height / width, width / height), _SMALLEST_COPY)
    if 2 * area > height * width:
        return Reduced(photo, photo)
    best, least = photo, math.inf
    for extra in range(_TRIES):
        rows = round(math.sqrt(area * height / width)) + extra
        copy = interpolate(photo[None], (rows, max(round(rows * width / height), 1)), mode="bicubic", antialias=True)[0]
        levels = preprocess.levels(copy)
        if levels.shape == seen.shape and (error := (levels - seen).square().mean().sqrt().item()) < least:
            best, least = copy.contiguous(), error
        if least < _CLOSE_ENOUGH:
            break
    return Reduced(photo, best)


def _nearest(size: int, count: int) -> Tensor:
    """For each of `count` places, the nearest of `size`."""
    return (2 * torch.arange(count) + 1) * size // (2 * count)
