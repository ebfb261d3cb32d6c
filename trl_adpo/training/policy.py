"""Making a model's tower, and nothing else, trainable; and the reference that it is compared with."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoModelForImageTextToText

from ..models import VisionLanguageModel, load_model
from ..models.families import family_of
from ..models.loading import require_vlm
from ..models.tower import find_tower, swapped_tower, tower_parameters, tower_prefix
from .sharding import frozen_copy, gathered, is_sharded

_PROBE_SIDE = 64


def load_policy(name: str, device: torch.device, quantization_config: Any, **kwargs: Any) -> Any:
    if quantization_config is not None and kwargs.get("quantization_config") is not None:
        raise ValueError("Give `quantization_config` to the trainer or in `model_init_kwargs`, not both.")
    quantization_config = quantization_config or kwargs.pop("quantization_config", None)
    config = require_vlm(name, **kwargs)
    refuse_untrainable(config)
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


def refuse_untrainable(config: Any) -> None:
    if family_of(config).has_q_former:
        raise ValueError("BLIP-2 and InstructBLIP can be attacked and evaluated, but training them is not supported.")


def choose_trained_weights(model: Any, vlm: VisionLanguageModel, peft_config: Any, upcast: bool) -> Any:
    """Freeze all but the part of the tower that the language model sees, or add LoRA to that part."""
    refuse_untrainable(vlm.config)
    if any(type(part).__module__.startswith("bitsandbytes") for part in vlm.tower.modules()):
        raise ValueError(
            "The vision tower is quantised, so it cannot be trained. Pass the model's name with "
            "`quantization_config`, which keeps the tower in floating point."
        )
    parameters = tower_parameters(vlm.tower)
    if isinstance(model, PeftModel):
        if peft_config is not None:
            raise ValueError("The model already has an adapter. Leave out `peft_config`, or merge the adapter first.")
        _check_lora(model.active_peft_config)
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
        _check_lora(peft_config)
        model = get_peft_model(model, _on_the_tower(peft_config, vlm, used), autocast_adapter_dtype=upcast)
    else:
        if upcast and not isinstance(model, PeftModel):
            vlm.tower.float()  # a step of 1e-5 is lost on most bfloat16 weights
        for name in used:
            parameters[name].requires_grad_(True)
    return model


def _reaching_the_language_model(vlm: VisionLanguageModel, parameters: dict[str, nn.Parameter]) -> list[str]:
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


def _check_lora(config: Any) -> None:
    if not isinstance(config, LoraConfig):
        raise ValueError(f"Only LoRA is supported, not {type(config).__name__}.")
    changes_the_base = {
        "bias": config.bias != "none",
        "modules_to_save": config.modules_to_save,
        "target_parameters": config.target_parameters,
        "trainable_token_indices": config.trainable_token_indices,
        "init_lora_weights": config.init_lora_weights not in (True, False, "gaussian", "orthogonal"),
    }
    for name, is_set in changes_the_base.items():
        if is_set:
            raise ValueError(f"LoRA's `{name}` cannot be used: the model with its adapter off must be the original.")


def _on_the_tower(config: Any, vlm: VisionLanguageModel, used: list[str]) -> Any:
    """`q_proj` and `all-linear` would match the language model too, so the tower's layers are named in full."""
    prefix, targets = tower_prefix(vlm.model), config.target_modules
    layers = [
        prefix + name
        for name, part in vlm.tower.named_modules()
        if isinstance(part, nn.Linear) and f"{name}.weight" in used
    ]
    if isinstance(targets, str) and targets != "all-linear":
        layers = [name for name in layers if re.fullmatch(targets, name) or name.endswith(f".{targets}")]
    elif targets and set(targets) != {"all-linear"} and targets != "all-linear":
        layers = [name for name in layers if any(f".{name}".endswith(f".{target}") for target in targets)]
    if not layers:
        raise ValueError(f"LoRA's `target_modules` {targets} match no linear layer of the tower ({prefix}*).")
    config = copy.deepcopy(config)
    # A pattern, because PEFT shortens a long list to suffixes, which can match other layers of another model.
    config.target_modules, config.task_type = "|".join(map(re.escape, layers)), None
    return config


def without_lora(tower: nn.Module) -> dict[str, Tensor]:
    """The tower's own weights, under the names they have with no adapter."""
    return {
        name.replace(".base_layer", ""): weight
        for name, weight in tower_parameters(tower).items()
        if "lora_" not in name
    }


def deployable_tower(tower: nn.Module, trained: dict[str, Tensor]) -> Any:
    """A float32 copy on the CPU that holds the trained weights, with any adapter merged in."""
    merged = frozen_copy(tower, "cpu").float()
    merged.load_state_dict(trained, strict=False)
    for name, part in list(merged.named_modules()):
        if isinstance(part, BaseTunerLayer):
            part.merged_adapters = []  # the copy shares this list with the layer in training
            part.merge()
            merged.set_submodule(name, part.get_base_layer())
    return merged


class Reference:
    """The original model: the same language model under a frozen tower, or with the adapter switched off."""

    def __init__(self, model: Any, ref_model: Any = None) -> None:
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
            with torch.no_grad(), self.model.disable_adapter():
                yield
            return
        # Trainer and DeepSpeed move and cast the model after the copy is made.
        own, copied = next(find_tower(self.base).parameters()), next(self.tower.parameters())
        if (own.device, own.dtype) != (copied.device, copied.dtype):
            self.tower.to(own.device, own.dtype)
        with torch.no_grad(), swapped_tower(self.base, self.tower):
            yield


def _shapes(tower: nn.Module) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in without_lora(tower).items()}
