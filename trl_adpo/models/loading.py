"""Loading models and processors by name, with refusals that say why."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageTextToText,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import has_file

from ..files import Json
from . import tinyllava

KERNELS_ASKED_FOR = "_trl_adpo_kernels"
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
    if settings := _tinyllava_settings(name, kwargs):
        return tinyllava.llava_config(name, settings, hub_arguments(kwargs))
    return AutoConfig.from_pretrained(name, **hub_arguments(kwargs))


def key_mapping(name: str, **kwargs: object) -> dict[str, str]:
    """How to rename the weights of a checkpoint in another project's format. Empty for any other."""
    return tinyllava.KEY_MAPPING if _tinyllava_settings(name, kwargs) else {}


def has_safetensors(name: str, **kwargs: object) -> bool:
    """False only for a checkpoint that has nothing but pickles."""
    where = {key: value for key, value in hub_arguments(kwargs).items() if key in ("revision", "token", "cache_dir")}

    def has(file: str) -> bool:
        names = (
            str(Path(str(kwargs.get("subfolder") or ""), each).as_posix()) for each in (file, f"{file}.index.json")
        )
        return any(
            has_file(name, each, local_files_only=bool(kwargs.get("local_files_only")), **where) for each in names
        )

    return has("model.safetensors") or not has("pytorch_model.bin")


def safe_arguments(name: str, **kwargs: object) -> dict[str, object]:
    """For `from_pretrained`: no downloaded code unless it is asked for, and a pickle is read as plain tensors.

    Left to itself, transformers would also ask the Hub to convert a pickle.
    """
    safe = {"trust_remote_code": False, "use_kernels": False, "weights_only": True}
    return safe | {"use_safetensors": has_safetensors(name, **kwargs)} | kwargs


def _tinyllava_settings(name: str, kwargs: dict[str, object]) -> Json | None:
    try:
        settings, _ = PreTrainedConfig.get_config_dict(name, **hub_arguments(kwargs))
    except OSError as error:
        raise OSError(f"{name} is not a model's folder, and could not be had from the Hub. {error}") from error
    return settings if settings.get("model_type") == tinyllava.MODEL_TYPE else None


def is_vlm(config: PreTrainedConfig) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def is_matcher(config: PreTrainedConfig) -> bool:
    """Whether it is a whole CLIP or SigLIP, which matches pictures with texts."""
    return config.model_type in ("clip", "siglip")


def auto_class(config: PreTrainedConfig) -> type[AutoModel]:
    return AutoModel if is_matcher(config) else AutoModelForImageTextToText


def require_whole_model(name: str, **kwargs: object) -> PreTrainedConfig:
    """The config of a vision-language model, a CLIP or a SigLIP, checked before any weight is downloaded."""
    config = load_config(name, **kwargs)
    if not (is_vlm(config) or is_matcher(config)) and not kwargs.get("trust_remote_code"):
        kind = (
            "an encoder without a language model"
            if hasattr(config, "vision_config")
            else "text-only or has no language model"
        )
        raise ValueError(
            f"{name} ({config.model_type}) is {kind}. "
            "A vision-language model with a vision tower is needed, or a whole CLIP or SigLIP."
        )
    return config


def load_model(name: str, **kwargs: object) -> PreTrainedModel:
    config, arguments = require_whole_model(name, **kwargs), {"dtype": torch.float32} | safe_arguments(name, **kwargs)
    with _plain_tensors(name):
        if _tinyllava_settings(name, kwargs):
            model = tinyllava.llava_model(name, config, arguments)
        else:
            model = auto_class(config).from_pretrained(name, **arguments)
    setattr(model, KERNELS_ASKED_FOR, arguments["use_kernels"])
    return model


def load_bare_model(name: str, **kwargs: object) -> PreTrainedModel:
    """An encoder, with or without a text side."""
    with _plain_tensors(name):
        return AutoModel.from_pretrained(name, **safe_arguments(name, **kwargs))


@contextmanager
def _plain_tensors(name: str) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise ValueError(f"{name} has a pickle that holds more than plain tensors, so it is not loaded.") from error


def load_processor(name: str, do_image_splitting: bool | None = None, **kwargs: object) -> ProcessorMixin:
    settings = None
    with suppress(OSError):  # a folder may hold a processor alone
        settings = _tinyllava_settings(name, kwargs)
    if settings:
        return tinyllava.llava_processor(name, settings, hub_arguments(kwargs))
    processor = AutoProcessor.from_pretrained(name, **hub_arguments(kwargs))
    if do_image_splitting is not None and splits_images(processor) is not None:
        processor.image_processor.do_image_splitting = do_image_splitting
    return processor


def splits_images(processor: ProcessorMixin) -> bool | None:
    """Whether an Idefics3 or SmolVLM processor cuts pictures into tiles. `None` for other families."""
    return getattr(getattr(processor, "image_processor", None), "do_image_splitting", None)
