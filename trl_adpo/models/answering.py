"""What training and evaluation ask of a model: encode pictures once, then answer or score from the features."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin
from transformers.modeling_layers import GradientCheckpointingLayer

from .chat import Prompt, Wording
from .devices import attention_configs
from .pixels import ImageInputs, Preprocessor

THINKING_LENGTH = 1024


@dataclass(frozen=True)
class Encoding:
    """A prompt with what the language model receives of its picture."""

    inputs: dict[str, Tensor]
    features: Tensor  # (levels, tokens, width). Levels after the first are Qwen3's deepstack features.
    tokens: Tensor  # (tokens, width): what the projector reads of the tower
    direction: Tensor | None = None  # (1, width): a CLIP's or SigLIP's features at unit length

    @property
    def prompt_length(self) -> int:
        return len(self.inputs.get("input_ids", ()))

    @property
    def received(self) -> Tensor:
        """All that the answer depends on."""
        return self.features if self.direction is None else self.direction

    def detach(self) -> "Encoding":
        direction = None if self.direction is None else self.direction.detach()
        return Encoding(self.inputs, self.features.detach(), self.tokens.detach(), direction)


@dataclass(frozen=True)
class Reply:
    """All that a model generated, and the answer within it."""

    ids: list[int]
    start: int  # where the answer begins, after any thoughts
    text: str  # the answer alone


@dataclass(frozen=True)
class Scores:
    """Each answer position's prediction, padded on the right. `log_probs` is zero in the padding."""

    log_probs: Tensor
    mask: Tensor
    ids: Tensor
    logits: Tensor

    @classmethod
    def of(cls, logits: Tensor, ids: Tensor, mask: Tensor) -> "Scores":
        log_probs = logits.log_softmax(-1).gather(-1, ids[..., None]).squeeze(-1)
        return cls(log_probs.masked_fill(mask == 0, 0), mask, ids, logits)

    def split(self, counts: list[int]) -> list["Scores"]:
        return [Scores(*parts) for parts in zip(*(each.split(counts) for each in vars(self).values()), strict=True)]

    def cut(self, tokens: int) -> "Scores":
        return Scores(*(each[:, :tokens] for each in vars(self).values()))


class AnsweringModel(ABC):
    """A model that answers about a picture, by writing or by choosing among texts."""

    model: PreTrainedModel
    processor: ProcessorMixin
    preprocess: Preprocessor
    chat: Wording
    autocast_dtype: torch.dtype | None = None

    @property
    @abstractmethod
    def tower(self) -> PreTrainedModel: ...

    @property
    @abstractmethod
    def frozen_dtype(self) -> torch.dtype:
        """The type of the weights outside the tower."""

    @property
    def language_model(self) -> PreTrainedModel | None:
        return None

    @abstractmethod
    def features(self, inputs: ImageInputs) -> Tensor:
        """What the tower makes of one picture's inputs, with no autocast of its own."""

    @abstractmethod
    def view(self, pictures: Sequence[Tensor], prompts: Sequence[Prompt]) -> list[Encoding]:
        """Encode a batch of pictures of any sizes. Differentiable in the weights and in float pictures."""

    @abstractmethod
    def tower_states(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The tower's patch tokens at the layer that the model reads, and its last layer, tiles side by side."""

    @abstractmethod
    def token_grid(self, picture: Tensor) -> Tensor:
        """The tokens of the whole picture, as `(rows, columns, width)`."""

    @abstractmethod
    def generate(self, encodings: Sequence[Encoding], max_new_tokens: int) -> list[list[int]]:
        """Greedy answers, each with its end token if it reached one."""

    @abstractmethod
    def reply(
        self, encodings: Sequence[Encoding], max_new_tokens: int, max_thinking_tokens: int = THINKING_LENGTH
    ) -> list[Reply]:
        """Greedy replies. A model that thinks first has `max_thinking_tokens` for that, on top of its answer's."""

    @abstractmethod
    def score(self, encodings: Sequence[Encoding], answers: Sequence[list[int]]) -> Scores:
        """Log-probabilities of the answers' tokens."""

    @property
    def device(self) -> torch.device:
        return next(self.tower.parameters()).device

    def autocast(self) -> AbstractContextManager[object]:
        # A float32 tower under a half-precision language model needs casts even when none was asked for.
        frozen = self.frozen_dtype
        mixed = frozen != torch.float32 and any(weight.dtype != frozen for weight in self.tower.parameters())
        dtype = self.autocast_dtype or (frozen if mixed else None)
        if not dtype and frozen == torch.float32 and self.uses_flash_attention:
            raise ValueError(
                "Flash attention cannot run in float32. Use half precision, or load the model with another "
                "`attn_implementation`."
            )
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    @cached_property
    def uses_flash_attention(self) -> bool:
        return any("flash" in (config._attn_implementation or "") for config in attention_configs(self.model))

    def refusal(self, prompt: Prompt, picture: Tensor) -> str | None:
        """Why it cannot be shown this row, or else `None`."""
        return self.chat.refusal(prompt, picture)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Evaluation mode, which also suspends the tower's activation checkpointing, as that would slow an attack.

        The language model's stays as it was set, since a 7B model's activations would fill a GPU.
        """
        decoder = set(self.language_model.modules() if self.language_model else ())
        modes = [(part, part.training) for part in self.model.modules()]
        for part, _ in modes:
            checkpoints = isinstance(part, GradientCheckpointingLayer) and part.gradient_checkpointing
            vars(part)["training"] = checkpoints and part in decoder and not getattr(part, "dropout", 0)
        try:
            yield
        finally:
            for part, mode in modes:
                vars(part)["training"] = mode

    @torch.no_grad()
    def answer(self, pictures: Sequence[Tensor], prompts: Sequence[Prompt], max_new_tokens: int) -> list[str]:
        return [reply.text for reply in self.reply(self.view(pictures, prompts), max_new_tokens)]


def as_grid(tokens: Tensor) -> Tensor:
    """One square tile's patch tokens as `(rows, columns, width)`."""
    side = math.isqrt(len(tokens))
    return tokens[-side * side :].unflatten(0, (side, side))
