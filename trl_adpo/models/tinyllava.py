"""Checkpoints of TinyLLaVA Factory, read as a stock LLaVA with the same logits."""

import math

import torch
from transformers import (
    AutoImageProcessor,
    AutoTokenizer,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaImageProcessor,
    LlavaProcessor,
    PreTrainedTokenizerBase,
)

from ..files import Json

MODEL_TYPE = "tinyllava"
KEY_MAPPING = {
    r"^vision_tower\._vision_tower\.vision_model\.": "model.vision_tower.",
    r"^connector\._connector\.0\.": "model.multi_modal_projector.linear_1.",
    r"^connector\._connector\.2\.": "model.multi_modal_projector.linear_2.",
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
_WORKING = "Zhang199/TinyLLaVA-Qwen2-0.5B-SigLIP"
_ENDS = {"qwen2": "<|endoftext|>", "phi": "<|endoftext|>", "llama": "</s>", "gemma": "<eos>"}
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "language model": tuple(_ENDS),
    "tower": ("siglip_vision_model", "clip_vision_model"),
    "connector_type": ("mlp2x_gelu",),
    "image_aspect_ratio": ("square", "pad"),
    "vision_model_name_or_path2": ("", None),
}
# The Factory's mark for an image is no token. Where the embedding has no spare row, one that no text needs serves.
_UNUSED_TOKENS = ("<unused0>", "<0x00>")
_SYSTEM = (  # the models were trained with Vicuna's words
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ SYSTEM + ' ' }}{% endif %}{% for message in messages %}"
    "{{ '' if message.role == 'system' else message.role | upper + ': ' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content if part.type == 'image' %}{{ IMAGE + '\\n' }}{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}{% endif %}"
    "{{ END if message.role == 'assistant' else ' ' }}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def llava_config(name: str, settings: Json, hub: Json) -> LlavaConfig:
    """`settings` is the checkpoint's config.json, and `hub` the arguments that it was fetched with."""
    text, vision = settings.get("text_config") or {}, settings.get("vision_config") or {}
    found = {"image_aspect_ratio": "square", **settings, "language model": text.get("model_type")}
    found["tower"] = vision.get("model_type")
    for part, supported in _SUPPORTED.items():
        if found.get(part) not in supported:
            raise ValueError(
                f"{name} is a TinyLLaVA whose {part} is {found.get(part)}, which a stock LLaVA cannot hold. "
                f"Use one with a Qwen2, Phi, Llama or Gemma language model, such as {_WORKING}."
            )
    tokenizer = _tokenizer(name, settings, hub)
    config = LlavaConfig(
        text_config={key: value for key, value in text.items() if key != "auto_map"},
        vision_config=dict(vision),
        image_token_id=tokenizer.image_token_id,
        vision_feature_layer=settings.get("vision_feature_layer", -2),
        vision_feature_select_strategy=_strategy(settings),
        name_or_path=name,
    )
    config.tie_word_embeddings = config.text_config.tie_word_embeddings
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    config.image_seq_length = patches + _class_tokens(settings) - (_strategy(settings) == "default")
    return config


def llava_model(name: str, config: LlavaConfig, arguments: dict[str, object]) -> LlavaForConditionalGeneration:
    kind = config.text_config.model_type
    loader = _WithOutputBias if kind == "phi" else LlavaForConditionalGeneration
    model, report = loader.from_pretrained(
        name, config=config, key_mapping=KEY_MAPPING, output_loading_info=True, **arguments
    )
    if report["missing_keys"]:
        raise ValueError(f"{name} has no weights for {min(report['missing_keys'])}, so it is not a whole TinyLLaVA.")
    model.__class__ = LlavaForConditionalGeneration
    model._weight_conversions = None  # or it would be saved under the Factory's names
    if kind in ("phi", "gemma") and hasattr(model.lm_head.weight, "ds_id"):
        raise ValueError(f"{name} must be converted without ZeRO-3 first. Save it with `save_model`, and train that.")
    with torch.no_grad():
        if kind == "phi":
            _fold_output_bias(model.lm_head, model.get_decoder().final_layernorm)
        if kind == "gemma":  # the Factory's Gemma scaled the image's features as it does a token's embedding
            for weight in model.model.multi_modal_projector.linear_2.parameters():
                weight.mul_(math.sqrt(config.text_config.hidden_size))
    return model


class _WithOutputBias(LlavaForConditionalGeneration):
    def __init__(self, config: LlavaConfig) -> None:
        super().__init__(config)
        self.lm_head = torch.nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size)


def _fold_output_bias(head: torch.nn.Linear, norm: torch.nn.LayerNorm) -> None:
    """Phi's output layer has a bias, and LLaVA's has none.

    A layer norm's output `h` has the same `sum(h / gain)` for every input, so the weights can make a constant of it.
    The norm's shift is moved first, to bring that sum to a size at which rounding does least harm.
    """
    gain, weight = norm.weight.float(), head.weight.float()
    constant = math.sqrt(len(gain))
    shift = gain * (constant - (norm.bias / gain).sum()) / len(gain)
    norm.bias.add_(shift.to(norm.bias))
    head.weight.copy_(weight.addr(head.bias - weight @ shift, 1 / gain / constant))
    head.register_parameter("bias", None)


def llava_processor(name: str, settings: Json, hub: Json) -> LlavaProcessor:
    """The Factory takes its image processor from the tower's own repository."""
    config, tokenizer = llava_config(name, settings, hub), _tokenizer(name, settings, hub)
    elsewhere = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
    pixels = AutoImageProcessor.from_pretrained(settings["vision_model_name_or_path"].split(":")[-1], **elsewhere)
    if settings.get("image_aspect_ratio") == "pad":
        kept = {key: getattr(pixels, key) for key in ("size", "resample", "image_mean", "image_std")}
        pixels = LlavaImageProcessor(do_pad=True, do_center_crop=False, **kept)
    words = {"SYSTEM": _SYSTEM, "IMAGE": tokenizer.image_token, "END": _end(settings)}
    names = "".join(f"{{% set {key} = {value!r} %}}" for key, value in words.items())
    return LlavaProcessor(
        pixels,
        tokenizer,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=_class_tokens(settings),
        chat_template=names + _TEMPLATE,
    )


def _strategy(settings: Json) -> str:
    """`patch` drops the first token, even of a tower that has no class token."""
    return "default" if settings.get("vision_feature_select_strategy", "patch") == "patch" else "full"


def _class_tokens(settings: Json) -> int:
    return int(settings["vision_config"]["model_type"] == "clip_vision_model")


def _end(settings: Json) -> str:
    kind = settings["text_config"]["model_type"]
    is_instruct = kind == "qwen2" and "instruct" in settings.get("llm_model_name_or_path", "").lower()
    return "<|im_end|>" if is_instruct else _ENDS[kind]


def _tokenizer(name: str, settings: Json, hub: Json) -> PreTrainedTokenizerBase:
    text = settings["text_config"]
    config = LlavaConfig(text_config={key: value for key, value in text.items() if key != "auto_map"}).text_config
    load = {**hub, "config": config, "trust_remote_code": False}
    plain = AutoTokenizer.from_pretrained(name, **load)
    marks = (
        ["<image>"]
        if len(plain) < config.vocab_size
        else [each for each in _UNUSED_TOKENS if each in plain.get_vocab()]
    )
    if not marks:
        raise ValueError(f"{name}'s vocabulary has no room for a token that marks the image.")
    tokenizer = AutoTokenizer.from_pretrained(name, extra_special_tokens={"image_token": marks[0]}, **load)
    tokenizer.chat_template = None  # the language model's own, which the Factory does not use
    return tokenizer
