"""Loading the model to train, and making its tower, and nothing else, trainable."""

import copy

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import (
    MODEL_MAPPING,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from ..files import Json
from ..models import AnsweringModel, load_model
from ..models.families import family_of
from ..models.loading import is_matcher, require_whole_model
from ..models.tower import tower_parameters
from .lora import check_lora, on_the_tower
from .sharding import gathered

_PROBE_SIDE = 64


def load_policy(
    name: str, device: torch.device, quantization_config: BitsAndBytesConfig | None, kwargs: Json
) -> PreTrainedModel:
    if quantization_config is not None and kwargs.get("quantization_config") is not None:
        raise ValueError("Give `quantization_config` to the trainer or in `model_init_kwargs`, not both.")
    quantization_config = quantization_config or kwargs.pop("quantization_config", None)
    config = require_whole_model(name, **kwargs)
    refuse_untrainable(config)
    if quantization_config is not None and is_matcher(config):
        raise ValueError("`quantization_config` applies to a language model, and a CLIP or SigLIP has none.")
    for part in (config, *(getattr(config, key) for key in config.sub_configs)):
        MODEL_MAPPING.get(type(part), None)  # under ZeRO-3, a class first imported while loading is left broken
    if quantization_config is None:
        return load_model(name, **kwargs)
    with torch.device("meta"):
        skeleton = AutoModelForImageTextToText.from_config(config)
    language_model = set(skeleton.get_decoder().modules())
    kept_float = [
        path for path, part in skeleton.named_modules() if isinstance(part, nn.Linear) and part not in language_model
    ]
    quantization_config = copy.deepcopy(quantization_config)
    quantization_config.llm_int8_skip_modules = [*(quantization_config.llm_int8_skip_modules or []), *kept_float]
    return load_model(name, **{"device_map": {"": device}, **kwargs, "quantization_config": quantization_config})


def refuse_untrainable(config: PreTrainedConfig) -> None:
    if family_of(config).has_q_former:
        raise ValueError("BLIP-2 and InstructBLIP can be attacked and evaluated, but training them is not supported.")


def choose_trained_weights(
    model: PreTrainedModel | PeftModel, vlm: AnsweringModel, peft_config: PeftConfig | None, upcast: bool
) -> PreTrainedModel | PeftModel:
    """Freeze all but the part of the tower that the language model sees, or add LoRA to that part."""
    refuse_untrainable(vlm.model.config)
    if any(type(part).__module__.startswith("bitsandbytes") for part in vlm.tower.modules()):
        raise ValueError(
            "The vision tower is quantised, so it cannot be trained. Pass the model's name with "
            "`quantization_config`, which keeps the tower in floating point."
        )
    parameters = tower_parameters(vlm.tower)
    if isinstance(model, PeftModel):
        if peft_config is not None:
            raise ValueError("The model already has an adapter. Leave out `peft_config`, or merge the adapter first.")
        check_lora(model.active_peft_config)
        inside = set(vlm.tower.modules())
        if any(isinstance(part, BaseTunerLayer) and part not in inside for part in model.modules()):
            raise ValueError("The adapter reaches outside the vision tower. Pass the base model with `peft_config`.")
        wanted = [name for name in parameters if "lora_" in name]
    else:
        # Layers that the user froze stay frozen, unless that leaves nothing.
        wanted = [name for name, parameter in parameters.items() if parameter.requires_grad and not peft_config]
    model.requires_grad_(False)
    used = _reaching_the_language_model(vlm, {name: parameters[name] for name in wanted or parameters})

    if peft_config is not None:
        check_lora(peft_config)
        model = get_peft_model(model, on_the_tower(peft_config, vlm.model, used), autocast_adapter_dtype=upcast)
    else:
        if upcast and not isinstance(model, PeftModel):
            vlm.tower.float()  # a step of 1e-5 is lost on most bfloat16 weights
        for name in used:
            parameters[name].requires_grad_(True)
    return model


def compile_tower(tower: nn.Module, backend: str | None, mode: str | None) -> None:
    """Layer by layer, so that one compilation serves them all, in the attack and in training."""
    for layer in tower.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.compile(backend=backend or "inductor", mode=mode)


def _reaching_the_language_model(vlm: AnsweringModel, parameters: dict[str, nn.Parameter]) -> list[str]:
    """A weight that gets no gradient, such as LLaVA's last layer, would stall DDP and decay for nothing."""
    noise = torch.randint(256, (3, _PROBE_SIDE, _PROBE_SIDE), generator=torch.Generator().manual_seed(0))
    picture = noise.float().requires_grad_()
    with gathered(vlm.model), torch.enable_grad():
        for parameter in parameters.values():
            parameter.requires_grad_(True)
        (encoding,) = vlm.view([picture], ["Describe the image."])
        to_pixels, *gradients = torch.autograd.grad(
            encoding.features.sum(), [picture, *parameters.values()], allow_unused=True
        )
        for parameter in parameters.values():
            parameter.requires_grad_(False)
    if to_pixels is None:
        raise ValueError(f"{type(vlm.model).__name__} is not supported: no gradient reaches its pixels.")
    return [name for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None]
