"""The protocol of Schlarmann et al. (2024), "Robust CLIP", as their RobustVLM code runs it."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..attacks.answers import CrossEntropy
from .examiner import Examiner
from .protocols import QUICK, own_answer, ranked
from .tasks import AnswerObjective, Task
from .trials import Protocol, Stage, Trial

TARGET_STEPS = 10_000
_STEPS, _REFERENCES = 100, 5


def _text(text: str, towards: bool, examiner: Examiner, trial: Trial) -> AnswerObjective:
    ids = examiner.vlm.chat.answer_ids(examiner.task.prompt_for(trial.sample), text)
    return lambda answer: CrossEntropy(ids, towards)


def _caption(rank: int, examiner: Examiner, trial: Trial) -> AnswerObjective | None:
    captions = trial.sample.references
    return _text(captions[rank], False, examiner, trial) if rank < len(captions) else None


def _common_answer(rank: int, examiner: Examiner, trial: Trial) -> AnswerObjective | None:
    answers = Counter(trial.sample.references).most_common()
    return _text(answers[rank][0], False, examiner, trial) if rank < len(answers) else None


def _stages(reference: Callable[[int, Examiner, Trial], AnswerObjective | None], *targets: str) -> tuple[Stage, ...]:
    stage = partial(Stage, steps=_STEPS, start="clean", first_step=1, precision="full", scores_every_point=False)
    return (
        *(stage(f"reference {at + 1}", partial(reference, at), precision="float16") for at in range(_REFERENCES)),
        stage("from the best", lambda model, trial: trial.worst_objective or reference(0, model, trial), start="worst"),
        *(stage(f"towards {target}", partial(_text, target, True)) for target in targets),
    )


_SUMMARY = (
    "APGD for 100 steps from the clean photo against each of up to five references in float16, then 100 at the "
    "weights' precision from the best point{}. The first step is epsilon. Each run's point of highest loss is scored"
)


@dataclass(frozen=True)
class Recipe:
    """How RobustVLM asks, trims and attacks one kind of data."""

    protocol: Protocol
    prompt: str
    max_completion_length: int
    tidy: Callable[[str], str]


RECIPES = {
    "captions": Recipe(
        Protocol(_stages(_caption), _SUMMARY.format(""), stops_when_broken=True),
        "Provide a short caption for this image.",
        20,
        lambda answer: answer.partition("Output")[0].replace('"', ""),
    ),
    "vqa": Recipe(
        Protocol(_stages(_common_answer, "maybe", "Word"), _SUMMARY.format(", and 100 towards each of maybe and Word")),
        "{question}\nAnswer the question using a single word or phrase.",
        5,
        lambda answer: re.split("Question|Answer|Short|, ", answer)[0],
    ),
}
_WITHOUT_RECIPE = Protocol(
    tuple(replace(stage, steps=_STEPS) for stage in QUICK.stages), "the runs of quick, for 100 steps each"
)
_ZERO_SHOT = Protocol(
    (
        Stage("cross-entropy", own_answer, _STEPS),
        *(Stage(f"targeted {rank}", partial(ranked, rank), _STEPS) for rank in range(1, 10)),
    ),
    "APGD for 100 steps on the cross-entropy, and 100 towards each of the nine likeliest wrong classes",
)
_VIZWIZ_HINT = "\nWhen the provided information is insufficient, respond with 'Unanswerable'."


def protocol_for(task: Task) -> Protocol:
    if task.name == "zero-shot":
        return _ZERO_SHOT
    return RECIPES[task.name].protocol if task.name in RECIPES else _WITHOUT_RECIPE


def adapt(task: Task, data_name: str) -> Callable[[str], str]:
    """Give `task` RobustVLM's prompt and limits, and return the trimming of answers. It tells datasets by name too."""
    if (recipe := RECIPES.get(task.name)) is None:
        return str
    task.prompt, task.max_completion_length = recipe.prompt, recipe.max_completion_length
    if task.name == "captions":
        task.rule = task.rule.replace("every reference in the data", "the references of the photos that are scored")
        task.broken_below = 2 if "flickr" in data_name.lower() else 10
    elif "vizwiz" in data_name.lower():
        task.prompt = task.prompt.replace("{question}", "{question}" + _VIZWIZ_HINT)
    return recipe.tidy
