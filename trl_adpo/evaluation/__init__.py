"""Attacks on files, evaluation protocols, metrics and the report."""

from .attacking import attack, attack_folder
from .caption_metric import cider
from .config import AttackConfig, EvaluationConfig
from .evaluating import evaluate
from .short_answers import vqa_accuracy

__all__ = ["AttackConfig", "EvaluationConfig", "attack", "attack_folder", "cider", "evaluate", "vqa_accuracy"]
