"""CIDEr-D (Vedantam et al., 2015), with the Penn Treebank tokens that the COCO scorer gets from Java."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex as re  # its \w holds the combining marks that Indic scripts write vowels with

from ...agreement import UNSPACED

Gram = tuple[str, ...]

_ORDERS = (1, 2, 3, 4)
_LENGTH_SIGMA = 6
_PLAIN = str.maketrans({"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": " -- ", "\u2014": " -- "})
_BRACKETS = dict(zip("()[]{}", ("-lrb-", "-rrb-", "-lsb-", "-rsb-", "-lcb-", "-rcb-"), strict=True))
_FUSED = re.compile(r"\b(?:(can)(not)|(gon|wan)(na)|(got)(ta))\b")
_CLITIC = re.compile(r"(?<=\w)(n't|'s|'re|'ve|'ll|'d|'m)\b")
_PLAIN_SENTENCE = re.compile(r"[a-z ]*(?:[a-z]{5}\.)?")  # no abbreviation is that long
_CHARACTER = re.compile(UNSPACED, re.V1)
_WIDE_MARKS = re.compile(r"(?=\p{P})[\u0964\u0965\u060c\u061f\u3000-\u30ff\uff00-\uffef]")
_TOKEN = re.compile(
    r"""
    (?:[a-z]\.){2,}                                     # u.s.
    | (?:mr|mrs|ms|dr|st|jr|sr|mt|ave|blvd|rd|vs|etc|inc|co|ltd|ft)\.(?!\w)
    | [a-z]\.(?=\ +\w) | no\.(?=\ ?\d)                  # an initial; no. 5
    | n't | '(?:s|re|ve|ll|d|m|em|\d0s)\b | 'n'
    | \d+(?:[.,:]\d+)+(?:-\w+)*                         # 3.5, 1,000, 12:30
    | [dlo]'\w{2,}                                      # o'clock
    | [@\#][a-z]\w*
    | \w+(?:[-/&]\w+|\.[a-z]\w*)*
    | [!?]{2,} | \*+
    | [^\w\s.,;:?!'"`\u2026-]                           # the marks that the scorer keeps
    """,
    re.VERBOSE,
)


def tokenize(text: str) -> list[str]:
    if _PLAIN_SENTENCE.fullmatch(text := text.lower()) and not _FUSED.search(text):  # most are, and need no rules
        return text.removesuffix(".").split()
    text = _CLITIC.sub(r" \1", unicodedata.normalize("NFC", text).translate(_PLAIN))
    text = _CHARACTER.sub(r" \g<0> ", _WIDE_MARKS.sub(" ", text))
    text = _FUSED.sub(lambda match: " ".join(filter(None, match.groups())), text)
    return [_BRACKETS.get(token, token) for token in _TOKEN.findall(text)]


def _runs(tokens: list[str], order: int) -> Iterable[Gram]:
    return zip(*(tokens[at:] for at in range(order)), strict=False)


def _grams(text: str) -> list[Counter[Gram]]:
    tokens = tokenize(text)
    return [Counter(_runs(tokens, order)) for order in _ORDERS]


class _Weighted(NamedTuple):
    orders: list[dict[Gram, float]]
    length: int  # in pairs of words, as the official scorer measures it


def _similarity(ours: dict[Gram, float], theirs: dict[Gram, float]) -> float:
    clipped = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
    return clipped / (math.hypot(*ours.values()) * math.hypot(*theirs.values())) if clipped else 0.0


class CiderD:
    """Scores captions one by one, with word weights taken from a fixed set of photos' references."""

    def __init__(self, corpus: Iterable[Sequence[str]]) -> None:
        self._photos_with: Counter[Gram] = Counter()
        self._photos = 0
        self._weighted = lru_cache(2**16)(self._weigh)  # an attack scores against the same references at each step
        for references in corpus:
            runs = (_runs(tokens, order) for tokens in map(tokenize, references) for order in _ORDERS)
            self._photos_with.update(set().union(*runs))
            self._photos += 1

    def __call__(self, answer: str, references: Sequence[str]) -> float:
        said, total = self._weighted(answer), 0.0
        for reference in map(self._weighted, references):
            similarity = sum(map(_similarity, said.orders, reference.orders)) / len(_ORDERS)
            total += similarity * math.exp(-((said.length - reference.length) ** 2) / (2 * _LENGTH_SIGMA**2))
        return 1000 * total / len(references)

    def word_weights(self, references: Sequence[str]) -> Counter[str]:
        """What each word of the references is worth: more if several use it, and if few other photos do."""
        weights: Counter[str] = Counter()
        for reference in references:
            weights.update({gram[0]: weight for gram, weight in self._weights(_grams(reference)[0]).items()})
        return weights

    def _weigh(self, text: str) -> _Weighted:
        grams = _grams(text)
        return _Weighted(list(map(self._weights, grams)), grams[1].total())

    def _weights(self, grams: Counter[Gram]) -> dict[Gram, float]:
        return {gram: count * math.log(self._photos / max(self._photos_with[gram], 1)) for gram, count in grams.items()}


def cider(answers: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """One CIDEr-D score a photo, on the papers' scale (x100). Words are weighted by these photos' references."""
    if len(answers) != len(references) or any(isinstance(texts, str) or not texts for texts in references):
        raise ValueError("`references` must hold one non-empty list of captions for each answer.")
    return list(map(CiderD(references), answers, references))
