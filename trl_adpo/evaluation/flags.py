"""Signs that a result should not be trusted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

BLOCKING = ("broken_gradients", "constant_answer")  # these fail a release gate whatever the score
_MARGIN = 1.0  # points
_FEWEST_PHOTOS = 3
_CONSTANT_SHARE = 0.95


def find_flags(
    model: str, rows: Sequence[dict[str, Any]], clean_answers: Counter[int], photos: int
) -> list[dict[str, str]]:
    """`rows` are one model's scores, clean first and then by rising epsilon."""
    return [
        {"kind": kind, "model": model, "message": f"{model}: {message}"}
        for kind, message in (*_attack_flags(rows), *_collapse_flags(clean_answers, photos))
    ]


def _attack_flags(rows: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    noise = {row["epsilon"]: row["score"] for row in rows if row["attack"] == "noise"}
    attacked = [row for row in rows if row["epsilon"] and row["attack"] != "noise"]
    beats_noise = [row for row in attacked if row["score"] <= noise[row["epsilon"]] - _MARGIN]
    for row in attacked:
        if row["faulty"]:
            yield (
                "broken_gradients",
                f"{row['condition']} met a zero or NaN gradient on {row['faulty']} of {row['count']} samples. "
                "A sample with no sound attack counts as broken.",
            )
        # An attack that beats noise at a larger epsilon works, and the model is simply robust at this one.
        works = any(other["attack"] == row["attack"] and other["epsilon"] >= row["epsilon"] for other in beats_noise)
        if noise[row["epsilon"]] > _MARGIN and not works:
            yield (
                "noise_as_strong",
                f"random noise does about as much harm as {row['condition']} ({noise[row['epsilon']]:.1f} against "
                f"{row['score']:.1f}). Check that more steps or a larger epsilon lower the score.",
            )
    for attack in dict.fromkeys(row["attack"] for row in attacked):
        for weaker, stronger in pairwise([rows[0], *(row for row in attacked if row["attack"] == attack)]):
            if stronger["score"] > weaker["score"] + _MARGIN:
                yield (
                    "rises_with_epsilon",
                    f"the score rises from {weaker['score']:.1f} at {weaker['condition']} to {stronger['score']:.1f} "
                    f"at {stronger['condition']}, so the attack is not finding the worst case.",
                )


def _collapse_flags(answers: Counter[int], photos: int) -> Iterator[tuple[str, str]]:
    commonest = max(answers.values(), default=0)
    if commonest and photos >= _FEWEST_PHOTOS and commonest >= _CONSTANT_SHARE * answers.total():
        yield (
            "constant_answer",
            f"it gives one answer to {commonest} of {answers.total()} clean samples. "
            "A model that ignores the picture only looks robust.",
        )
