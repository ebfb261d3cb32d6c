"""Moving a hardened tower between models and formats."""

from .artefact import HardenedTower
from .exporting import export
from .transplanting import transplant

__all__ = ["HardenedTower", "export", "transplant"]
