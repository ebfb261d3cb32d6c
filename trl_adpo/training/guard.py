"""The guard against a model that learns to defeat a short attack and no other (catastrophic overfitting)."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..attacks.budget import levels
from .attack import Rises
from .config import AdPOConfig

logger = logging.getLogger(__name__)

_LONGER_STEPS = 8
_FIRST = 10
_EVERY = 60  # steps of training for each step with a comparison, which keeps their cost to a few percent
_FEWEST_IMAGES, _IMAGES_TO_ACT_ON = 8, 24
# An undefended model also yields more to the longer attack. What marks the failure is that the share falls.
_LOW_SHARE, _FALL, _LOWEST_SHARE = 0.3, 0.6, 0.1


@dataclass
class AttackGuard:
    """Sets each step's attack. Now and then it measures a longer one, and lengthens the run's if that falls behind.

    Its fields are saved with each checkpoint. It goes by steps and never by the clock, so a resume repeats it.
    """

    lengthened_at: list[int] = field(default_factory=list)  # each of these steps doubled the attack
    best_share: float = 0.0
    comparisons: int = 0  # the steps that had one
    rises: list[float] = field(default_factory=lambda: [0.0, 0.0, 0])  # since the last decision

    def epsilon(self, args: AdPOConfig, step: int, max_steps: int) -> float:
        warmup = args.epsilon_warmup_steps * (max_steps if args.epsilon_warmup_steps < 1 else 1)
        return args.epsilon if step + 1 >= warmup else math.ceil(levels(args.epsilon) * (step + 1) / warmup) / 255

    def steps(self, args: AdPOConfig) -> int:
        first = args.attack_steps or 1
        return max(min(first << len(self.lengthened_at), args.max_attack_steps), first)

    def step_size(self, args: AdPOConfig) -> float | None:
        """A step that would cross the whole budget shrinks as steps are added. Otherwise they would gain nothing."""
        if not self.lengthened_at or args.attack_step_size is None:
            return args.attack_step_size
        return min(args.attack_step_size, 2.5 * args.epsilon / self.steps(args))

    def longer_steps(self, args: AdPOConfig, step: int, max_steps: int) -> int | None:
        """The length of the attack to compare with at this step, if any. A decision may take several steps."""
        is_due = max_steps >= _EVERY and (step >= _FIRST + _EVERY * self.comparisons or self.rises[2] > 0)
        return max(_LONGER_STEPS, 2 * self.steps(args)) if is_due and self.steps(args) < args.max_attack_steps else None

    def observe(self, rises: Sequence[Rises]) -> None:
        self.rises = [sum(parts) for parts in zip(self.rises, *rises, strict=True)]

    def decide(self, args: AdPOConfig, step: int) -> float | None:
        """After an update. Return the training attack's share of the longer one's rise, once enough images give it."""
        training, longer, images = self.rises
        self.comparisons += images > 0
        share = training / longer if 0 < longer < math.inf else math.nan
        is_low = share < max(min(_LOW_SHARE, _FALL * self.best_share), _LOWEST_SHARE)
        if images < (_IMAGES_TO_ACT_ON if is_low else _FEWEST_IMAGES):  # a few images can mislead
            return None
        self.rises = [0.0, 0.0, 0]
        if is_low:
            self.lengthened_at.append(step)
            if args.process_index == 0:
                logger.warning(
                    "At step %d the training attack found only %.0f%% of what a longer one did. It now takes %d steps.",
                    *(step, 100 * share, self.steps(args)),
                )
        if not math.isfinite(share):
            return None
        self.best_share = max(self.best_share, min(share, 1))
        return share
