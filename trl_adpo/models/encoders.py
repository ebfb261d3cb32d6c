"""Image encoders without a language model: CLIP, SigLIP and open_clip's, with their text encoders if they have one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor
from transformers import (
    AutoImageProcessor,
    AutoTokenizer,
    BaseImageProcessor,
    CLIPImageProcessor,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from .loading import hub_arguments, load_bare_model, load_config
from .pixels import ImageInputs, Preprocessor, require_not_too_thin

if TYPE_CHECKING:
    from open_clip import CLIP

OPEN_CLIP_PREFIX = "open_clip:"
OPEN_CLIP_CONFIG = "open_clip_config.json"
_TYPES = ("clip", "siglip", "clip_vision_model", "siglip_vision_model", "dinov2")


class ContrastiveEncoder(ABC):
    model: "PreTrainedModel | CLIP"
    preprocess: Preprocessor
    has_text: bool

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    @abstractmethod
    def tower(self) -> PreTrainedModel: ...

    @abstractmethod
    def tower_states(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The patch tokens, and the states that `embed_states` takes."""

    @abstractmethod
    def features(self, inputs: ImageInputs) -> Tensor:
        """What the tower makes of inputs that are preprocessed already."""

    @abstractmethod
    def embed_states(self, states: Tensor) -> Tensor:
        """One point a tile in the space shared with text."""

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> Tensor: ...

    @abstractmethod
    def embed_texts(self, texts: Sequence[str]) -> Tensor: ...

    @abstractmethod
    def encode(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Each picture's last tokens, and its point in the space shared with text."""

    @torch.no_grad()
    def similarity(self, pictures: Sequence[Tensor], texts: Sequence[str]) -> Tensor:
        return torch.cosine_similarity(self.encode(pictures)[1], self.embed_texts(texts))

    def refusal(self, prompt: object, picture: Tensor) -> str | None:
        """Why it cannot be shown this picture, or else `None`."""
        try:
            require_not_too_thin(self.preprocess.image_processor, picture)
        except ValueError as error:
            return str(error)
        return None

    def _pixels(self, pictures: Sequence[Tensor]) -> Tensor:
        return self.preprocess(pictures, self.device)["pixel_values"].to(next(self.tower.parameters()).dtype)


class TransformersEncoder(ContrastiveEncoder):
    def __init__(
        self, model: PreTrainedModel, image_processor: BaseImageProcessor, tokenizer: PreTrainedTokenizerBase = None
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.preprocess = Preprocessor(image_processor)
        self.has_text = tokenizer is not None
        self._is_clip = model.config.model_type.startswith("clip")
        self._class_tokens = int(not model.config.model_type.startswith("siglip"))

    @property
    def tower(self) -> PreTrainedModel:
        return getattr(self.model, "vision_model", self.model)

    def encode(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        output = self.model.get_image_features(pixel_values=self._pixels(pictures), interpolate_pos_encoding=True)
        return output.last_hidden_state, output.pooler_output

    def tower_states(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        states = self.tower(pixel_values=self._pixels(pictures)).last_hidden_state
        return states[:, self._class_tokens :], states

    def features(self, inputs: ImageInputs) -> Tensor:
        return self.tower(pixel_values=inputs["pixel_values"].to(self.tower.dtype)).last_hidden_state

    def embed_states(self, states: Tensor) -> Tensor:
        if states.ndim != 3 or states.shape[-1] != self.tower.config.hidden_size:
            raise ValueError(
                f"This text encoder is paired with a tower of width {self.tower.config.hidden_size}, "
                f"not with one whose output has the shape {tuple(states.shape[1:])}."
            )
        states = states.to(self.tower.dtype)
        if self._is_clip:
            return self.model.visual_projection(self.tower.post_layernorm(states[:, 0]))
        return self.tower.head(states)

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        length = self.model.config.text_config.max_position_embeddings
        # SigLIP was trained on full-length padding with no mask, and CLIP is causal, so neither needs one.
        ids = self.tokenizer(list(texts), padding="max_length", truncation=True, max_length=length, return_tensors="pt")
        return ids["input_ids"]

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self.model.get_text_features(input_ids=self.tokenize(texts).to(self.device)).pooler_output


class OpenClipEncoder(ContrastiveEncoder):
    def __init__(self, model: "CLIP", tokenizer: Callable[[list[str]], Tensor]) -> None:
        self.model, self.tokenizer, self.has_text = model, tokenizer, True
        settings = model.visual.preprocess_cfg
        height, width = settings["size"] if isinstance(settings["size"], Sequence) else [settings["size"]] * 2
        if settings["resize_mode"] not in ("shortest", "squash"):
            raise ValueError(f"open_clip's resize mode {settings['resize_mode']!r} is not supported.")
        box = {"height": height, "width": width}
        self.preprocess = Preprocessor(
            CLIPImageProcessor(
                size={"shortest_edge": height} if settings["resize_mode"] == "shortest" else box,
                crop_size=box,
                resample=Image.Resampling[settings["interpolation"].upper()],
                image_mean=list(settings["mean"]),
                image_std=list(settings["std"]),
            )
        )

    @property
    def tower(self) -> torch.nn.Module:
        return self.model.visual

    def encode(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.tower_states(pictures)

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        return self.tokenizer(list(texts))

    def tower_states(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        output = self.model.visual.forward_intermediates(self._pixels(pictures), indices=1, output_fmt="NLC")
        return output["image_intermediates"][-1], output["image_features"]

    def features(self, inputs: ImageInputs) -> Tensor:
        return self.model.visual(inputs["pixel_values"])

    def embed_states(self, states: Tensor) -> Tensor:
        if states.ndim != 2:
            raise ValueError(
                "An open_clip text encoder serves its own tower only. Name a CLIP in transformers' format."
            )
        return states

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        return self.model.encode_text(self.tokenize(texts).to(self.device))


def is_open_clip(name: str) -> bool:
    return name.startswith(OPEN_CLIP_PREFIX) or (Path(name) / OPEN_CLIP_CONFIG).is_file()


def import_open_clip() -> ModuleType:
    try:
        import open_clip
    except ImportError as error:
        raise ValueError("open_clip is not installed. Install this package's `open_clip` extra.") from error
    return open_clip


def load_encoder(name: str, device: torch.device | str = "cpu", **kwargs: object) -> ContrastiveEncoder:
    """A CLIP, SigLIP or DINOv2, an open_clip folder, `open_clip:ARCHITECTURE/WEIGHTS` or `open_clip:hf-hub:REPO`."""
    if is_open_clip(name):
        return _load_open_clip(name, device)
    if (kind := load_config(name, **kwargs).model_type) not in _TYPES:
        raise ValueError(
            f"{name} ({kind}) is not a vision-language model, nor a CLIP, SigLIP, DINOv2 or open_clip encoder."
        )
    model = load_bare_model(name, **({"dtype": torch.float32} | kwargs))
    hub = hub_arguments(kwargs)
    tokenizer = AutoTokenizer.from_pretrained(name, **hub) if hasattr(model, "text_model") else None
    return TransformersEncoder(
        model.to(device).requires_grad_(False), AutoImageProcessor.from_pretrained(name, **hub), tokenizer
    )


def load_text_encoder(name: str, device: torch.device | str = "cpu") -> ContrastiveEncoder:
    encoder = load_encoder(name, device)
    if not encoder.has_text:
        raise ValueError(f"{name} has no text encoder. Name a whole CLIP or SigLIP.")
    return encoder


def _load_open_clip(name: str, device: torch.device | str) -> OpenClipEncoder:
    open_clip = import_open_clip()
    architecture, weights = name.removeprefix(OPEN_CLIP_PREFIX), None
    if Path(architecture).is_dir():
        architecture = f"local-dir:{architecture}"
    elif not architecture.startswith("hf-hub:"):
        architecture, _, weights = architecture.partition("/")
    # For ViT-L-14/openai, open_clip only warns that the weights need another activation than it builds.
    quick_gelu = bool(weights and open_clip.get_pretrained_cfg(architecture, weights).get("quick_gelu"))
    try:
        model = open_clip.create_model(
            architecture, weights, device=device, force_quick_gelu=quick_gelu, require_pretrained=True
        )
    except RuntimeError as error:
        raise ValueError(f"open_clip cannot load {name}: {error}") from error
    return OpenClipEncoder(model.eval().requires_grad_(False), open_clip.get_tokenizer(architecture))
