"""Objectives that go through a vision-language model's projector or language model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..models import AnsweringModel, Encoding, Prompt
from .searches import Objective

_ANSWER_SHARE = 0.1


def relative_distances(encodings: Sequence[Encoding], targets: Sequence[Encoding]) -> Tensor:
    """The tower tokens' squared distances as shares of each target's energy, a scale that all models have.

    For a CLIP or SigLIP, the squared distance of the unit embeddings is added.
    """
    pairs = [
        (encoding.tokens.float(), target.tokens.float()) for encoding, target in zip(encodings, targets, strict=True)
    ]
    energies = torch.stack([target.square().sum() for _, target in pairs]).clamp(min=torch.finfo(torch.float32).tiny)
    distances = torch.stack([(own - target).square().sum() for own, target in pairs]) / energies
    turns = [
        (own.direction - target.direction).square().sum()
        for own, target in zip(encodings, targets, strict=True)
        if own.direction is not None and target.direction is not None
    ]
    return distances + torch.stack(turns) if turns else distances


def feature_distance(vlm: AnsweringModel, prompts: Sequence[Prompt], targets: Sequence[Encoding]) -> Objective:
    """AdPO's Eq. 1, on the features that the language model receives."""

    def objective(pictures: list[Tensor], rows: list[int]) -> Tensor:
        encodings = zip(vlm.view(pictures, [prompts[row] for row in rows]), rows, strict=True)
        return torch.stack(
            [(encoding.features.float() - targets[row].features).square().sum() for encoding, row in encodings]
        )

    return objective


def mixed_loss(
    vlm: AnsweringModel, prompts: Sequence[Prompt], targets: Sequence[Encoding], answers: Sequence[list[int]]
) -> Objective:
    """The tower tokens' relative distance plus a share of the answers' cross-entropy.

    The distance has no slope at the clean picture, so it takes many steps to climb. The answer's loss has one.
    """

    def objective(pictures: list[Tensor], rows: list[int]) -> Tensor:
        encodings = vlm.view(pictures, [prompts[row] for row in rows])
        likelihood = vlm.score(encodings, [answers[row] for row in rows]).log_probs.sum(1)
        return relative_distances(encodings, [targets[row] for row in rows]) - _ANSWER_SHARE * likelihood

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
