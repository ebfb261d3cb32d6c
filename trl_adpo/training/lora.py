"""LoRA on the tower alone."""

import copy
import re
from collections.abc import Collection

from peft import LoraConfig, PeftConfig
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..models.tower import find_tower, tower_parameters, tower_prefix
from .sharding import frozen_copy

_ALTERS_THE_BASE = "the model with its adapter off must be the original"
_CANNOT_MERGE = "the adapter must merge into the tower's own layers"


def check_lora(config: PeftConfig) -> None:
    if not isinstance(config, LoraConfig):
        raise ValueError(f"Only LoRA is supported, not {type(config).__name__}.")
    refused = {
        "bias": config.bias != "none" and _ALTERS_THE_BASE,
        "modules_to_save": config.modules_to_save and _ALTERS_THE_BASE,
        "target_parameters": config.target_parameters and _ALTERS_THE_BASE,
        "trainable_token_indices": config.trainable_token_indices and _ALTERS_THE_BASE,
        "layer_replication": config.layer_replication and _ALTERS_THE_BASE,
        "init_lora_weights": config.init_lora_weights not in (True, False, "gaussian", "orthogonal")
        and _ALTERS_THE_BASE,
        "alora_invocation_tokens": config.alora_invocation_tokens and _CANNOT_MERGE,
        "arrow_config": config.arrow_config and _CANNOT_MERGE,
    }
    for name, reason in refused.items():
        if reason:
            raise ValueError(f"LoRA's `{name}` cannot be used: {reason}.")


def on_the_tower(config: LoraConfig, model: PreTrainedModel, used: Collection[str]) -> LoraConfig:
    """`q_proj` and `all-linear` would match the language model too, so the tower's layers are named in full."""
    prefix, targets = tower_prefix(model), config.target_modules
    tower = find_tower(model)
    # Torch's own attention, as in SigLIP's head, reads its layer's weight and would pass an adapter by.
    unreachable = {part.out_proj for part in tower.modules() if isinstance(part, nn.MultiheadAttention)}
    layers = [
        prefix + name
        for name, part in tower.named_modules()
        if isinstance(part, nn.Linear) and f"{name}.weight" in used and part not in unreachable
    ]
    if isinstance(targets, str) and targets != "all-linear":
        layers = [name for name in layers if re.fullmatch(targets, name) or name.endswith(f".{targets}")]
    elif targets and set(targets) != {"all-linear"} and targets != "all-linear":
        layers = [name for name in layers if any(f".{name}".endswith(f".{target}") for target in targets)]
    if not layers:
        raise ValueError(f"LoRA's `target_modules` {targets} match no linear layer of the tower ({prefix}*).")
    layers = _narrowed(config, layers, [name for name, _ in model.named_modules()])
    for setting in ("rank_pattern", "alpha_pattern"):
        for pattern in getattr(config, setting):
            if not any(get_pattern_key([pattern], name) == pattern for name in layers):
                raise ValueError(f"LoRA's `{setting}` has {pattern!r}, which matches no layer that gets an adapter.")
    config = copy.deepcopy(config)
    # A pattern, because PEFT shortens a long list to suffixes, which can match other layers of another model.
    config.target_modules, config.task_type = "|".join(map(re.escape, layers)), None
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    return config


def _narrowed(config: LoraConfig, layers: list[str], modules: list[str]) -> list[str]:
    """Apply `exclude_modules` and `layers_to_transform` by PEFT's own rules, and refuse a part that matches nothing."""

    def selected(names: list[str], **settings: object) -> list[str]:
        rule = LoraConfig(target_modules=[name.rpartition(".")[2] for name in names], **settings)
        return [name for name in names if check_target_module_exists(rule, name)]

    excluded, numbers = config.exclude_modules, config.layers_to_transform
    for each in [excluded] if isinstance(excluded, str) else [[name] for name in excluded or ()]:
        hit = set(modules) - set(selected(modules, exclude_modules=each))
        # PEFT takes a parent's name without complaint, and excludes nothing under it.
        if not hit & set(layers) and (not hit or any(name.startswith(f"{part}.") for part in hit for name in layers)):
            raise ValueError(f"LoRA's `exclude_modules` has {each}, which names no linear layer. Use a pattern.")
    for number in [numbers] if isinstance(numbers, int) else numbers or ():
        if not selected(layers, layers_to_transform=number, layers_pattern=config.layers_pattern):
            raise ValueError(
                f"LoRA's `layers_to_transform` has {number}, which is no layer of the tower that the language model "
                f"reads. With `layers_pattern`, it must fit names such as {layers[-1]}."
            )
    kept = selected(layers, exclude_modules=excluded, layers_to_transform=numbers, layers_pattern=config.layers_pattern)
    if not kept:
        raise ValueError("LoRA's `exclude_modules` leaves no layer of the tower to train.")
    return kept


def without_lora(tower: nn.Module) -> dict[str, Tensor]:
    """The tower's own weights, under the names they have with no adapter."""
    return {
        name.replace(".base_layer", ""): weight
        for name, weight in tower_parameters(tower).items()
        if "lora_" not in name
    }


def deployable_tower(tower: PreTrainedModel, trained: dict[str, Tensor]) -> PreTrainedModel:
    """A float32 copy on the CPU that holds the trained weights, with any adapter merged in."""
    merged = frozen_copy(tower, "cpu").float()
    merged.load_state_dict(trained, strict=False)
    for name, part in list(merged.named_modules()):
        if isinstance(part, BaseTunerLayer):
            part.merged_adapters = []  # the copy shares this list with the layer in training
            part.merge()
            merged.set_submodule(name, part.get_base_layer())
    return merged
