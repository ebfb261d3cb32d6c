"""Naming a photo's class in an open answer."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from ...data.class_names import synonyms
from ...models.chat import Wording
from ..samples import Sample
from .decisions import decision_objectives, label_decisions
from .names import NameFinder
from .task import OPEN_PROMPT, Answer, AnswerObjective, Task

# English endings in the singular and the plural. A form that is no word does no harm, since no answer holds it.
_ENDINGS = [
    tuple(pair.split(":"))
    for pair in """:s s:ses x:xes z:zes ch:ches sh:shes o:oes y:ies f:ves fe:ves us:i um:a a:ae is:es man:men mouse:mice
    louse:lice goose:geese foot:feet tooth:teeth person:people child:children ox:oxen""".split()  # noqa: SIM905
]


def _other_numbers(name: str) -> set[str]:
    """A name's plurals, or its singular if it is one."""
    forms = {name.removesuffix(one) + many for one, many in _ENDINGS if name.endswith(one)}
    return forms | {name.removesuffix(many) + one for one, many in _ENDINGS if name.endswith(many) and name != many}


def _label(sample: Sample) -> str:
    return ", ".join(sample.references)


class Classes(Task):
    name = "classes"
    metric = "Accuracy"
    rule = "The share of answers that name the right class and no other, by any of its synonyms, singular or plural."
    prompt = OPEN_PROMPT
    max_completion_length = 32
    answer_kind = "class"

    def fit(self, samples: Sequence[Sample]) -> None:
        given, inflected = {}, {}
        for label in dict.fromkeys(map(_label, samples)):
            names = synonyms(label)
            given[label], inflected[label] = names, [form for name in names for form in _other_numbers(name.lower())]
        self._finder = NameFinder(given, inflected)
        self._names = {label: {*given[label], *inflected[label]} for label in given}

    def score(self, answer: str, sample: Sample) -> float:
        mentions = self._finder.mentions(answer)
        return 100.0 * (bool(mentions) and all(_label(sample) in labels for labels in mentions))

    def reading(self, answer: str, sample: Sample) -> Hashable:
        return frozenset().union(*self._finder.mentions(answer))

    def objectives(self, chat: Wording, sample: Sample, clean: Answer) -> Iterator[AnswerObjective]:
        decide = partial(label_decisions, chat, self._names, _label(sample), lambda text: self.score(text, sample) > 0)
        return decision_objectives(decide, clean)
