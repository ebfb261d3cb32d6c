"""The clean floor: a run that gave up too much clean accuracy ends part of the way back to the original's weights."""

import logging
import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..files import Json
from ..models import TextMatcher
from .monitor import measuring
from .rows import Row, draw_rows, read_rows
from .sharding import gathered, master_weights, set_master_weights

if TYPE_CHECKING:
    from .trainer import AdPOTrainer

logger = logging.getLogger(__name__)

_ROWS_A_PHOTO, _PHOTOS = 12, (64, 512)
_LEAST_CUT, _MOST_CUT = 0.95, 0.5  # of the blend, at each try
_SMALLEST_BLEND = 0.01


def hold_clean_floor(trainer: "AdPOTrainer") -> Json:
    """Blend the trained weights in place until they keep `clean_floor`. Every rank must call this.

    Returns:
        `blend`, and `clean_kept`, the estimated share of the original's clean accuracy that the result has.
    """
    args, floor = trainer.args, trainer.args.clean_floor or 0
    accuracy, blend = _AccuracyEstimate(trainer), 1.0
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


class _AccuracyEstimate:
    """It needs no labels: a choice counts as right with the probability that the original gives it."""

    def __init__(self, trainer: "AdPOTrainer") -> None:
        self.trainer, args = trainer, trainer.args
        seen = trainer.history.steps * trainer.get_total_train_batch_size(args)
        with measuring(trainer):
            stored = draw_rows(trainer.monitor.dataset, int(np.clip(seen // _ROWS_A_PHOTO, *_PHOTOS)), args.seed)
            rows = read_rows(stored[args.process_index :: args.world_size], args.max_image_side)["rows"]
            self.rows: list[Row] = trainer.data_collator.prompts.usable(rows).readable
            with trainer.data_collator.reference.active():
                self.original = [logits.softmax(0) for logits in self._logits()]

    def kept(self) -> float:
        with measuring(self.trainer):
            pairs = zip(self.original, self._logits(), strict=True)
            parts = [(original[own.argmax()].item(), original.max().item()) for original, own in pairs]
        now, before = map(math.fsum, zip((0, 0), *gather_object(parts), strict=True))
        return now / before if before else 1.0

    def _logits(self) -> list[Tensor]:
        model, size = self.trainer.vlm, self.trainer.args.per_device_train_batch_size
        assert isinstance(model, TextMatcher)
        batches = ([row.pixels for row in self.rows[at : at + size]] for at in range(0, len(self.rows), size))
        with model.inference():
            return [row for batch in batches for row in model.logits(model.view(batch, []))[:, 0].cpu()]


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
