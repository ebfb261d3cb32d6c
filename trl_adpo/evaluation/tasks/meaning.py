"""Whether two answers say the same, judged by the words that tell one photo from the others. The lists are English."""

import math
import re
from collections import Counter
from collections.abc import Collection
from difflib import SequenceMatcher
from functools import lru_cache

import snowballstemmer

from ...agreement import words

_STEMMER = snowballstemmer.stemmer("english")
_GRAMMAR = """a an the this that these those it its they them their he him his she her i we us our you your one some any
    is are was were be been being am has have had do does did can could may might will would should s t re
    of in on at to from by with for as into onto upon about within and or but so also too very quite just only
    there here which who what where while when than then such"""
_FRAMING = """image picture photo photograph pic snapshot shot scene view frame content drawing illustration close up
    show shown depict contain feature display portray capture present include illustrate represent see seen look appear
    seem like think visible clearly simply actually probably likely perhaps maybe well sure certainly answer object"""
_DENIALS = frozenset({"no", "not", "never", "without", "none", "neither", "nor", "cannot"})
_NUMBERS = "two three four five six seven eight nine ten"
_SAME = {"big": "large", "huge": "large", "little": "small", "tiny": "small", "gray": "grey", "sofa": "couch"}
_SAME |= {"men": "man", "women": "woman", "people": "person", "children": "child", "kid": "child", "bike": "bicycle"}
_SAME |= {word: str(value) for value, word in enumerate(_NUMBERS.split(), start=2)}
_LATER_SENTENCES = 0.25  # they add detail, and are often cut off
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|[\n\u3002]")
_CLAUSE_END = re.compile(r"[,;:]|\bbut\b")


@lru_cache(2**16)
def stem(word: str) -> str:
    word = word.casefold()
    return _STEMMER.stemWord(_SAME.get(word, word))


_FILLER = frozenset(map(stem, f"{_GRAMMAR} {_FRAMING}".split()))


def _sentences(text: str) -> list[list[str]]:
    """Each sentence's stems. Those that a clause denies start with `not `."""
    sentences = []
    for sentence in _SENTENCE_END.split(re.sub("n['\u2019]t\\b", " not", text)):
        stems = []
        for clause in map(words, _CLAUSE_END.split(sentence)):
            denied = False
            for at, word in enumerate(clause, start=1):
                if word in _DENIALS and at < len(clause):
                    denied = True
                else:
                    stems.append(f"not {stem(word)}" if denied and stem(word) not in _FILLER else stem(word))
        sentences.append(stems)
    return sentences


def telling_words(text: str) -> dict[str, float]:
    """The stems that are not filler, each with its standing: full in the first sentence that has any, less later."""
    found: dict[str, float] = {}
    for sentence in _sentences(text):
        standing = _LATER_SENTENCES if found else 1.0
        found |= {word: standing for word in sentence if word not in _FILLER and word not in found}
    return found


class Agreement:
    """Compares answers with references, weighing each word by how few of the `answers` to all photos use it."""

    def __init__(self, answers: Collection[str]) -> None:
        self._photos = len(answers)
        self._photos_with = Counter(word for answer in answers for word in telling_words(answer))

    def weights(self, reference: str) -> dict[str, float]:
        telling = telling_words(reference) or dict.fromkeys(map(stem, words(reference)), 1.0)
        return {
            word: standing * math.log((self._photos + 1) / max(self._photos_with[word], 1))
            for word, standing in telling.items()
        }

    def __call__(self, answer: str, reference: str) -> float:
        """From 0 to 1."""
        weights = self.weights(reference)
        if not weights:
            return float(not words(answer))
        expected, said = ([word for part in _sentences(text) for word in part] for text in (reference, answer))
        dropped = weights.keys() - set(said)
        kept = 1 - math.fsum(weights[word] for word in dropped) / math.fsum(weights.values())  # exact in any order
        # Leaving a fact out costs its share. Stating another in its very place is a contradiction, and costs far more.
        replaced = max((weights[word] for word in _replaced(expected, said) & dropped), default=0)
        return max(kept, 0) * (1 - replaced / max(weights.values())) ** 2


def _replaced(expected: list[str], said: list[str]) -> set[str]:
    """The words that stand, one or two at a time, where the other text has a telling word of its own."""
    found = set()
    for change, start, end, other_start, other_end in SequenceMatcher(None, expected, said, False).get_opcodes():
        new = set(said[other_start:other_end]) - _FILLER - set(expected)
        if change == "replace" and new and max(end - start, other_end - other_start) <= 2:
            found.update(expected[start:end])
    return found
