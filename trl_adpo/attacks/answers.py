"""Losses on the logits of one given answer. An attack raises them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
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
        loss = cross_entropy(logits, _on_device(tuple(self.ids), logits.device).long(), reduction="sum")
        return -loss if self.towards else loss


@dataclass(frozen=True)
class Fork:
    """A place where an answer is decided: the tokens that keep it right, and their rivals (by default all others)."""

    position: int
    right: Collection[int]
    rivals: Collection[int] | None = None


def _log_odds(forks: Sequence[Fork], logits: Tensor) -> Tensor:
    """Of the rivals against the right tokens. Unlike a cross-entropy, it keeps its slope in a confident model."""
    odds = []
    for fork in forks:
        row, right = logits[fork.position], _on_device(frozenset(fork.right), logits.device)
        if fork.rivals is None:
            rivals = row.index_fill(0, right, -torch.inf)
        else:
            rivals = row[_on_device(frozenset(fork.rivals), logits.device)]
        odds.append(rivals.logsumexp(0) - row[right].logsumexp(0))
    return torch.stack(odds)


@lru_cache(1024)
def _on_device(values: frozenset[int] | tuple[float, ...], device: torch.device) -> Tensor:
    """A search asks for the same ones at each step, and each copy to a device waits for it."""
    return torch.tensor(sorted(values) if isinstance(values, frozenset) else values, device=device)


@dataclass(frozen=True)
class AnyFork:
    """For an answer that one wrong turn spoils: the log-odds of taking any."""

    ids: list[int]
    forks: Sequence[Fork]

    def __call__(self, logits: Tensor) -> Tensor:
        return _log_odds(self.forks, logits).logsumexp(0)


@dataclass(frozen=True)
class EveryFork:
    """For an answer whose words each earn a part: the weighted log-probability of a wrong turn at each.

    A word that has turned gives no more slope, so the budget goes to the others.
    """

    ids: list[int]
    forks: Sequence[Fork]
    weights: Sequence[float]

    def __call__(self, logits: Tensor) -> Tensor:
        odds, weights = _log_odds(self.forks, logits), _on_device(tuple(map(float, self.weights)), logits.device)
        return (logsigmoid(odds) * weights).sum() / sum(self.weights)
