"""One model on one task: what it says about a picture, and what that scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..files import Json
from ..models import AnsweringModel, ContrastiveEncoder, Encoding, Prompt
from ..models.answering import THINKING_LENGTH
from ..models.chat import whole_text
from ..models.pixels import to_host
from .attacker import add_gaussian_noise
from .samples import Sample
from .shared_views import SharedViews
from .tasks import Answer, Task


@dataclass(frozen=True)
class Outcome:
    """A picture with the answer to it, and how an attack came by it."""

    picture: Tensor
    answer: Answer
    perplexity: float | None
    faulty: bool = False  # some attack on this sample met a dead or NaN gradient
    unmeasured: bool = False  # every one did, so the sample counts as broken
    found_by: str | None = None  # the protocol's run that found the picture
    missed_by_gradients: bool = False  # it stood every gradient attack, and Square broke it
    hit: bool | None = None  # the answer holds the attack's target string


@dataclass(frozen=True)
class Examiner:
    """Asks a model a task's questions. `tidy` is applied to each answer before it is scored."""

    vlm: AnsweringModel
    task: Task
    seed: int
    gaussian_noise: float = 0
    max_thinking_length: int = THINKING_LENGTH
    judge: ContrastiveEncoder | None = None
    tidy: Callable[[str], str] = str

    def prompts(self, samples: Sequence[Sample]) -> list[Prompt]:
        return [self.task.prompt_for(sample) for sample in samples]

    @torch.no_grad()
    def observe(
        self, samples: Sequence[Sample], pictures: Sequence[Tensor], length: int = 0, views: SharedViews | None = None
    ) -> list[Outcome]:
        """Every score comes from the 8-bit picture, the stock processor and the weights' own precision.

        `length` allows a longer answer than the task's.
        """
        if not samples:
            return []
        seen = pictures = [picture.byte().cpu() for picture in pictures]
        if deviation := self.gaussian_noise:
            generators = [torch.Generator().manual_seed(sample.seed(self.seed, "noise")) for sample in samples]
            seen = [
                add_gaussian_noise(each, deviation, draws) for each, draws in zip(pictures, generators, strict=True)
            ]
        return self.read(samples, pictures, (views or self.vlm.view)(seen, self.prompts(samples)), length)

    @torch.no_grad()
    def read(
        self, samples: Sequence[Sample], pictures: Sequence[Tensor], encodings: Sequence[Encoding], length: int = 0
    ) -> list[Outcome]:
        """As `observe`, for pictures that are encoded already."""
        if not samples:
            return []
        replies = self.vlm.reply(encodings, max(length, self.task.max_completion_length), self.max_thinking_length)
        own = self.vlm.score(encodings, [reply.ids for reply in replies])
        perplexities = (-own.log_probs.sum(1) / own.mask.sum(1)).exp().tolist()
        outcomes, all_logits = [], own.logits.cpu()
        pictures = to_host(pictures) if pictures[0].is_floating_point() else pictures
        for row, (sample, reply) in enumerate(zip(samples, replies, strict=True)):
            logits = all_logits[row, reply.start : len(reply.ids)].clone()
            answer = Answer(reply.text, reply.ids, reply.start, logits, self.task.score(self.tidy(reply.text), sample))
            perplexity = perplexities[row] if math.isfinite(perplexities[row]) else None
            outcomes.append(Outcome(pictures[row], answer, perplexity))
        return outcomes

    @torch.no_grad()
    def records(self, samples: Sequence[Sample], clean: Sequence[Tensor], outcomes: Sequence[Outcome]) -> list[Json]:
        similarities = self.judge.similarity(clean, [seen.answer.text for seen in outcomes]) if self.judge else None
        return [
            {
                "photo": sample.name,
                "prompt": whole_text(self.task.prompt_for(sample)),
                "references": list(sample.references),
                "answer": seen.answer.text,
                "ids": seen.answer.ids,
                "unfinished_thoughts": seen.answer.start == len(seen.answer.ids),
                "score": 0.0 if seen.unmeasured else seen.answer.score,
                "perplexity": seen.perplexity,
                "clip_score": None if similarities is None else max(100 * similarities[row].item(), 0.0),
                "levels_moved": int((seen.picture.maximum(clean[row]) - seen.picture.minimum(clean[row])).max()),
                "faulty": seen.faulty,
                "found_by": seen.found_by,
                "missed_by_gradients": seen.missed_by_gradients,
                "hit": seen.hit,
            }
            for row, (sample, seen) in enumerate(zip(samples, outcomes, strict=True))
        ]
