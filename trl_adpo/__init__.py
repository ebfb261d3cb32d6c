"""Harden a vision-language model's vision tower with AdPO, attack it, and ship it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .data import load_images
    from .evaluation import AttackConfig, EvaluationConfig, attack, attack_folder, evaluate
    from .shipping import export, transplant
    from .training import AdPOConfig, AdPOTrainer, DataCollatorForAdPO

__all__ = [
    "AdPOConfig",
    "AdPOTrainer",
    "AttackConfig",
    "DataCollatorForAdPO",
    "EvaluationConfig",
    "attack",
    "attack_folder",
    "evaluate",
    "export",
    "load_images",
    "transplant",
]

# Loaded on first use, so that `trl-adpo --help` does not wait for torch.
_PACKAGES = {
    "evaluation": ("AttackConfig", "EvaluationConfig", "attack", "attack_folder", "evaluate"),
    "data": ("load_images",),
    "images": (),
    "shipping": ("export", "transplant"),
    "training": ("AdPOConfig", "AdPOTrainer", "DataCollatorForAdPO"),
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f".{name}", __name__)
    for package, names in _PACKAGES.items():
        if name in names:
            return getattr(import_module(f".{package}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
