"""Attacks on short answers, aimed at the tokens where the answer is decided and at none of its filler."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from ...attacks.answers import AnyFork, Fork
from ...models.chat import Wording
from .task import Answer, AnswerObjective

_ANY_RIVAL, _ANYTHING_ELSE = object(), object()


@dataclass(frozen=True)
class Decision:
    """At one token of an answer: the tokens that lead to a right answer, and those that lead to each wrong one."""

    position: int  # counted from the answer's start
    right: set[int]
    wrong: Mapping[Hashable, set[int]]

    def rivals(self, aim: Hashable) -> set[int]:
        named = set().union(*self.wrong.values()) if aim is _ANY_RIVAL else self.wrong.get(aim, set())
        return named - self.right


def decision_objectives(decide: Callable[[Answer], list[Decision]], clean: Answer) -> Iterator[AnswerObjective]:
    """Any wrong answer over the right one, and then each on its own, by how near the clean photo is to it."""
    yield partial(_loss, decide, _ANY_RIVAL)
    margins: dict[Hashable, float] = defaultdict(lambda: -torch.inf)
    for decision in decide(clean):
        logits = clean.logits[decision.position].numpy().copy()
        logits -= logits[list(decision.right)].max()
        for aim in decision.wrong:
            if rivals := decision.rivals(aim):
                margins[aim] = max(margins[aim], logits[list(rivals)].max())
        # A model can also go wrong with a word that no answer in the data has.
        logits[list(decision.right | decision.rivals(_ANY_RIVAL))] = -torch.inf
        margins[_ANYTHING_ELSE] = max(margins[_ANYTHING_ELSE], logits.max())
    if len(margins) == 2:  # the first objective was aimed at the only named rival already
        margins = {_ANYTHING_ELSE: 0}
    for aim in sorted(margins, key=lambda aim: -margins[aim]):
        yield partial(_loss, decide, aim)


def _loss(decide: Callable[[Answer], list[Decision]], aim: Hashable, answer: Answer) -> AnyFork | None:
    decisions = decide(answer)
    forks = [
        Fork(answer.start + each.position, each.right, rivals) for each in decisions if (rivals := each.rivals(aim))
    ]
    forks = forks or [Fork(answer.start + each.position, each.right) for each in decisions]
    return AnyFork(answer.ids, forks) if forks else None


def label_decisions(
    chat: Wording,
    names: Mapping[str, Collection[str]],
    label: str,
    is_right: Callable[[str], bool],
    answer: Answer,
) -> list[Decision]:
    """Where an answer names `label`, out of a closed set in which each label has several `names`."""
    ids = answer.ids[answer.start :]

    def right(start: int, end: int) -> bool:
        return is_right(chat.decode(ids[start:end]))

    # One more token shows that "car" was not the start of "carpet".
    end = next((end for end in range(1, len(ids) + 1) if right(0, end) and right(0, end + 1)), None)
    if end is None:
        return []
    start = max(start for start in range(end) if right(start, end))
    paths = [(each, path) for each, texts in names.items() for text in texts for path in chat.spellings(text)]
    decisions = []
    for position in range(start, len(ids)):
        # Names that share their first tokens, as "tiger shark" and "tiger cat" do, part later.
        following: dict[Hashable, set[int]] = defaultdict(set)
        for each, path in paths:
            following[each].add(path[0])
        decision = Decision(position, following.pop(label, set()) | {ids[position]}, following)
        if position == start or decision.rivals(_ANY_RIVAL):
            decisions.append(decision)
        if not (paths := [(each, path[1:]) for each, path in paths if path[0] == ids[position] and len(path) > 1]):
            break
    return decisions
