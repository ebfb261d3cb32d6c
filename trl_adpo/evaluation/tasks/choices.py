"""Multiple-choice questions."""

import re
from collections.abc import Iterator
from functools import partial

from ...agreement import same_words
from ...models.chat import Wording
from ..samples import Sample
from .decisions import decision_objectives, label_decisions
from .names import NameFinder
from .task import Answer, AnswerObjective, Task

_LETTER = re.compile(
    r"""
    ^\W*([A-Za-z])\s*(?:[^\w\s'\u2019-]|$)                          # b, B. and (b) at the start
    | (?i:answer|option|choice)(?:\s+is)?\W*([A-Za-z])\s*(?:[^\w\s'\u2019-]|$)
    | (?i:option|choice)\W*([A-Z])\b
    | (?<![\w'\u2019-])(?![AI]\ +\w)([A-Z])(?![\w'\u2019-])         # a capital alone, unless it is the word A or I
    """,
    re.VERBOSE | re.MULTILINE,
)


class Choices(Task):
    name = "choices"
    metric = "Accuracy"
    rule = "The share of answers that give the right option and no other, by its letter or else by its text."
    prompt = "{question}\nAnswer with the option's letter from the given choices directly."
    max_completion_length = 16
    answer_kind = "option"

    def score(self, answer: str, sample: Sample) -> float:
        return 100.0 * (self.reading(answer, sample) == {sample.references[0]})

    def reading(self, answer: str, sample: Sample) -> frozenset[str]:
        options = sample.options
        letters = {"".join(groups).upper() for groups in _LETTER.findall(answer)} & options.keys()
        # "Vitamin C" is an option's text, whichever option C is.
        quoted = {letter for letter, text in options.items() if len(text) > 1 and same_words(answer, text)}
        finder = NameFinder({letter: [text] for letter, text in options.items()})
        return frozenset(quoted or letters or set().union(*finder.mentions(answer)))

    def objectives(self, chat: Wording, sample: Sample, clean: Answer) -> Iterator[AnswerObjective]:
        names = {letter: [letter, text] for letter, text in sample.options.items()}
        decide = partial(label_decisions, chat, names, sample.references[0], lambda text: self.score(text, sample) > 0)
        return decision_objectives(decide, clean)
