"""An attack is a search applied to an objective. Nothing here knows of training or of files."""

from .budget import PixelFraction, check_epsilon, seed_for
from .catalogue import ATTACKS, Attack
from .searches import AttackResult, Objective, apgd, noise, pgd
from .square import square

__all__ = [
    "ATTACKS",
    "Attack",
    "AttackResult",
    "Objective",
    "PixelFraction",
    "apgd",
    "check_epsilon",
    "noise",
    "pgd",
    "seed_for",
    "square",
]
