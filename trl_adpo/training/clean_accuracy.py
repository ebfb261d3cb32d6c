"""How much of the original's clean accuracy a model in training has, estimated on photos that need no labels."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from accelerate.utils import gather_object
from torch import Tensor

from ..models import Encoding, Prompt, TextMatcher
from .monitor import measuring, sampled_rows
from .rows import STAND_IN, Row

if TYPE_CHECKING:
    from .trainer import AdPOTrainer

_ROWS_A_PHOTO, _MOST_PHOTOS = 12, 512
_FEWEST_CHOICES, _FEWEST_ANSWERS = 64, 16  # a written answer is many choices
_RIVALS, _TRIM = 32, 1 / 8
_LEAST_SKILL = 0.05  # right tokens in an answer that are owed to its photo


class _MarkScheme(NamedTuple):
    """A batch with its answers. At each place in an answer, each of a few tokens earns a credit."""

    pixels: list[Tensor]
    prompts: list[Prompt]
    answers: list[list[int]]
    tokens: Tensor
    credits: Tensor


class CleanAccuracy:
    """Every rank builds it and calls it together.

    The model is led through an answer, and its likeliest token is marked at each place. If the row brings the answer,
    the token is right or wrong. Otherwise the answer is the original's, and a token earns the probability that the
    original gives it on a trimmed copy of the photo. A sentence has words that need no photo, so what the original
    writes as well from a blank picture is not counted.
    """

    def __init__(self, trainer: "AdPOTrainer") -> None:
        self.trainer, self.model, args = trainer, trainer.vlm, trainer.args
        seen, size = trainer.history.steps * trainer.get_total_train_batch_size(args), args.per_device_train_batch_size
        writes = not isinstance(self.model, TextMatcher)
        count = int(np.clip(seen // _ROWS_A_PHOTO, _FEWEST_ANSWERS if writes else _FEWEST_CHOICES, _MOST_PHOTOS))
        with measuring(trainer), self.model.inference(), trainer.data_collator.reference.active():
            rows = list(sampled_rows(trainer, trainer.monitor.dataset, count))
            marked = [self._scheme(rows[at : at + size]) for at in range(0, len(rows), size)]
            self.schemes = [scheme for scheme, _ in marked]
            blank = (self._marks(each, [STAND_IN.pixels] * len(each.pixels)) for each in self.schemes)
            self.blind = _total(blank) if writes else 0
        self.skill = _total(marks for _, marks in marked) - self.blind
        self.is_measurable = self.skill > _LEAST_SKILL * _total([len(rows)])

    def kept(self) -> float:
        with measuring(self.trainer), self.model.inference():
            return (_total(self._marks(each, each.pixels) for each in self.schemes) - self.blind) / self.skill

    def _scheme(self, rows: list[Row]) -> tuple[_MarkScheme, float]:
        """With the original's own marks."""
        model, pixels, prompts = self.model, [row.pixels for row in rows], self.trainer.data_collator.prompts(rows)
        encodings, given = model.view(pixels, prompts), [row.data.best_answer for row in rows]
        unanswered = [encoding for encoding, text in zip(encodings, given, strict=True) if not text]
        own = iter(model.generate(unanswered, self.trainer.args.max_completion_length))
        answers = [
            model.chat.answer_ids(prompt, text) if text else next(own)
            for prompt, text in zip(prompts, given, strict=True)
        ]
        # On the very same pixels, the original would also reward the accidents of its own answer.
        trimmed = [each[:, int(_TRIM * each.shape[1]) :, int(_TRIM * each.shape[2]) :] for each in pixels]
        judged = model.score(model.view(trimmed, prompts), answers)
        credits = judged.logits.softmax(-1)
        for row in (row for row, text in enumerate(given) if text):
            credits[row].zero_().scatter_(1, judged.ids[row, :, None], 1)
        credits, tokens = (credits * judged.mask[..., None]).topk(min(_RIVALS, credits.shape[-1]))
        scheme = _MarkScheme(pixels, prompts, answers, tokens, credits)
        return scheme, self._mark(scheme, encodings)

    def _marks(self, scheme: _MarkScheme, pixels: list[Tensor]) -> float:
        return self._mark(scheme, self.model.view(pixels, scheme.prompts))

    def _mark(self, scheme: _MarkScheme, encodings: list[Encoding]) -> float:
        choices = self.model.score(encodings, scheme.answers).logits.argmax(-1, keepdim=True)
        return (scheme.credits * (scheme.tokens == choices)).sum().item()


def _total(parts: Iterable[float]) -> float:
    """Over all ranks."""
    return math.fsum(gather_object(list(parts)))
