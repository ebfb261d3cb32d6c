"""AdPO training. `trl_compat.py` alone touches TRL's and Trainer's private names."""

from .attack import TrainingAttack
from .collator import DataCollatorForAdPO
from .config import AdPOConfig
from .methods import METHODS, Method
from .rows import Row
from .trainer import AdPOTrainer

__all__ = ["METHODS", "AdPOConfig", "AdPOTrainer", "DataCollatorForAdPO", "Method", "Row", "TrainingAttack"]
