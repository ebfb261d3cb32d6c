"""Objectives that go through a vision-language model's projector or language model."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from ..models import AnsweringModel, Encoding, Prompt
from .searches import Objective

_ANSWER_SHARE = 0.1


def relative_distances(encodings: Sequence[Encoding], targets: Sequence[Encoding], source: str) -> Tensor:
    """The squared distance of the encodings' `tokens`, of what is `received`, or the sum of `both`."""
    parts = map(attrgetter, ("tokens", "received") if source == "both" else (source,))
    return torch.stack([_relative([*map(part, encodings)], [*map(part, targets)]) for part in parts]).sum(0)


def _relative(values: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Squared distances as shares of each target's energy, a scale that all models have."""
    energies = torch.stack([target.float().square().sum() for target in targets])
    distances = [(own.float() - target).square().sum() for own, target in zip(values, targets, strict=True)]
    return torch.stack(distances) / energies.clamp(min=torch.finfo(torch.float32).tiny)


def feature_distance(vlm: AnsweringModel, prompts: Sequence[Prompt], targets: Sequence[Encoding]) -> Objective:
    """AdPO's Eq. 1, on the features that the language model receives."""

    def objective(pictures: list[Tensor], rows: list[int]) -> Tensor:
        encodings = zip(vlm.view(pictures, [prompts[row] for row in rows]), rows, strict=True)
        return torch.stack(
            [(encoding.features.float() - targets[row].features).square().sum() for encoding, row in encodings]
        )

    return objective


def mixed_loss(
    vlm: AnsweringModel,
    prompts: Sequence[Prompt],
    targets: Sequence[Encoding],
    answers: Sequence[list[int]],
    source: str,
) -> Objective:
    """The relative distance plus a share of the answers' cross-entropy.

    The distance has no slope at the clean picture, so it takes many steps to climb. The answer's loss has one.
    """

    def objective(pictures: list[Tensor], rows: list[int]) -> Tensor:
        encodings = vlm.view(pictures, [prompts[row] for row in rows])
        likelihood = vlm.score(encodings, [answers[row] for row in rows]).log_probs.sum(1)
        return relative_distances(encodings, [targets[row] for row in rows], source) - _ANSWER_SHARE * likelihood

    return objective


def answer_loss(
    vlm: AnsweringModel, prompts: Sequence[Prompt], answers: Sequence[list[int]], targeted: bool = False
) -> Objective:
    """The answers' cross-entropy, summed over tokens. Targeted, its negative: the model is drawn to the answers."""

    def objective(pictures: list[Tensor], rows: list[int]) -> Tensor:
        encodings = vlm.view(pictures, [prompts[row] for row in rows])
        likelihood = vlm.score(encodings, [answers[row] for row in rows]).log_probs.sum(1)
        return likelihood if targeted else -likelihood

    return objective
