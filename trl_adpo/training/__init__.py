"""AdPO training. The only package that touches TRL's and Trainer's private names."""

from .collator import DataCollatorForAdPO
from .config import AdPOConfig
from .trainer import AdPOTrainer

__all__ = ["AdPOConfig", "AdPOTrainer", "DataCollatorForAdPO"]
