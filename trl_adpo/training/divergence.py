"""Steps that are not finite: each is left out, and a run that keeps making them stops."""

import logging
import math
from dataclasses import dataclass

from torch import nn

from ..errors import TrainingFailedError
from .config import AdPOConfig

logger = logging.getLogger(__name__)

_MOST_IN_A_ROW = 5
_MOST_WITH_LOSS_SCALING = 25  # float16 finds its loss scale by overflowing


@dataclass
class Divergence:
    skipped_steps: int = 0
    in_a_row: int = 0

    def watch(self, args: AdPOConfig, model: nn.Module, step: int, gradient_norm: float) -> None:
        """Call it before the update. An optimizer leaves a weight without a gradient alone."""
        if math.isfinite(gradient_norm):
            self.in_a_row = 0
            return
        model.zero_grad()
        self.skipped_steps, self.in_a_row = self.skipped_steps + 1, self.in_a_row + 1
        if not args.fp16:
            logger.warning("Step %d has a loss or a gradient that is not finite, so it changes no weight.", step)
        if self.in_a_row >= (_MOST_WITH_LOSS_SCALING if args.fp16 else _MOST_IN_A_ROW):
            raise _failure(args, f"the last {self.in_a_row} steps, up to step {step},")

    def require_progress(self, args: AdPOConfig, steps: int) -> None:
        """For a run that has ended. It may have been too short to reach the limit, or have missed it by a little."""
        if self.skipped_steps and 2 * self.skipped_steps >= steps:
            raise _failure(args, f"{self.skipped_steps} of its {steps} steps")


def _failure(args: AdPOConfig, steps: str) -> TrainingFailedError:
    precision = " Float16 overflows easily, so prefer `bf16`." if args.fp16 else ""
    return TrainingFailedError(
        f"The run diverged: {steps} had a loss or a gradient that is not finite. None of those was applied, and any "
        f"checkpoints are kept. The usual cause is a `learning_rate` ({args.learning_rate:g}) or a loss weight that "
        f"is too high.{precision}"
    )
