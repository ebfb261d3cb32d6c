"""Attacks on files, evaluation protocols, metrics and the report."""

from .attacking import attack, attack_folder
from .config import AttackConfig, EvaluationConfig
from .evaluating import evaluate
from .results.versions import load_results
from .tasks.cider import cider
from .tasks.vqa import vqa_accuracy

__all__ = [
    "AttackConfig",
    "EvaluationConfig",
    "attack",
    "attack_folder",
    "cider",
    "evaluate",
    "load_results",
    "vqa_accuracy",
]
