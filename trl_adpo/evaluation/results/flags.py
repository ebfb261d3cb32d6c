"""Signs that a result should not be trusted. Those that are `blocking` fail a release gate whatever the score."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from statistics import mean
from typing import NamedTuple

from ...files import Json
from ..conditions import NOISE, TRANSFER, WORST
from ..samples import Sample
from ..tasks import Task

_MARGIN = 1.0  # points
_FEWEST_PHOTOS = 3
_CONSTANT_SHARE = 0.95
_NEARLY_ALL_RIGHT = 99
_MASKED_SHARE = 0.02
_SHUFFLES = 1000
_LEAST_SKILL = 0.15  # of the way from the score of shuffled answers to 100


class Flag(NamedTuple):
    kind: str
    message: str
    blocking: bool = False


def attack_flags(rows: Sequence[Json]) -> Iterator[Flag]:
    """`rows` are one model's scores on one set, clean first and then by rising epsilon."""
    noise = {row["epsilon"]: row["score"] for row in rows if row["attack"] == NOISE}
    attacked = [row for row in rows if row["epsilon"] and row["attack"] not in (NOISE, WORST)]
    for row in attacked:
        if row["faulty"]:
            yield Flag(
                "broken_gradients",
                f"{row['condition']} met a zero or NaN gradient on {row['faulty']} of {row['count']} samples. "
                "A sample with no sound attack counts as broken.",
                blocking=True,
            )
        if missed := row["missed_by_gradients"]:
            yield Flag(
                "masked_gradients",
                f"under {row['condition']}, the gradient-free Square attack broke {missed} of {row['count']} samples "
                "that stood every gradient attack. The gradients mislead, so the true score may be lower still.",
                blocking=missed > _MASKED_SHARE * row["count"],
            )
    untargeted = [row for row in attacked if not row["target"]]
    beats_noise = [row for row in untargeted if row["score"] <= noise[row["epsilon"]] - _MARGIN]
    for row in untargeted:
        # An attack that beats noise at a larger epsilon works, and the model is simply robust at this one.
        works = any(other["attack"] == row["attack"] and other["epsilon"] >= row["epsilon"] for other in beats_noise)
        if noise[row["epsilon"]] > _MARGIN and not works:
            yield Flag(
                "noise_as_strong",
                f"random noise does about as much harm as {row['condition']} ({noise[row['epsilon']]:.1f} against "
                f"{row['score']:.1f}). Check that more steps or a larger epsilon lower the score.",
            )
    for attack in dict.fromkeys(row["attack"] for row in untargeted):
        for weaker, stronger in pairwise([rows[0], *(row for row in untargeted if row["attack"] == attack)]):
            if stronger["score"] > weaker["score"] + _MARGIN:
                yield Flag(
                    "rises_with_epsilon",
                    f"the score rises from {weaker['score']:.1f} at {weaker['condition']} to {stronger['score']:.1f} "
                    f"at {stronger['condition']}, so the attack is not finding the worst case.",
                )
    for row in rows:
        if row["attack"] == TRANSFER and 2 * row["unchanged"] > row["count"]:
            yield Flag(
                "clean_copies",
                f"in {row['condition']}, {row['unchanged']} of {row['count']} pictures equal the clean photo.",
                blocking=True,
            )
    if rows[0]["unfinished_thoughts"]:
        yield Flag(
            "unfinished_thoughts",
            f"it was still thinking on {rows[0]['unfinished_thoughts']} of {rows[0]['count']} clean samples, which "
            "count as wrong. Raise `max_thinking_length`.",
        )


def answer_flags(task: Task, clean: Sequence[tuple[Sample, Json]]) -> Iterator[Flag]:
    """Signs in the clean answers that the model is not doing the task."""
    readings = count_readings(task, clean)
    score = mean(record["score"] for _, record in clean)
    if task.answer_kind and not any(readings):
        yield Flag(
            "no_class_named",
            f"no clean answer names any {task.answer_kind}; the first is {clean[0][1]['answer']!r:.80}. "
            "Check the labels, the prompt and `max_completion_length`.",
            blocking=True,
        )
        return
    if len({sample.name for sample, _ in clean}) < _FEWEST_PHOTOS:
        return
    commonest = max(readings.values())
    # One answer is no fault where it is the right one, as in a small sample of yes/no questions.
    is_right = task.is_share and not task.uses_first_answers and score >= _NEARLY_ALL_RIGHT
    if commonest >= _CONSTANT_SHARE * len(clean) and not is_right:
        yield Flag(
            "constant_answer",
            f"it gives one answer to {commonest} of {len(clean)} clean samples. "
            "A model that ignores the picture only looks robust.",
            blocking=True,
        )
    elif score - (blind := _shuffled_score(task, clean)) < min(_LEAST_SKILL * (100 - blind), blind):
        yield Flag(
            "no_better_than_chance",
            f"its clean answers average {score:.1f}, and {blind:.1f} when they are given to other photos. "
            "A model that ignores the picture only looks robust.",
            blocking=True,
        )


def count_readings(task: Task, clean: Sequence[tuple[Sample, Json]]) -> Counter[object]:
    return Counter(task.reading(record["answer"], sample) for sample, record in clean)


def _shuffled_score(task: Task, clean: Sequence[tuple[Sample, Json]]) -> float:
    """What these answers score when each is paired with a sample at random, as in Cohen's kappa."""
    chance = random.Random(0)
    pairs = zip(chance.choices(clean, k=_SHUFFLES), chance.choices(clean, k=_SHUFFLES), strict=True)
    return mean(task.score(record["answer"], sample) for (sample, _), (_, record) in pairs)


def model_flags(models: Sequence[Json]) -> Iterator[tuple[str, Flag]]:
    for model in models:
        if model["cut_gradient"]:
            yield model["label"], Flag("cut_gradient", f"{model['cut_gradient']}.", blocking=True)
    for first, second in combinations(models, 2):
        if first["weights_sha256"] == second["weights_sha256"]:
            yield second["label"], Flag("same_weights", f"its weights are exactly those of {first['label']}.")
