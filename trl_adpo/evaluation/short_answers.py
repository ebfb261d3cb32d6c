"""The rules that mark short answers: VQA's, POPE's, and ours for class names."""

import re
from collections.abc import Collection, Sequence

from ..agreement import words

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


def pope_answer(answer: str) -> str:
    """POPE's rule: `no` if the first sentence holds No, no or not, and `yes` otherwise."""
    return "no" if {"No", "no", "not"} & set(answer.split(".")[0].replace(",", "").split(" ")) else "yes"


class ClassNames:
    """Finds the classes that an answer names, as whole words, singular or plural. The longest name wins."""

    def __init__(self, names: Collection[str]) -> None:
        spellings = sorted({self.spelling(name) for name in names}, key=len, reverse=True)
        self._pattern = re.compile(rf"\b({'|'.join(map(re.escape, spellings))})(?:e?s)?\b")

    @staticmethod
    def spelling(text: str) -> str:
        return " ".join(words(text.replace("_", " ")))

    def names_only(self, answer: str, name: str) -> bool:
        return set(self._pattern.findall(self.spelling(answer))) == {self.spelling(name)}
