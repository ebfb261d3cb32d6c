"""Yes/no questions, scored as POPE is."""

import re
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from ...models.chat import Wording
from ..samples import Sample
from .decisions import decision_objectives, label_decisions
from .task import Answer, AnswerObjective, Task

_UNSURE = re.compile(r"(?:not|n't)\s+(?:\w+\s+)?(?:sure|certain|clear|know|tell|say|determine)\b|\bno idea\b")
_EITHER = re.compile(r"\byes\s*(?:or|and|/)\s*no\b|\bno\s*(?:or|and|/)\s*yes\b")
_STATED = re.compile(r"\b(yes)\b|\bno\b(?![ -]*\w)")
_DENIED = re.compile(r"\b(?:no|not)\b|n't\b")


def read_yes_or_no(answer: str) -> str | None:
    """The first yes or no that stands alone, or else no if the first sentence denies something, or else `None`."""
    text = _EITHER.sub("", answer.casefold().replace("\u2019", "'").replace("_", " ")).strip()
    if stated := _STATED.search(text):
        return "yes" if stated[1] else "no"
    first = text.split(".")[0]
    return "no" if _DENIED.search(first) and not _UNSURE.search(first) else None


class YesNo(Task):
    name = "pope"
    metric = "POPE F1"
    rule = (
        "F1 with yes as the positive class. An answer is its first yes or no in any case, or no if its first "
        "sentence denies something. One that says neither is wrong."
    )
    prompt = "{question}\nAnswer yes or no."  # asked for a word, small models name something instead
    max_completion_length = 12
    answer_kind = "yes or no"
    _is_f1 = True

    def prepare(self, chosen: Sequence[Sample]) -> None:
        super().prepare(chosen)
        if not any(sample.references[0] == "yes" for sample in chosen):  # F1 would be 0 whatever the model said
            self._is_f1, self.metric = False, "POPE accuracy"
            self.rule = self.rule.replace("F1 with yes as the positive class", "Accuracy, since no label here is yes")

    def score(self, answer: str, sample: Sample) -> float:
        return 100.0 * (read_yes_or_no(answer) == sample.references[0])

    def reading(self, answer: str, sample: Sample) -> Hashable:
        return read_yes_or_no(answer)

    def ratio(self, sample: Sample, score: float) -> tuple[float, float]:
        if not self._is_f1:
            return super().ratio(sample, score)
        return (0, 1) if not score else (200, 2) if sample.references[0] == "yes" else (0, 0)

    def objectives(self, chat: Wording, sample: Sample, clean: Answer) -> Iterator[AnswerObjective]:
        names = {"yes": ["yes"], "no": ["no", "not"]}
        decide = partial(label_decisions, chat, names, sample.references[0], lambda text: self.score(text, sample) > 0)
        return decision_objectives(decide, clean)
