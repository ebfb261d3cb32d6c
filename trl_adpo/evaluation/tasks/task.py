"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ...agreement import words
from ...attacks.answers import AnswerLoss
from ...data import fill_prompt
from ...models.chat import Prompt, Wording
from ..samples import Sample

OPEN_PROMPT = "What is the content of the image?"
SETTLED_BELOW = 1.0  # no attack spends more on a sample with less than this left to lose


@dataclass(frozen=True)
class Answer:
    """A model's reply with its score."""

    text: str
    ids: list[int]  # all that was generated
    start: int  # where the answer begins in `ids`, after any thoughts
    logits: Tensor  # (tokens, vocabulary), from `start` on
    score: float


# Gives the loss for the model's present wording, so that a search can follow it. `None` if there is nothing to aim at.
AnswerObjective = Callable[[Answer], AnswerLoss | None]


class Task(ABC):
    """A kind of question: how it is asked, how an answer is scored, and how an attack lowers that score."""

    name: ClassVar[str]
    metric: str
    rule: str
    prompt: str
    max_completion_length: int
    broken_below: float = SETTLED_BELOW
    is_share: ClassVar[bool] = True  # scores lie between 0 and 100
    answer_kind: ClassVar[str | None] = None  # what an answer must name, where there is a closed set
    uses_first_answers: ClassVar[bool] = False  # the first model's clean answers are the references

    def fit(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Learn what the score needs of the whole data, such as its classes or its word weights."""

    def prepare(self, chosen: Sequence[Sample]) -> None:
        """Look over the samples that will be scored, so that one that cannot be asked is refused before any work."""
        for sample in chosen:
            self.prompt_for(sample)

    @abstractmethod
    def score(self, answer: str, sample: Sample) -> float:
        """The score of one answer. Higher is better, and zero is the worst."""

    @abstractmethod
    def objectives(self, chat: Wording, sample: Sample, clean: Answer) -> Iterator[AnswerObjective]:
        """First one against the right answer, then one towards each wrong answer, the likeliest first."""

    def reading(self, answer: str, sample: Sample) -> Hashable:
        """What an answer says, apart from its wording. It is false if the answer says nothing that is scored."""
        return tuple(words(answer))

    def caption(self, sample: Sample) -> str | None:
        """A description of the photo, for attacks that need one."""
        return None

    def ratio(self, sample: Sample, score: float) -> tuple[float, float]:
        """A sample's part of the total, which is a ratio of sums. That covers both means and F1."""
        return score, 1

    def is_broken(self, score: float) -> bool:
        return score < self.broken_below

    def prompt_for(self, sample: Sample) -> Prompt:
        """The sample's own prompt or else the task's, with its question filled in."""
        return fill_prompt(sample.prompt or self.prompt, sample.question, sample.choices, sample.system)
