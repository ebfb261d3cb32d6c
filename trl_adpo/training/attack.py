"""The attack inside a training step, which every method shares."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..attacks import AttackResult, Objective, pgd, seed_for
from ..models import AnsweringModel
from ..models.pixels import to_device
from .rows import Row
from .stopwatch import Stopwatch

logger = logging.getLogger(__name__)


class Rises(NamedTuple):
    """How far two attacks raised the objective above its value on the clean images, summed over `images`."""

    training: float
    longer: float
    images: int


@dataclass
class TrainingAttack:
    """One batch's PGD. A method gives it an objective, and the trainer reads `faulty` and `rises` afterwards.

    With `longer_steps`, a second attack of that length is measured beside it. It changes no result.
    """

    vlm: AnsweringModel
    stopwatch: Stopwatch
    epsilon: float
    steps: int
    step_size: float | None
    seed: int
    training_step: int
    longer_steps: int | None = None
    faulty: int = 0  # images on which it met a dead or NaN gradient
    rises: list[Rises] = field(default_factory=list)

    def run(self, objective: Objective, rows: Sequence[Row]) -> list[Tensor]:
        """Raise `objective` within the budget.

        Args:
            objective: Takes float pixels and their places in `rows`, and gives one value for each.
            rows: The batch. A row that brings its own attacked image keeps it.

        Returns:
            Each row's attacked pixels, in 8 bits.
        """
        attacked = {place: row.attacked for place, row in enumerate(rows) if row.attacked is not None}
        if wanted := [place for place in range(len(rows)) if place not in attacked]:

            def on_wanted(pixels: list[Tensor], places: list[int]) -> Tensor:
                return objective(pixels, [wanted[place] for place in places])

            clean = [rows[place].pixels for place in wanted]
            with self.vlm.inference(), self.stopwatch.timing("attack"):
                result = self._search(on_wanted, clean, self.steps, self.step_size)
                if self.longer_steps:
                    self._compare(on_wanted, clean, result.pictures, self.longer_steps)
            attacked.update(zip(wanted, result.pictures, strict=True))
            if faulty := int(result.faulty.sum()):
                self.faulty += faulty
                logger.warning("The attack met a zero or NaN gradient on %d of %d images.", faulty, len(wanted))
        return [attacked[place] for place in range(len(rows))]

    def _search(self, objective: Objective, clean: list[Tensor], steps: int, step_size: float | None) -> AttackResult:
        # From the pixels, so the start is the same in any batch, on any rank, and after a resume.
        seeds = [seed_for(self.seed, self.training_step, zlib.crc32(pixels.numpy().data)) for pixels in clean]
        on_device = to_device(clean, self.vlm.device)
        return pgd(objective, on_device, self.epsilon, steps, step_size, seeds=seeds, keep_best=False)

    def _compare(self, objective: Objective, clean: list[Tensor], attacked: list[Tensor], steps: int) -> None:
        with torch.random.fork_rng([]):  # a method's objective may draw, and training must not notice
            further = self._search(objective, clean, steps, None).pictures
            with torch.no_grad():
                places = list(range(len(clean)))
                sums = [objective(pixels, places).sum() for pixels in (clean, attacked, further)]
        start, training, longer = torch.stack(sums).tolist()
        self.rises.append(Rises(training - start, longer - start, len(clean)))
