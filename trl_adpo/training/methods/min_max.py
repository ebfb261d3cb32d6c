"""Methods with one objective, which the attack raises and training lowers."""

from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from ...attacks import Objective
from ..attack import TrainingAttack
from ..rows import Row
from .method import Method


class Attacked(NamedTuple):
    objective: Objective
    pixels: list[Tensor]


class MinMax(Method[Attacked]):
    """Subclasses give the objective alone."""

    @abstractmethod
    def objective(self, rows: list[Row]) -> Objective:
        """Takes pixels and their places in `rows`, and gives one loss for each."""

    def prepare(self, rows: list[Row], attack: TrainingAttack) -> Attacked:
        with attack.stopwatch.timing("attack"):
            objective = self.objective(rows)
        return Attacked(objective, attack.run(objective, rows))

    def loss(self, batch: Attacked) -> tuple[Tensor, dict[str, float]]:
        return batch.objective(batch.pixels, list(range(len(batch.pixels)))).mean(), {}
