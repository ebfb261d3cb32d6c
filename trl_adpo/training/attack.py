"""The attack inside a training step, which AdPO and the baselines share."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attacks import pgd, seed_for
from ..attacks.searches import Objective
from .rows import Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingAttack:
    epsilon: float
    steps: int
    step_size: float | None
    seed: int
    training_step: int
    device: torch.device

    def run(self, objective: Objective, rows: Sequence[Row]) -> tuple[list[Tensor], int]:
        """Each row's attacked picture, and how many met a dead or NaN gradient. A row's own is kept."""
        attacked = {index: row.attacked for index, row in enumerate(rows) if row.attacked is not None}
        wanted = [index for index in range(len(rows)) if index not in attacked]
        faulty = 0
        if wanted:
            pictures = [rows[index].picture for index in wanted]
            found = pgd(
                lambda moved, places: objective(moved, [wanted[place] for place in places]),
                [picture.to(self.device) for picture in pictures],
                self.epsilon,
                self.steps,
                self.step_size,
                # From the pixels, so the start is the same in any batch, on any rank, and after a resume.
                seeds=[seed_for(self.seed, self.training_step, zlib.crc32(p.numpy().data)) for p in pictures],
                keep_best=False,
            )
            attacked.update(zip(wanted, found.pictures, strict=True))
            if faulty := int(found.faulty.sum()):
                logger.warning("The attack met a zero or NaN gradient on %d of %d pictures.", faulty, len(wanted))
        return [attacked[index] for index in range(len(rows))], faulty
