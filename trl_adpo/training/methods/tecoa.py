"""TeCoA (Mao et al., 2023): zero-shot classification of the attacked image, with the tower's paired text encoder."""

from typing import TYPE_CHECKING

import torch
from datasets import Dataset
from torch import Tensor

from ...attacks import Objective
from ...data import Source
from ...data.class_names import require_names
from ...models import TextMatcher, VisionLanguageModel, load_text_encoder
from ...models.matching import embed_candidates
from ...models.pixels import by_picture
from ..rows import STAND_IN, Row
from ..sharding import gathered
from .min_max import MinMax

if TYPE_CHECKING:
    from ..collator import DataCollatorForAdPO
    from ..config import AdPOConfig

_CLASS_PROMPT = "This is a photo of a {}."
_LOGIT_SCALE = 100  # where CLIP's learnt scale ends up


class Tecoa(MinMax):
    """The cross-entropy of the image's cosines with a sentence for each class. A CLIP or SigLIP uses its own."""

    own_settings = ("text_encoder",)
    needs_labels = True

    def __init__(self, args: "AdPOConfig", collator: "DataCollatorForAdPO", data: Source) -> None:
        super().__init__(args, collator, data)
        classes = class_names(data)
        self.indices = {name: index for index, name in enumerate(classes)}
        if isinstance(self.vlm, TextMatcher):
            return
        self.paired = load_text_encoder(str(args.text_encoder), self.vlm.device)
        self.texts = embed_candidates(self.paired, {name: [_CLASS_PROMPT.format(name)] for name in classes})
        with torch.no_grad(), gathered(self.vlm.model):  # a text encoder for another tower fails here
            self.paired.embed_states(self.vlm.tower_states([STAND_IN.pixels])[1])

    @classmethod
    def check_data(cls, data: Source) -> None:
        class_names(data)

    def objective(self, rows: list[Row]) -> Objective:
        vlm = self.vlm
        labels = torch.tensor([self._index(row.data.label) for row in rows], device=vlm.device)
        if isinstance(vlm, TextMatcher):  # its first choices are the classes
            return lambda pixels, places: _cross_entropy(vlm.logits(vlm.view(pixels, []))[:, 0], labels[places])
        assert isinstance(vlm, VisionLanguageModel)
        asked = zip(self.prompts(rows), rows, strict=True)
        inputs = [vlm.chat.prompt_inputs(prompt, row.pixels) for prompt, row in asked]

        def losses(pixels: list[Tensor], places: list[int]) -> Tensor:
            tiles = self.paired.embed_states(vlm.tower_states(pixels)[1]).float()
            embeddings = torch.stack([own.mean(0) for own in by_picture(tiles, [inputs[place] for place in places])])
            logits = _LOGIT_SCALE * torch.nn.functional.normalize(embeddings) @ self.texts.T
            return _cross_entropy(logits, labels[places])

        return losses

    def _index(self, label: int | str | None) -> int:
        index = self.indices.get(label) if isinstance(label, str) else label
        if not isinstance(index, int) or not 0 <= index < len(self.indices):
            raise ValueError(
                f"TeCoA needs one of the {len(self.indices)} classes in every `label`, and found {label!r}."
            )
        return index


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """In this form it keeps its slope where the model is sure. The usual one rounds the right class's part to zero."""
    rivals = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return torch.nn.functional.softplus(rivals - logits.gather(1, labels[:, None])[:, 0])


def class_names(data: Source) -> list[str]:
    """The names that the labels stand for. An indexed dataset's labels are all checked now."""
    names, dataset = data.label_names, data.dataset
    if isinstance(dataset, Dataset) and "label" in data.layout:
        (column,) = data.layout.roles["label"]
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
