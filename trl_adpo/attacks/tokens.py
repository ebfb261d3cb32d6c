"""Objectives on the tower's own tokens: VT-Attack's three terms, and the two cosine baselines."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..models import AnsweringModel, ContrastiveEncoder

Encoder = AnsweringModel | ContrastiveEncoder
Distance = Literal["mse", "kl"]
TEXT_TERMS = frozenset({"semantics", "clip"})
CLUSTER_COUNTS = range(2, 11)
_SILHOUETTE_SAMPLE = 2048  # the coefficient is quadratic in the tokens


def cluster(tokens: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
    """K-means labels and centres of `(tokens, width)`, with k chosen by the silhouette coefficient."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import silhouette_score

    points = tokens.detach().float().cpu().numpy()
    best_score, labels, centres = -2.0, torch.zeros(len(points), dtype=torch.long), tokens.float().mean(0, keepdim=True)
    sample = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))[:_SILHOUETTE_SAMPLE].numpy()
    for count in CLUSTER_COUNTS:
        if count >= len(points):
            break
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a plain picture repeats tokens
            means = KMeans(count, random_state=seed).fit(points)
        if len(set(means.labels_[sample])) < 2:
            continue
        if (score := silhouette_score(points[sample], means.labels_[sample])) > best_score:
            best_score, labels, centres = score, torch.tensor(means.labels_), torch.tensor(means.cluster_centers_)
    return labels.long().to(tokens.device), centres.to(tokens.device)


def token_distance(tokens: Tensor, targets: Tensor, distance: Distance) -> Tensor:
    """Summed over tokens, as in VT-Attack's Eq. 1 and 3. KL compares each token's softmax over its channels."""
    if distance == "mse":
        return (tokens - targets).square().mean(-1).sum()
    return torch.nn.functional.kl_div(tokens.log_softmax(-1), targets.log_softmax(-1), reduction="sum", log_target=True)


@dataclass(frozen=True)
class _Clean:
    tokens: Tensor
    tiles: int
    centres: Tensor | None  # each token's own cluster centre
    text: Tensor | None


class TokenObjective:
    """The sum of the named terms: `feature`, `relation`, `semantics`, `cosine` and `clip`, from one tower pass."""

    def __init__(
        self,
        encoder: Encoder,
        pictures: Sequence[Tensor],
        terms: Collection[str],
        distance: Distance = "mse",
        paired: ContrastiveEncoder | None = None,
        captions: Sequence[str] = (),
    ) -> None:
        self.encoder, self.terms, self.distance = encoder, terms, distance
        self.paired = paired if TEXT_TERMS & set(terms) else None
        texts = self.paired.embed_texts(captions).float() if self.paired else [None] * len(pictures)
        self.clean = []
        for picture, text in zip(pictures, texts, strict=True):
            # One at a time: that tells how many tiles each picture has, whatever the family.
            with torch.no_grad():
                tiles = encoder.tower_states([picture])[0].float()
            tokens, centres = tiles.flatten(0, -2), None
            if "relation" in terms:
                labels, means = cluster(tokens)
                centres = means[labels]
            self.clean.append(_Clean(tokens, len(tiles), centres, text))

    def __call__(self, pictures: list[Tensor], rows: list[int]) -> Tensor:
        tokens, states = self.encoder.tower_states(pictures)
        clean = [self.clean[row] for row in rows]
        counts = [picture.tiles for picture in clean]
        embeddings = self.paired.embed_states(states).float().split(counts) if self.paired else [None] * len(rows)
        parts = zip(tokens.float().split(counts), embeddings, clean, strict=True)
        return torch.stack([self._value(tiles.flatten(0, -2), embedding, own) for tiles, embedding, own in parts])

    def _value(self, tokens: Tensor, embedding: Tensor | None, clean: _Clean) -> Tensor:
        value = tokens.new_zeros(())
        if "feature" in self.terms:
            value = value + token_distance(tokens, clean.tokens, self.distance)
        if clean.centres is not None:
            value = value + token_distance(tokens, clean.centres, self.distance)
        if "cosine" in self.terms:
            value = value - torch.cosine_similarity(tokens, clean.tokens, dim=-1).mean()
        if embedding is not None and clean.text is not None:
            similarity = torch.cosine_similarity(embedding, clean.text[None], dim=-1).mean()
            value = value + (1 / (1 + similarity) if "semantics" in self.terms else -similarity)
        return value
