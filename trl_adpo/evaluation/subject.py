"""One model under evaluation: what it says about a picture, and what that scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..models import ContrastiveEncoder, VisionLanguageModel
from .attacker import Attacker, add_gaussian_noise
from .config import EvaluationConfig
from .samples import Sample
from .tasks import Task


@dataclass(frozen=True)
class Outcome:
    picture: Tensor
    answer: str
    ids: list[int]
    score: float
    perplexity: float | None
    faulty: bool = False  # some attack on this sample met a dead or NaN gradient
    unmeasured: bool = False  # every one did, so the sample counts as broken


class Subject:
    def __init__(
        self,
        vlm: VisionLanguageModel,
        task: Task,
        config: EvaluationConfig,
        paired: ContrastiveEncoder | None,
        judge: ContrastiveEncoder | None,
    ) -> None:
        self.vlm, self.task, self.config, self.judge = vlm, task, config, judge
        self.attacker = Attacker(vlm, paired, config.gaussian_noise)

    def prompts(self, samples: Sequence[Sample]) -> list[str]:
        return [self.task.prompt_for(sample) for sample in samples]

    @torch.no_grad()
    def observe(self, samples: Sequence[Sample], pictures: Sequence[Tensor]) -> list[Outcome]:
        """Every score comes from here: the 8-bit picture, the stock processor, the weights' own precision."""
        pictures = [picture.byte().cpu() for picture in pictures]
        views = self._views(samples, pictures)
        answers = self.vlm.generate(views, self.task.max_completion_length)
        own = self.vlm.score(views, answers)
        perplexities = [
            value if math.isfinite(value) else None
            for value in (-own.log_probs.sum(1) / own.mask.sum(1)).exp().tolist()
        ]
        texts = [self.vlm.chat.decode(answer) for answer in answers]
        scores = [self.task.score(text, sample.references) for text, sample in zip(texts, samples, strict=True)]
        return [Outcome(*parts) for parts in zip(pictures, texts, answers, scores, perplexities, strict=True)]

    @torch.no_grad()
    def records(
        self, samples: Sequence[Sample], clean: Sequence[Tensor], outcomes: Sequence[Outcome]
    ) -> list[dict[str, Any]]:
        similarities = self.judge.similarity(clean, [seen.answer for seen in outcomes]) if self.judge else None
        return [
            {
                "photo": sample.name,
                "prompt": self.task.prompt_for(sample),
                "references": list(sample.references),
                "answer": seen.answer,
                "ids": seen.ids,
                "score": 0.0 if seen.unmeasured else seen.score,
                "perplexity": seen.perplexity,
                "clip_score": None if similarities is None else max(100 * similarities[row].item(), 0.0),
                "levels_moved": int((seen.picture.int() - clean[row].int()).abs().max()),
                "faulty": seen.faulty,
            }
            for row, (sample, seen) in enumerate(zip(samples, outcomes, strict=True))
        ]

    def _views(self, samples: Sequence[Sample], pictures: Sequence[Tensor]) -> list[Any]:
        if deviation := self.config.gaussian_noise:
            generators = [torch.Generator().manual_seed(sample.seed(self.config.seed, "noise")) for sample in samples]
            pictures = [
                add_gaussian_noise(picture, deviation, draws)
                for picture, draws in zip(pictures, generators, strict=True)
            ]
        return self.vlm.view(pictures, self.prompts(samples))
