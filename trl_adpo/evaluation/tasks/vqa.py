"""Open questions with short answers, marked by VQA's official rules."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache, partial

from ...models.chat import Wording
from ..samples import Sample
from .decisions import Decision, decision_objectives
from .task import Answer, AnswerObjective, Task

_CANDIDATES = 32  # the likeliest tokens at each place, which are sorted into right and wrong
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBERS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_ENDINGS = {
    "'t": "ain aren can couldn didn doesn don hadn hasn haven isn mightn mustn needn "
    "oughtn shan shouldn wasn weren won wouldn",
    "'ve": "could might must not should they we what where who would you",
    "'t've": "couldn hadn mightn shouldn wouldn",
    "'d": "he how it someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'s": "he how somebody someone that there what when where who why",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'re": "there they what why you",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}
# The official rules restore one missing apostrophe in these words, and for one word drop it instead.
_CONTRACTIONS = {
    word[:at] + word[at + 1 :]: word
    for word in (stem + ending for ending, stems in _ENDINGS.items() for stem in stems.split())
    for at, character in enumerate(word)
    if character == "'"
} | {"somebody'd": "somebodyd"}


@lru_cache(2**14)
def normalize_vqa(text: str) -> str:
    text = original = text.replace("\n", " ").replace("\t", " ").strip()
    has_thousands = re.search(r"\d,\d", original)
    for mark in _MARKS:
        beside_a_space = f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if beside_a_space or has_thousands else " ")
    kept = (_NUMBERS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).lower().split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in kept if word not in ("a", "an", "the"))


def vqa_accuracy(answer: str, references: Sequence[str]) -> float:
    """From 0 to 100: min(matches / 3, 1), averaged over each way of leaving one person's answer out."""
    said = normalize_vqa(answer)
    matches = [normalize_vqa(reference) == said for reference in references]
    if len(matches) < 4:  # too few for the rule to give full marks
        return 100.0 * any(matches)
    return 100 * sum(min((sum(matches) - left_out) / 3, 1) for left_out in matches) / len(matches)


class VQA(Task):
    name = "vqa"
    metric = "VQA accuracy"
    rule = "The official VQA accuracy: min(matches / 3, 1) after normalisation, leaving out each answer in turn."
    prompt = "{question}\nAnswer the question using a single word or phrase."
    max_completion_length = 12

    def score(self, answer: str, sample: Sample) -> float:
        return vqa_accuracy(answer, sample.references)

    def reading(self, answer: str, sample: Sample) -> Hashable:
        return normalize_vqa(answer)

    def objectives(self, chat: Wording, sample: Sample, clean: Answer) -> Iterator[AnswerObjective]:
        return decision_objectives(partial(self._decisions, chat, sample), clean)

    def _decisions(self, chat: Wording, sample: Sample, answer: Answer) -> list[Decision]:
        """A token is right if the answer can still end as one that scores as much. An article or a capital can."""
        as_good = {text for text in sample.references if self.score(text, sample) >= answer.score}
        goals = {normalize_vqa(text) for text in as_good}
        spelt = {token for text in as_good for word in text.split() for path in chat.spellings(word) for token in path}
        ids, decisions = answer.ids[answer.start :], []
        likeliest = answer.logits.topk(min(_CANDIDATES, answer.logits.shape[1])).indices.tolist()
        for position, candidates in enumerate(likeliest):
            right, wrong = {ids[position]}, defaultdict[Hashable, set[int]](set)
            for token in sorted({*candidates, *spelt}):
                text = normalize_vqa(chat.decode([*ids[:position], token]))
                if text in goals or (token not in chat.stop_ids and any(goal.startswith(text) for goal in goals)):
                    right.add(token)
                else:
                    wrong[text].add(token)
            decisions.append(Decision(position, right, wrong))
        return decisions
