"""An objective that scores the points a search visits, keeps the worst, and follows the model's wording."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attacks.answers import AnswerLoss
from ..attacks.reduction import Reduced
from ..models import Encoding
from .examiner import Examiner, Outcome
from .samples import Sample
from .tasks import Answer, AnswerObjective
from .tasks.task import SETTLED_BELOW


@dataclass
class Aim:
    """One sample within one search."""

    sample: Sample
    objective: AnswerObjective
    answer: Answer  # the wording that `loss` is made for
    loss: AnswerLoss
    worst: Outcome | None = None  # the lowest-scoring point so far that is worse than the first answer

    def follow(self, answer: Answer) -> None:
        """If the model words it anew, the answer is decided at other tokens."""
        if answer.score <= self.answer.score and (loss := self.objective(answer)):
            self.answer, self.loss = answer, loss


class AimedObjective:
    """Pass it to a search as the objective, and its `is_broken` as the check.

    The pass that gives a gradient also shows whether the model would still give the same answer. Only when it would
    not is an answer generated, and then from the features at hand. `is_exact` says that those are the features that
    `Examiner.observe` would make, with no half precision, fresh noise or smaller copy. Otherwise a lower score is
    confirmed there.
    """

    def __init__(self, examiner: Examiner, aims: Sequence[Aim], photos: Sequence[Reduced], is_exact: bool) -> None:
        self.examiner, self.aims, self.photos, self.is_exact = examiner, aims, photos, is_exact
        self._prompts = examiner.prompts([aim.sample for aim in aims])
        self._lowest = [aim.answer.score for aim in aims]
        self._changed: dict[int, Encoding] = {}

    def __call__(self, pictures: list[Tensor], rows: list[int]) -> Tensor:
        vlm, aims = self.examiner.vlm, [self.aims[row] for row in rows]
        encodings = vlm.view(pictures, [self._prompts[row] for row in rows])
        scores = vlm.score(encodings, [aim.loss.ids for aim in aims])
        self._changed = {
            row: encoding.detach()
            for row, encoding, aim, likeliest in zip(
                rows, encodings, aims, scores.logits.argmax(-1).tolist(), strict=True
            )
            if not likeliest[: len(aim.loss.ids)] == aim.loss.ids == aim.answer.ids
        }
        each = zip(aims, scores.logits.unbind(), strict=True)
        return torch.stack([aim.loss(logits[: len(aim.loss.ids)]) for aim, logits in each])

    def is_broken(self, pictures: list[Tensor], rows: list[int]) -> list[bool]:
        changed = {row: picture for row, picture in zip(rows, pictures, strict=True) if row in self._changed}
        encodings = [self._changed[row] for row in changed]
        seen = dict(
            zip(changed, self.examiner.read(self._samples(changed), [*changed.values()], encodings), strict=True)
        )
        lower = {row: outcome for row, outcome in seen.items() if outcome.answer.score < self._lowest[row]}
        if not self.is_exact:
            confirmed = self.examiner.observe(
                self._samples(lower), [self.photos[row].enlarged(seen[row].picture) for row in lower]
            )
            lower = dict(zip(lower, confirmed, strict=True))
        for row, outcome in lower.items():
            if outcome.answer.score < self._lowest[row]:
                self.aims[row].worst, self._lowest[row] = outcome, outcome.answer.score
        for row, outcome in seen.items():
            # Only a confirmed score may lower the bar that later wordings must meet.
            if outcome.answer.score >= max(self._lowest[row], SETTLED_BELOW):
                self.aims[row].follow(outcome.answer)
        return [self._lowest[row] < SETTLED_BELOW for row in rows]

    def _samples(self, rows: dict[int, Tensor] | dict[int, Outcome]) -> list[Sample]:
        return [self.aims[row].sample for row in rows]
