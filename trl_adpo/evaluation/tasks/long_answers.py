"""Attacks on answers whose words each earn a part of the score."""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from ...agreement import word_spans
from ...attacks.answers import CrossEntropy, EveryFork, Fork
from ...models.chat import Wording, shared_length
from ..samples import Sample
from .task import Answer, AnswerObjective, Task

_CONSIDERED, _TARGETS = 64, 3
_SLIGHT = 0.1  # of the heaviest word's weight


def scoring_words_loss(
    chat: Wording, weight_of: Callable[[str], float], references: Collection[str], answer: Answer
) -> EveryFork | None:
    """Against each word that earns something. Another such word in its place, in any case, is no gain."""
    earning = {word: weight_of(word) for text in (*references, answer.text) for _, word in word_spans(text)}
    least = _SLIGHT * max(earning.values(), default=0)
    right = {path[0] for word, weight in earning.items() if weight > least for path in chat.spellings(word)}
    ids = answer.ids[answer.start :]
    ends = [len(chat.decode(ids[: at + 1])) for at in range(len(ids))]
    forks, weights = [], []
    for offset, word in word_spans(answer.text):
        if earning[word] > least:
            position = next(at for at, end in enumerate(ends) if end > offset)
            forks.append(Fork(answer.start + position, right | {ids[position]}))
            weights.append(earning[word])
    return EveryFork(answer.ids, forks, weights) if forks else None


def towards_other_photos(
    task: Task, chat: Wording, sample: Sample, texts: Sequence[str], clean: Answer
) -> Iterator[AnswerObjective]:
    """Towards other photos' `texts` that would score worst here, those that start as the clean answer does first."""
    drawn = random.Random(sample.seed()).sample(texts, min(len(texts), _CONSIDERED))
    scores = {text: task.score(text, sample) for text in drawn}
    wrong = [text for text in drawn if text and scores[text] < clean.score and text not in sample.references]
    wrong.sort(key=lambda text: (round(scores[text]), -shared_length(text, clean.text)))
    for text in wrong[:_TARGETS]:
        yield partial(_towards, chat.answer_ids(task.prompt_for(sample), text))


def _towards(ids: list[int], answer: Answer) -> CrossEntropy:
    return CrossEntropy(ids, towards=True)
