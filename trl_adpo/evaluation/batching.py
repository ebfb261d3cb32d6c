"""How many pictures are attacked together, and in which precision the weights fit beside them."""

import logging
from collections.abc import Callable, Iterable, Sequence

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor
from transformers import AutoModelForImageTextToText

from ..attacks.tokens import Encoder
from ..images import UnusableRowError
from ..models import devices
from ..models.encoders import is_open_clip
from ..models.footprint import footprint
from ..models.loading import is_vlm, load_config
from ..terminal import printable

logger = logging.getLogger(__name__)

_PIXELS_IN_A_BATCH = {"cpu": 2**20, "accelerator": 2**21}  # more would be no faster
_LARGEST_BATCH = 32
_VALUES_IN_A_BATCH = 2**26
_SHARE_OF_FREE_MEMORY = {"cpu": 0.5, "accelerator": 0.85}  # a process that fills the host's is killed, not told
_SHARE_FOR_FLOAT32 = 0.4


def suitable_dtype(names: Sequence[str], device: torch.device, trust_remote_code: bool = False) -> str:
    """Float32, unless the largest model would leave too little of the device. It goes by all of its memory."""
    configs = [load_config(name, trust_remote_code=trust_remote_code) for name in names if not is_open_clip(name)]
    with torch.device("meta"):
        models = [AutoModelForImageTextToText.from_config(each) for each in configs if is_vlm(each)]
    size, half = max((4 * model.num_parameters() for model in models), default=0), devices.half_precision(device)
    fits = size <= _SHARE_FOR_FLOAT32 * devices.memory(device)[1]
    return "float32" if fits or half is None else str(half).removeprefix("torch.")


def suitable_batch_size(model: Encoder) -> int:
    each, kind = footprint(model), "cpu" if model.device.type == "cpu" else "accelerator"
    fitting = int(_SHARE_OF_FREE_MEMORY[kind] * devices.memory(model.device)[0] / each.bytes)
    return max(min(_PIXELS_IN_A_BATCH[kind] // each.pixels, fitting, _LARGEST_BATCH), 1)


class Batcher:
    """Hands pictures to some work in batches, and halves them for good when the device runs out of memory."""

    def __init__(self, model: Encoder, size: int | None) -> None:
        self.model, self.size = model, size or suitable_batch_size(model)

    def run(
        self,
        work: Callable[[dict[int, Tensor]], None],
        indices: Iterable[int],
        read: Callable[[int], Tensor],
        skip: Callable[[int, str], None] | None = None,
    ) -> None:
        """`work` gets a batch again if it ran out of memory. Large pictures go fewer at a time."""
        batch: dict[int, Tensor] = {}
        for index in indices:
            try:
                picture = read(index)
            except UnusableRowError as error:
                if skip is None:
                    raise
                logger.warning("Skipping: %s.", printable(str(error)))
                skip(index, str(error))
                continue
            if (
                batch
                and max(each.numel() for each in (picture, *batch.values())) * (len(batch) + 1) > _VALUES_IN_A_BATCH
            ):
                self._finish(work, batch)
            batch[index] = picture
            if len(batch) >= self.size or 2 * picture.numel() > _VALUES_IN_A_BATCH:
                self._finish(work, batch)
        self._finish(work, batch)

    def _finish(self, work: Callable[[dict[int, Tensor]], None], waiting: dict[int, Tensor]) -> None:
        while batch := dict(list(waiting.items())[: self.size]):
            try:
                work(batch)
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                    raise
            else:
                for index in batch:
                    del waiting[index]
                continue
            clear_device_cache(garbage_collection=True)  # only now has the error let go of the failed pass
            self._shrink(len(batch))

    def _shrink(self, failed: int) -> None:
        if failed == 1:
            raise OSError(
                f"One photo does not fit in the memory of {self.model.device}. Load the weights with `--dtype "
                "bfloat16` or `float16`, use fewer tiles, or free the device. Run the command again to resume."
            )
        self.size = failed // 2
        logger.warning("%d photos did not fit in memory together. Going on with %d.", failed, self.size)
