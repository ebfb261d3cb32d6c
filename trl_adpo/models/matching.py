"""A CLIP or SigLIP as a model that answers. Its answer is its choice among texts, and is one token long."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm
from transformers import PreTrainedModel, ProcessorMixin

from .answering import THINKING_LENGTH, AnsweringModel, Encoding, Reply, Scores, as_grid
from .chat import Prompt
from .devices import sent
from .encoders import ContrastiveEncoder
from .pixels import ImageInputs, Preprocessor

Candidates = Mapping[str, Sequence[str]]  # each possible answer, with the sentences whose mean embedding stands for it
_TEXT_BATCH = 64


class Choices:
    """The answers that a matcher can give. Each one's token is its place among them."""

    def __init__(self, encoder: ContrastiveEncoder, texts: Sequence[str]) -> None:
        self.texts, self.refusal = list(texts), encoder.refusal
        self.stop_ids: list[int] = []
        self._places = {text: place for place, text in enumerate(texts)}

    def answer_ids(self, prompt: Prompt, answer: str) -> list[int]:
        return [self._places.get(answer, 0)]  # only training's stand-in row, which has no weight, brings another

    def decode(self, ids: list[int]) -> str:
        return "".join(self.texts[token] for token in ids)

    spell_out = decode

    def spellings(self, text: str) -> frozenset[tuple[int, ...]]:
        return frozenset([(self._places[text],)] if text in self._places else [])

    def holds(self, answer: str, target: str) -> bool:
        return answer == target


class TextMatcher(AnsweringModel):
    """Call `offer` before it is asked anything. It takes no prompt, and its features are the picture's embedding."""

    chat: Choices

    def __init__(self, encoder: ContrastiveEncoder, processor: ProcessorMixin | None = None) -> None:
        self.encoder, self.model, self.processor, self.preprocess = (
            encoder,
            encoder.model,
            processor,
            encoder.preprocess,
        )
        self.candidates: Candidates = {}
        self.chat, self._texts = Choices(encoder, []), torch.zeros(0)

    @property
    def tower(self) -> PreTrainedModel:
        return self.encoder.tower

    @property
    def frozen_dtype(self) -> torch.dtype:
        return self.model.logit_scale.dtype

    def offer(self, candidates: Candidates, known: dict[str, Tensor] | None = None) -> None:
        """Let it choose among these. Models with one text encoder can share the work through `known`."""
        known, key = ({}, "") if known is None else (known, self._digest(candidates))
        if key not in known:
            known[key] = embed_candidates(self.encoder, candidates, self.autocast_dtype)
        self.candidates, self.chat = candidates, Choices(self.encoder, list(candidates))
        self._texts = self.model.logit_scale.detach().float().exp() * known[key]

    @contextmanager
    def without_resizing(self) -> Iterator[None]:
        """Pictures reach the tower at their own size, which a batch must share. Its positions are stretched to fit."""
        self.encoder.preprocess = Preprocessor(self.preprocess.image_processor, do_resize=False, do_center_crop=False)
        try:
            yield
        finally:
            self.encoder.preprocess = self.preprocess

    def features(self, inputs: ImageInputs) -> Tensor:
        return self.encoder.features(inputs)

    def view(self, pictures: Sequence[Tensor], prompts: Sequence[Prompt]) -> list[Encoding]:
        with self.autocast():
            tokens, embeddings = self.encoder.encode(pictures)
        each = zip(tokens, embeddings.float().split(1), strict=True)
        return [Encoding({}, embedding[None], own, normalize(embedding)) for own, embedding in each]

    def tower_states(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        with self.autocast():
            return self.encoder.tower_states(pictures)

    def token_grid(self, picture: Tensor) -> Tensor:
        return as_grid(self.tower_states([picture])[0][0])

    @torch.no_grad()
    def generate(self, encodings: Sequence[Encoding], max_new_tokens: int) -> list[list[int]]:
        return self.logits(encodings).argmax(-1).tolist() if encodings else []

    def reply(
        self, encodings: Sequence[Encoding], max_new_tokens: int, max_thinking_tokens: int = THINKING_LENGTH
    ) -> list[Reply]:
        return [Reply(ids, 0, self.chat.decode(ids)) for ids in self.generate(encodings, 1)]

    def score(self, encodings: Sequence[Encoding], answers: Sequence[list[int]]) -> Scores:
        ids = sent(torch.tensor(answers), self.device)
        return Scores.of(self.logits(encodings), ids, torch.ones_like(ids))

    def logits(self, encodings: Sequence[Encoding]) -> Tensor:
        """As `(rows, 1, choices)`. They stay in float32, since half precision would blur near ties."""
        with torch.autocast(self.device.type, enabled=False):
            return normalize(torch.cat([each.features for each in encodings]), dim=-1) @ self._texts.to(self.device).T

    def _digest(self, candidates: Candidates) -> str:
        digest, of_tower = hashlib.sha256(repr(list(candidates.values())).encode()), set(self.tower.parameters())
        digest.update(self.encoder.tokenize([each[0] for each in candidates.values()]).numpy().data)
        for weight in (weight for weight in self.model.parameters() if weight not in of_tower):
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()


@torch.no_grad()
def embed_candidates(encoder: ContrastiveEncoder, candidates: Candidates, dtype: torch.dtype | None = None) -> Tensor:
    """Each one's unit embedding, under autocast to `dtype`."""
    sentences, parts = list(chain.from_iterable(candidates.values())), []
    for at in tqdm(range(0, len(sentences), _TEXT_BATCH), "texts", leave=False, delay=10):
        with torch.autocast(encoder.device.type, dtype, enabled=dtype is not None):
            parts.append(normalize(encoder.embed_texts(sentences[at : at + _TEXT_BATCH]).float()))
    groups = torch.cat(parts).split([len(each) for each in candidates.values()])
    return normalize(torch.stack([group.mean(0) for group in groups]))
