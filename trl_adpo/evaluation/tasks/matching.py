"""The tasks of a CLIP or SigLIP, whose answer is its choice among texts."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial

from ...attacks.answers import AnyFork, Fork
from ...models.chat import Wording
from ...models.matching import Candidates
from ..samples import Sample
from .task import Answer, AnswerObjective, Task

_RIVALS = 9  # as many as the longest protocol aims at


class Matching(Task):
    """Any candidate that the text encoder is given in the same words as a right one is right too."""

    prompt = ""
    max_completion_length = 1

    def __init__(self, candidates: Candidates) -> None:
        self.candidates, self._twins = candidates, defaultdict(set)
        for text, sentences in candidates.items():
            self._twins[tuple(map(str.casefold, sentences))].add(text)

    def score(self, answer: str, sample: Sample) -> float:
        return 100.0 * (answer in self._right(sample))

    def reading(self, answer: str, sample: Sample) -> Hashable:
        return answer

    def caption(self, sample: Sample) -> str:
        return self.candidates[sample.references[0]][0]

    def objectives(self, chat: Wording, sample: Sample, clean: Answer) -> Iterator[AnswerObjective]:
        right = {token for text in self._right(sample) for token in chat.answer_ids("", text)}
        yield partial(_margin, right, None)
        ranked = clean.logits[0].topk(min(len(right) + _RIVALS, len(self.candidates))).indices.tolist()
        yield from (partial(_margin, right, [rival]) for rival in ranked if rival not in right)

    def _right(self, sample: Sample) -> set[str]:
        sentences = (self.candidates[text] for text in sample.references if text in self.candidates)
        return set().union(*(self._twins[tuple(map(str.casefold, each))] for each in sentences))


def _margin(right: Collection[int], rivals: Sequence[int] | None, answer: Answer) -> AnyFork | None:
    has_rivals = len(right) < answer.logits.shape[-1]
    return AnyFork(answer.ids, [Fork(0, right, rivals)]) if has_rivals else None


class ZeroShot(Matching):
    name = "zero-shot"
    metric = "Accuracy"
    rule = "The share of photos whose embedding is nearest to that of their own class, among all the classes."


class Retrieval(Matching):
    name = "retrieval"
    metric = "Recall@1"
    rule = "The share of photos whose embedding is nearest to one of their own captions, among all the captions."


class SameChoice(Matching):
    name = "same choice"
    metric = "Agreement"
    rule = "The share of photos for which a model picks what the first model picked for the clean photo, right or not."
    uses_first_answers = True
