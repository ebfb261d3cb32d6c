"""Losses on the logits of one given answer. An attack raises them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid


class AnswerLoss(Protocol):
    @property
    def ids(self) -> list[int]:
        """The answer that the model is made to read."""

    def __call__(self, logits: Tensor) -> Tensor:
        """One value, from the `(tokens, vocabulary)` logits that predict that answer."""


@dataclass(frozen=True)
class CrossEntropy:
    """Drives the model away from a whole answer, or towards it."""

    ids: list[int]
    towards: bool = False

    def __call__(self, logits: Tensor) -> Tensor:
        loss = cross_entropy(logits, torch.tensor(self.ids, device=logits.device), reduction="sum")
        return -loss if self.towards else loss


@dataclass(frozen=True)
class Fork:
    """A place where an answer is decided: the tokens that keep it right, and their rivals (by default all others)."""

    position: int
    right: Collection[int]
    rivals: Collection[int] | None = None

    def log_odds(self, logits: Tensor) -> Tensor:
        """Of the rivals against the right tokens. Unlike a cross-entropy, it keeps its slope in a confident model."""
        row, right = logits[self.position], torch.tensor(sorted(self.right), device=logits.device)
        rivals = row.index_fill(0, right, -torch.inf) if self.rivals is None else row[sorted(self.rivals)]
        return rivals.logsumexp(0) - row[right].logsumexp(0)


@dataclass(frozen=True)
class AnyFork:
    """For an answer that one wrong turn spoils: the log-odds of taking any."""

    ids: list[int]
    forks: Sequence[Fork]

    def __call__(self, logits: Tensor) -> Tensor:
        return torch.stack([fork.log_odds(logits) for fork in self.forks]).logsumexp(0)


@dataclass(frozen=True)
class EveryFork:
    """For an answer whose words each earn a part: the weighted log-probability of a wrong turn at each.

    A word that has turned gives no more slope, so the budget goes to the others.
    """

    ids: list[int]
    forks: Sequence[Fork]
    weights: Sequence[float]

    def __call__(self, logits: Tensor) -> Tensor:
        odds = torch.stack([fork.log_odds(logits) for fork in self.forks])
        return (logsigmoid(odds) * odds.new_tensor(self.weights)).sum() / sum(self.weights)
