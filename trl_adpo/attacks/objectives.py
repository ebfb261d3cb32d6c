"""Objectives that go through a vision-language model's projector or language model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..models import Prompt, View, VisionLanguageModel
from .searches import Objective


def squared_distances(views: Sequence[View], targets: Sequence[View]) -> Tensor:
    pairs = zip(views, targets, strict=True)
    return torch.stack([(view.features.float() - target.features.float()).square().sum() for view, target in pairs])


def feature_distance(vlm: VisionLanguageModel, prompts: Sequence[Prompt], targets: Sequence[View]) -> Objective:
    """AdPO's Eq. 1, on the features that the language model receives."""

    def objective(pictures: list[Tensor], rows: list[int]) -> Tensor:
        return squared_distances(vlm.view(pictures, [prompts[row] for row in rows]), [targets[row] for row in rows])

    return objective


def answer_loss(
    vlm: VisionLanguageModel, prompts: Sequence[Prompt], answers: Sequence[list[int]], targeted: bool = False
) -> Objective:
    """The answers' cross-entropy, summed over tokens. Targeted, its negative: the model is drawn to the answers."""

    def objective(pictures: list[Tensor], rows: list[int]) -> Tensor:
        views = vlm.view(pictures, [prompts[row] for row in rows])
        likelihood = vlm.score(views, [answers[row] for row in rows]).log_probs.sum(1)
        return likelihood if targeted else -likelihood

    return objective
