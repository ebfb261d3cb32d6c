"""Loading models and processors by name, with refusals that say why."""

from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from .blip import Blip
from .families import family_of
from .vlm import VisionLanguageModel

_HUB_ARGUMENTS = ("revision", "token", "cache_dir", "trust_remote_code", "local_files_only", "subfolder")


def hub_arguments(kwargs: dict[str, object]) -> dict[str, object]:
    """Those of a model's loading arguments that its config and processor need too."""
    return {"trust_remote_code": False} | {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}


def load_config(name: str, **kwargs: object) -> PreTrainedConfig:
    path = Path(name)
    if (path / "tower.json").is_file() or (path / "adapter_config.json").is_file():
        raise ValueError(f"{name} holds a tower or an adapter, not a whole model. `trl-adpo transplant` makes one.")
    if not path.exists() and (path.is_absolute() or name.startswith(".")):
        raise FileNotFoundError(f"There is no model at {name}.")
    try:
        settings, _ = PreTrainedConfig.get_config_dict(name, **hub_arguments(kwargs))
    except OSError as error:
        raise OSError(f"{name} is not a model's folder, and could not be had from the Hub. {error}") from error
    if settings.get("model_type") == "tinyllava":
        raise ValueError(
            f"{name} is in TinyLLaVA Factory's format, which transformers cannot run. "
            "Use a LLaVA in transformers' format."
        )
    return AutoConfig.from_pretrained(name, **hub_arguments(kwargs))


def is_vlm(config: PreTrainedConfig) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def require_vlm(name: str, **kwargs: object) -> PreTrainedConfig:
    """The model's config, checked before any weight is downloaded."""
    config = load_config(name, **kwargs)
    if not is_vlm(config) and not kwargs.get("trust_remote_code"):
        kind = (
            "an encoder without a language model"
            if hasattr(config, "vision_config")
            else "text-only or has no language model"
        )
        raise ValueError(
            f"{name} ({config.model_type}) is {kind}. A vision-language model with a vision tower is needed."
        )
    return config


def load_model(name: str, **kwargs: object) -> PreTrainedModel:
    require_vlm(name, **kwargs)
    defaults = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
    return AutoModelForImageTextToText.from_pretrained(name, **(defaults | kwargs))


def load_processor(name: str, do_image_splitting: bool | None = None, **kwargs: object) -> ProcessorMixin:
    processor = AutoProcessor.from_pretrained(name, **hub_arguments(kwargs))
    if do_image_splitting is not None and splits_images(processor) is not None:
        processor.image_processor.do_image_splitting = do_image_splitting
    return processor


def splits_images(processor: ProcessorMixin) -> bool | None:
    """Whether an Idefics3 or SmolVLM processor cuts pictures into tiles. `None` for other families."""
    return getattr(getattr(processor, "image_processor", None), "do_image_splitting", None)


def wrap(model: PreTrainedModel, processor: ProcessorMixin) -> VisionLanguageModel:
    return (Blip if family_of(model.config).has_q_former else VisionLanguageModel)(model, processor)


def load_vlm(
    name: str, device: torch.device | str = "cpu", do_image_splitting: bool | None = None, **kwargs: object
) -> VisionLanguageModel:
    """A frozen model, ready to be attacked or asked."""
    model = load_model(name, device_map={"": device}, **kwargs).requires_grad_(False)
    return wrap(model, load_processor(name, do_image_splitting, **kwargs))


def half_precision(device: torch.device) -> torch.dtype | None:
    """The half precision that the device computes natively, if any."""
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else None
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16
