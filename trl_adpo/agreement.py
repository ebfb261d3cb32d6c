"""How closely an answer repeats another, where no labels exist."""

import re
import unicodedata
from collections import Counter


def words(text: str) -> list[str]:
    return re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())


def same_words(answer: str, reference: str) -> bool:
    return words(answer) == words(reference)


def word_overlap(answer: str, reference: str) -> float:
    """The F1 of the two texts' words, from 0 to 1, ignoring case, order and punctuation."""
    said, expected = Counter(words(answer)), Counter(words(reference))
    total = said.total() + expected.total()
    return 2 * (said & expected).total() / total if total else 1.0
