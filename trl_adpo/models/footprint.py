"""How much a model computes and keeps for one picture, worked out from its config without running it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .answering import AnsweringModel
from .encoders import ContrastiveEncoder
from .vlm import VisionLanguageModel

USUAL_PICTURE = torch.zeros((3, 480, 640), dtype=torch.uint8)
_TEXT_TOKENS = 64  # a question and its answer
_USUAL_PATCH = 14


@dataclass(frozen=True)
class Footprint:
    """`pixels` are those that the tower is given, and `bytes` what an attack keeps for its backward pass."""

    pixels: int
    longest_row: int  # in tokens, in the tower or the language model
    bytes: int


def footprint(model: AnsweringModel | ContrastiveEncoder, picture: Tensor = USUAL_PICTURE) -> Footprint:
    values = model.preprocess.inputs_of(picture)["pixel_values"]
    pixels, tower = values.numel() // 3, getattr(model.tower, "config", PreTrainedConfig())
    patch = _first(tower, "patch_size") or _USUAL_PATCH
    patch_area = math.prod(patch) if isinstance(patch, list | tuple) else patch**2
    # Qwen's values are a row for each patch already.
    tokens, row = (
        (len(values),) * 2 if values.ndim == 2 else (pixels // patch_area, values.shape[-2:].numel() // patch_area)
    )
    kept = tokens * _kept_for_a_token(tower)
    if isinstance(model, VisionLanguageModel):
        text = model.config.get_text_config()
        length = len(model.chat.prompt_inputs("?", picture)["input_ids"]) + _TEXT_TOKENS
        kept, row = kept + length * _kept_for_a_token(text) + 8 * _TEXT_TOKENS * text.vocab_size, max(row, length)
    return Footprint(pixels, row, kept * next(model.model.parameters()).element_size())


def _kept_for_a_token(config: PreTrainedConfig) -> int:
    """Values, counted generously. A config that does not say is taken for ViT-L's."""
    width = _first(config, "embed_dim", "hidden_size") or 1024
    inner = _first(config, "intermediate_size", "ffn_dim", "d_ff") or 4 * width
    return (_first(config, "num_hidden_layers", "depth") or 24) * (8 * width + 3 * inner)


def _first(config: PreTrainedConfig, *names: str) -> int:
    return next(filter(None, (getattr(config, name, 0) for name in names)), 0)
