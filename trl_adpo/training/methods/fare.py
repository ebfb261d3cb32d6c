"""FARE (Schlarmann et al., 2024): hold the attacked image's tokens near the original's clean ones."""

import torch
from torch import Tensor

from ...attacks import Objective
from ...models import Encoding
from ..rows import Row
from .min_max import MinMax


class Fare(MinMax):
    """The squared distance from the original's clean tokens, averaged over tokens. For a CLIP, from its embedding."""

    def objective(self, rows: list[Row]) -> Objective:
        prompts = self.prompts(rows)
        with self.reference.active():
            targets = [_held(each).float() for each in self.vlm.view([row.pixels for row in rows], prompts)]

        def distances(pixels: list[Tensor], places: list[int]) -> Tensor:
            encodings = zip(self.vlm.view(pixels, [prompts[place] for place in places]), places, strict=True)
            return torch.stack([(_held(each) - targets[place]).square().sum(1).mean() for each, place in encodings])

        return distances


def _held(encoding: Encoding) -> Tensor:
    return encoding.tokens if encoding.direction is None else encoding.features[0]
