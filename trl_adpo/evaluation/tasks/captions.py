"""Captions, scored against people's."""

from collections.abc import Iterator, Sequence
from functools import partial

from ...models.chat import Wording
from ..samples import Sample
from .cider import CiderD
from .long_answers import scoring_words_loss, towards_other_photos
from .task import Answer, AnswerObjective, Task


class Captions(Task):
    name = "captions"
    metric = "CIDEr"
    rule = (
        "CIDEr-D x100, with word weights from every reference in the data. "
        "In scripts without spaces, each character counts as a word."
    )
    prompt = "Describe the image briefly in one sentence."
    max_completion_length = 32
    broken_below = 10
    is_share = False

    def fit(self, samples: Sequence[Sample]) -> None:
        if len({sample.name for sample in samples}) < 2:
            raise ValueError("CIDEr weighs words by how few photos use them, so the data needs at least two photos.")
        self._cider = CiderD(sample.references for sample in samples)
        self._captions = list(dict.fromkeys(sample.references[0] for sample in samples))

    def score(self, answer: str, sample: Sample) -> float:
        return self._cider(answer, sample.references)

    def caption(self, sample: Sample) -> str:
        return sample.references[0]

    def objectives(self, chat: Wording, sample: Sample, clean: Answer) -> Iterator[AnswerObjective]:
        weights = self._cider.word_weights(sample.references)
        yield partial(scoring_words_loss, chat, lambda word: weights[word.lower()], sample.references)
        yield from towards_other_photos(self, chat, sample, self._captions, clean)
