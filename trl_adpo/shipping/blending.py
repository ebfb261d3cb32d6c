"""A tower part of the way from the original to the hardened one, which gives up robustness for clean quality."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .artefact import HardenedTower


def check_blend(share: float) -> float:
    if not 0 < float(share) <= 1:
        raise ValueError(
            f"`blend` is the share of the way from the original to the hardened tower. It must be more than 0 and at "
            f"most 1, not {share}."
        )
    return float(share)


@torch.no_grad()
def blend_in_place(weights: Mapping[str, Tensor], original: Mapping[str, Tensor], share: float) -> None:
    """A weight that the original lacks, such as an unused head, stays as it is."""
    for name in weights.keys() & original.keys():
        weights[name].copy_(original[name].to(weights[name].device).float().lerp(weights[name].float(), share))


def blended(tower: HardenedTower, original: Mapping[str, Tensor], share: float) -> HardenedTower:
    """The run's check was of other weights, so the record loses it."""
    if share == 1:
        return tower
    weights = {name: weight.to(torch.float32, copy=True) for name, weight in tower.weights.items()}
    blend_in_place(weights, original, share)
    return replace(tower, weights=weights, run=tower.run | {"check": None, "blend": share * tower.blend})
