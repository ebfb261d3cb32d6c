"""From a loaded model and its processor to the wrapper that training and the attacks use."""

import torch
from transformers import PreTrainedModel, ProcessorMixin

from .answering import AnsweringModel
from .blip import Blip
from .devices import switch_off_hub_kernels
from .encoders import TransformersEncoder
from .families import family_of
from .loading import KERNELS_ASKED_FOR, is_matcher, load_model, load_processor
from .matching import TextMatcher
from .vlm import VisionLanguageModel


def wrap(model: PreTrainedModel, processor: ProcessorMixin) -> AnsweringModel:
    """A loaded model with its processor, as the attacks take it. Any Hub kernels are switched off."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not getattr(base, KERNELS_ASKED_FOR, False):
        switch_off_hub_kernels(base)
    if is_matcher(base.config):
        return TextMatcher(TransformersEncoder(base, processor.image_processor, processor.tokenizer), processor)
    return (Blip if family_of(model.config).has_q_former else VisionLanguageModel)(model, processor)


def load_vlm(
    name: str, device: torch.device | str = "cpu", do_image_splitting: bool | None = None, **kwargs: object
) -> AnsweringModel:
    """A frozen model, ready to be attacked or asked."""
    model = load_model(name, device_map={"": device}, **kwargs).requires_grad_(False)
    return wrap(model, load_processor(name, do_image_splitting, **kwargs))
