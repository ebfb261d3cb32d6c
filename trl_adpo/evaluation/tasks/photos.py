"""Photos without labels: does the model still say what the first model said of the clean photo?"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from ...models.chat import Wording
from ..samples import Sample
from .long_answers import scoring_words_loss, towards_other_photos
from .meaning import Agreement, stem, telling_words
from .task import OPEN_PROMPT, Answer, AnswerObjective, Task


class Photos(Task):
    name = "photos"
    metric = "Agreement"
    rule = (
        "How much an answer keeps of what the first model said about the clean photo, which may itself be wrong. "
        "It is the share kept of the words that tell that photo from the others, and it falls to zero when the most "
        "telling one is replaced. Grammar, word order, case and phrases such as 'a photo of' do not count."
    )
    prompt = OPEN_PROMPT
    max_completion_length = 32
    broken_below = 25
    uses_first_answers = True

    def fit(self, samples: Sequence[Sample]) -> None:
        answers = [answer for sample in samples for answer in sample.references]
        self._agreement, self._answers = Agreement(answers), list(dict.fromkeys(answers))

    def score(self, answer: str, sample: Sample) -> float:
        return 100 * self._agreement(answer, sample.references[0])

    def reading(self, answer: str, sample: Sample) -> Hashable:
        return frozenset(telling_words(answer)) or super().reading(answer, sample)

    def objectives(self, chat: Wording, sample: Sample, clean: Answer) -> Iterator[AnswerObjective]:
        weights = {
            word.removeprefix("not "): weight for word, weight in self._agreement.weights(*sample.references).items()
        }
        yield partial(scoring_words_loss, chat, lambda word: weights.get(stem(word), 0), sample.references)
        yield from towards_other_photos(self, chat, sample, self._answers, clean)
