"""The clean floor: a run that gave up too much clean accuracy ends part of the way back to the original's weights."""

import logging
import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..files import Json
from .clean_accuracy import CleanAccuracy
from .sharding import gathered, master_weights, set_master_weights

if TYPE_CHECKING:
    from .trainer import AdPOTrainer

logger = logging.getLogger(__name__)

_LEAST_CUT, _MOST_CUT = 0.95, 0.5  # of the blend, at each try
_SMALLEST_BLEND = 0.01


def hold_clean_floor(trainer: "AdPOTrainer") -> Json:
    """Blend the trained weights in place until they keep `clean_floor`. Every rank must call this.

    Returns:
        `blend`, and `clean_kept`, the estimated share of the original's clean accuracy that the result has.
    """
    args, floor = trainer.args, trainer.args.clean_floor or 0
    accuracy, blend = CleanAccuracy(trainer), 1.0
    if not accuracy.is_measurable:
        if trainer.is_world_process_zero():
            logger.warning(
                "`clean_floor` is not applied, as the original does hardly better with these photos than without."
            )
        return {}
    if (kept := accuracy.kept()) < floor:
        trained = {name: weight.clone() for name, weight in master_weights(trainer.vlm.tower).items()}
        start = _untrained(trainer, trained)
        while kept < floor and blend > _SMALLEST_BLEND:
            # Near the original, the loss of accuracy grows with the square of the blend.
            blend = round(blend * float(np.clip(math.sqrt((1 - floor) / (1 - kept)), _MOST_CUT, _LEAST_CUT)), 3)
            set_master_weights(trainer.vlm.tower, {name: start[name].lerp(trained[name], blend) for name in trained})
            kept = accuracy.kept()
    if trainer.is_world_process_zero():
        moved = f", so it ends {blend:.0%} of the way from the original" if blend < 1 else ""
        logger.warning(
            "The model keeps about %.0f%% of its clean accuracy. `clean_floor` is %g%s.",
            *(100 * kept, args.clean_floor, moved),
        )
    return {"blend": blend, "clean_kept": kept}


def _untrained(trainer: "AdPOTrainer", trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """The value of each trained weight at which the tower is the original. An adapter fades with its second matrix."""
    start = {}
    with gathered(trainer.vlm.tower):
        original = trainer.data_collator.reference.weights()
        for name, weight in trained.items():
            layer, _, part = name.partition(".lora_")
            if part.startswith("magnitude_vector"):  # DoRA's
                start[name] = original[f"{layer}.weight"].norm(dim=1).to(weight)
            elif part:
                start[name] = torch.zeros_like(weight) if part.startswith("B") else weight
            else:
                start[name] = original[name].to(weight, copy=True)
    return start
