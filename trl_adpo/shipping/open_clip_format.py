"""CLIP's weights under transformers' names and under open_clip's."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import CLIPModel, PreTrainedConfig

from ..files import Json

if TYPE_CHECKING:
    from open_clip.transformer import VisionTransformer

_NAMES = {
    "embeddings.class_embedding": "class_embedding",
    "embeddings.patch_embedding.": "conv1.",
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token_embedding.": "token_embedding.",
    "pre_layrnorm.": "ln_pre.",
    "post_layernorm.": "ln_post.",
    "final_layer_norm.": "ln_final.",
    "encoder.layers.": "transformer.resblocks.",
    ".layer_norm1.": ".ln_1.",
    ".layer_norm2.": ".ln_2.",
    ".mlp.fc1.": ".mlp.c_fc.",
    ".mlp.fc2.": ".mlp.c_proj.",
    ".self_attn.": ".attn.",
}


def to_open_clip(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One tower, of images or of text."""
    converted = {}
    for name, weight in weights.items():
        if ".k_proj." in name or ".v_proj." in name:
            continue
        if ".q_proj." in name:
            weight = torch.cat([weights[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        for ours, theirs in {**_NAMES, ".q_proj.": ".in_proj_"}.items():
            name = name.replace(ours, theirs)
        converted[name] = weight
    return converted


def from_open_clip(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The image tower of a whole model's weights, or of `model.visual`'s alone, as FARE and TeCoA are published."""
    state = {name.removeprefix("module."): weight for name, weight in state.items()}
    if "visual.conv1.weight" in state:
        state = {name.removeprefix("visual."): weight for name, weight in state.items() if name.startswith("visual.")}
    if not {"conv1.weight", "class_embedding"} <= set(state):
        raise ValueError("These are not the weights of open_clip's own vision transformer.")
    weights = {}
    for name, weight in state.items():
        for ours, theirs in _NAMES.items():
            name = name.replace(theirs, ours)
        if ".in_proj_" in name:
            parts = zip("qkv", weight.chunk(3), strict=True)
            weights.update({name.replace("in_proj_", f"{part}_proj."): chunk.clone() for part, chunk in parts})
        elif name != "proj":
            weights[name] = weight
    return weights


def tower_config(visual: "VisionTransformer") -> Json:
    """A loaded open_clip tower's settings, as `CLIPVisionConfig` names them."""
    block = visual.transformer.resblocks[0]
    return {
        "model_type": "clip_vision_model",
        "hidden_size": visual.transformer.width,
        "intermediate_size": block.mlp.c_fc.out_features,
        "num_hidden_layers": len(visual.transformer.resblocks),
        "num_attention_heads": block.attn.num_heads,
        "image_size": visual.image_size[0],
        "patch_size": visual.patch_size[0],
        "hidden_act": "quick_gelu" if type(block.mlp.gelu).__name__ == "QuickGELU" else "gelu",
    }


def whole_model(clip: CLIPModel, tower: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Json]:
    """open_clip's weights and `model_cfg` for a transformers `CLIPModel` with this image tower."""
    vision, text = clip.config.vision_config, clip.config.text_config
    if vision.hidden_act != text.hidden_act or vision.hidden_act not in ("gelu", "quick_gelu"):
        raise ValueError(f"open_clip has no model with the activations {vision.hidden_act} and {text.hidden_act}.")
    weights = {f"visual.{name}": weight for name, weight in to_open_clip(tower).items()}
    weights |= to_open_clip(dict(clip.text_model.named_parameters()))
    weights |= {
        "visual.proj": clip.visual_projection.weight.T,
        "text_projection": clip.text_projection.weight.T,
        "logit_scale": clip.logit_scale,
    }

    def sizes(config: PreTrainedConfig) -> Json:
        ratio = config.intermediate_size / config.hidden_size
        return {"width": config.hidden_size, "layers": config.num_hidden_layers, "mlp_ratio": ratio}

    patches = {"image_size": vision.image_size, "patch_size": vision.patch_size}
    words = {"context_length": text.max_position_embeddings, "vocab_size": text.vocab_size}
    settings = {
        "embed_dim": clip.config.projection_dim,
        "quick_gelu": vision.hidden_act == "quick_gelu",
        "vision_cfg": sizes(vision) | patches | {"head_width": vision.hidden_size // vision.num_attention_heads},
        "text_cfg": sizes(text) | words | {"heads": text.num_attention_heads},
    }
    return {name: weight.detach().float().contiguous() for name, weight in weights.items()}, settings
