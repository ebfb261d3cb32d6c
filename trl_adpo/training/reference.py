"""The original model, which the model in training is compared with."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..models.tower import find_tower, swapped_tower
from .lora import without_lora
from .sharding import frozen_copy, gathered, is_sharded


class Reference:
    """The original model: the same language model under a frozen tower, or with the adapter switched off."""

    def __init__(self, model: PreTrainedModel | PeftModel, ref_model: PreTrainedModel | None = None) -> None:
        self.model = model
        self.base = model.get_base_model() if isinstance(model, PeftModel) else model
        self.tower = None
        if ref_model is model:
            raise ValueError("`ref_model` cannot be the model itself. Leave it out, and the tower is copied.")
        if ref_model is None and isinstance(model, PeftModel):
            return
        own = find_tower(self.base)
        source = own if ref_model is None else ref_model if type(ref_model) is type(own) else find_tower(ref_model)
        with gathered(source):
            self.tower = frozen_copy(source)
        if not is_sharded(own) and _shapes(self.tower) != _shapes(own):
            raise ValueError("`ref_model` has a tower of another shape than the model's.")

    def weights(self) -> dict[str, Tensor]:
        return without_lora(self.tower or find_tower(self.base))

    @contextmanager
    def active(self) -> Iterator[None]:
        if self.tower is None:
            with torch.no_grad(), self.model.disable_adapter(), _without_dropout(find_tower(self.base)):
                yield
            return
        # Trainer and DeepSpeed move and cast the model after the copy is made.
        own, copied = next(find_tower(self.base).parameters()), next(self.tower.parameters())
        if (own.device, own.dtype) != (copied.device, copied.dtype):
            self.tower.to(own.device, own.dtype)
        with torch.no_grad(), swapped_tower(self.base, self.tower):
            yield


@contextmanager
def _without_dropout(tower: nn.Module) -> Iterator[None]:
    was_training = tower.training
    tower.eval()
    try:
        yield
    finally:
        tower.train(was_training)


def _shapes(tower: nn.Module) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in without_lora(tower).items()}
