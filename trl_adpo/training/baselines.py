"""FARE and TeCoA. Each is one objective on the tower, which the attack raises and training lowers."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from ..attacks.searches import Objective
from ..data import Source
from ..data.class_names import require_names
from ..models import load_text_encoder
from ..models.pixels import by_picture
from .collator import DataCollatorForAdPO
from .rows import Row, Rows
from .sharding import gathered

_CLASS_PROMPT = "This is a photo of a {}."
_LOGIT_SCALE = 100  # where CLIP's learnt scale ends up
_TEXT_BATCH = 64


class Fare:
    """Schlarmann et al., 2024: the squared distance from the original's clean tokens, averaged over tokens."""

    def __init__(self, collator: DataCollatorForAdPO) -> None:
        self.collator = collator

    def objective(self, rows: Sequence[Row]) -> Objective:
        vlm, prompts = self.collator.vlm, self.collator.prompts(rows)
        with self.collator.reference.active():
            targets = [encoding.tokens.float() for encoding in vlm.view([row.picture for row in rows], prompts)]

        def distances(pictures: list[Tensor], places: list[int]) -> Tensor:
            encodings = zip(vlm.view(pictures, [prompts[place] for place in places]), places, strict=True)
            return torch.stack(
                [(encoding.tokens - targets[place]).square().sum(1).mean() for encoding, place in encodings]
            )

        return distances


class Tecoa:
    """Mao et al., 2023: the cross-entropy of zero-shot classification with the tower's paired text encoder."""

    def __init__(self, collator: DataCollatorForAdPO, text_encoder: str, classes: list[str]) -> None:
        self.collator = collator
        self.paired = load_text_encoder(text_encoder, collator.vlm.device)
        self.indices = {name: index for index, name in enumerate(classes)}
        texts = [_CLASS_PROMPT.format(name) for name in classes]
        batches = [self.paired.embed_texts(texts[at : at + _TEXT_BATCH]) for at in range(0, len(texts), _TEXT_BATCH)]
        self.texts = torch.nn.functional.normalize(torch.cat(batches).float())
        with torch.no_grad(), gathered(collator.vlm.model):  # a text encoder for another tower fails here
            self.paired.embed_states(collator.vlm.tower_states([Rows.stand_in().picture])[1])

    def objective(self, rows: Sequence[Row]) -> Objective:
        vlm, prompts = self.collator.vlm, self.collator.prompts(rows)
        labels = torch.tensor([self._index(row.label) for row in rows], device=vlm.device)
        inputs = [vlm.chat.prompt_inputs(prompt, row.picture) for prompt, row in zip(prompts, rows, strict=True)]

        def losses(pictures: list[Tensor], places: list[int]) -> Tensor:
            tiles = self.paired.embed_states(vlm.tower_states(pictures)[1]).float()
            embeddings = torch.stack([own.mean(0) for own in by_picture(tiles, [inputs[place] for place in places])])
            logits = _LOGIT_SCALE * torch.nn.functional.normalize(embeddings) @ self.texts.T
            return torch.nn.functional.cross_entropy(logits, labels[places], reduction="none")

        return losses

    def _index(self, label: Any) -> int:
        index = self.indices.get(label) if isinstance(label, str) else label
        if not isinstance(index, int) or not 0 <= index < len(self.texts):
            raise ValueError(f"TeCoA needs one of the {len(self.texts)} classes in every `label`, and found {label!r}.")
        return index


def class_names(source: Source) -> list[str]:
    """The names that TeCoA's labels stand for. An indexed dataset's labels are all checked now."""
    names, dataset = source.label_names, source.dataset
    if isinstance(dataset, Dataset) and "label" in source.layout:
        (column,) = source.layout.roles["label"]
        labels = {label.strip() if isinstance(label, str) else label for label in dataset.with_format(None)[column][:]}
        if labels & {None, "", -1}:
            raise ValueError("TeCoA needs a `label` on every row, and some rows have none.")
        names = names or sorted(labels, key=str)
    if names is None or len(names) < 2:
        raise ValueError(
            "TeCoA needs a `label` column with at least two classes, as a ClassLabel or as text, or class folders. "
            "A stream needs a ClassLabel."
        )
    require_names(names)
    return names
