"""The threat model: each 8-bit value may move by at most epsilon, and stays between 0 and 255."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..models.devices import sent

Start = Literal["uniform", "gaussian", "corner", "clean"]


def parse_fraction(value: float | str) -> float:
    try:
        return float(Fraction(value.replace(" ", "")) if isinstance(value, str) else value)
    except (ValueError, ZeroDivisionError, TypeError) as error:
        raise ValueError(f"{value!r} is not a number or a fraction such as 4/255.") from error


if TYPE_CHECKING:
    PixelFraction = float
else:

    class PixelFraction(float):
        """As a dataclass field's type, it lets the command line read `4/255`."""

        def __new__(cls, value):
            return parse_fraction(value)


def check_epsilon(value: float | str, name: str = "epsilon", whole_levels: bool = True) -> float:
    fraction = parse_fraction(value)
    if fraction >= 1:
        raise ValueError(
            f"{name} is a fraction of the pixel range, and {value} spans all of it. Did you mean {fraction:g}/255?"
        )
    if not fraction >= 0:
        raise ValueError(f"{name} must be zero or more, not {value}.")
    if whole_levels and fraction and not levels(fraction):
        raise ValueError(f"{name}={value} cannot change an 8-bit picture. The smallest budget is 1/255.")
    return fraction


def levels(epsilon: float) -> int:
    """The whole 8-bit levels within epsilon. The margin lets 0.03137 mean 8/255."""
    return math.floor(epsilon * 255 + 0.01)


def whole_epsilon(value: float | str) -> float:
    """The budget that really runs: 0.01 gives 2/255."""
    return levels(check_epsilon(value)) / 255


def seed_for(*parts: object) -> int:
    """A seed of its own for each picture, so that its attack does not depend on its batch."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


class Budget:
    """The allowed box around pictures of any sizes, each flattened into one row of a padded matrix."""

    def __init__(self, pictures: Sequence[Tensor], epsilon: float) -> None:
        if any(picture.dtype != torch.uint8 for picture in pictures):
            raise ValueError("Attacks take 8-bit pictures (uint8 tensors).")
        self.shapes = [picture.shape for picture in pictures]
        self.radius = levels(check_epsilon(epsilon))
        self.clean = self.flatten(pictures)
        self._lower = (self.clean - self.radius).clamp(min=0)
        self._upper = (self.clean + self.radius).clamp(max=255)

    @staticmethod
    def flatten(pictures: Sequence[Tensor]) -> Tensor:
        return pad_sequence([picture.flatten().float() for picture in pictures], batch_first=True)

    def project(self, points: Tensor) -> Tensor:
        """In place."""
        return points.clamp_(self._lower, self._upper)

    def pictures(self, points: Tensor, rows: Sequence[int] | None = None) -> list[Tensor]:
        """Rounded to whole levels, since only those can be delivered."""
        rows = range(len(self.shapes)) if rows is None else rows
        return [points[row, : self.shapes[row].numel()].round().view(self.shapes[row]) for row in rows]

    def start(self, kind: Start | Sequence[Tensor], seeds: Sequence[int] | None) -> Tensor:
        if not isinstance(kind, str):
            return self.project(self.flatten(kind).to(self.clean.device))
        if kind == "clean":
            return self.clean.clone()
        draws = []
        for row, shape in enumerate(self.shapes):
            generator = None if seeds is None else torch.Generator().manual_seed(seeds[row])
            if kind == "gaussian":
                draws.append(torch.randn(shape, generator=generator))
            else:
                uniform = torch.rand(shape, generator=generator) * 2 - 1
                draws.append(uniform.sign() if kind == "corner" else uniform)
        return self.project(self.clean + self.radius * sent(self.flatten(draws), self.clean.device))
