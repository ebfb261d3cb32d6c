"""How closely an answer repeats another, where no labels exist."""

import unicodedata
from collections import Counter

import regex

_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
UNSPACED = rf"[[{_SCRIPTS}]&&\w]\p{{M}}*"  # one character of a script that puts no spaces between its words
_WORD = regex.compile(rf"{UNSPACED}|[\w--[{_SCRIPTS}]]+", regex.V1)


def words(text: str) -> list[str]:
    """In one case and Unicode form. In a script without spaces, each character is a word."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def word_spans(text: str) -> list[tuple[int, str]]:
    """Each word as it is written, with its offset."""
    return [(match.start(), match[0]) for match in _WORD.finditer(text)]


def same_words(answer: str, reference: str) -> bool:
    return words(answer) == words(reference)


def word_overlap(answer: str, reference: str) -> float:
    """The F1 of the two texts' words, from 0 to 1, ignoring case, order and punctuation."""
    said, expected = Counter(words(answer)), Counter(words(reference))
    total = said.total() + expected.total()
    return 2 * (said & expected).total() / total if total else 1.0
