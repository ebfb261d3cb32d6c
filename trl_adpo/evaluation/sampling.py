"""From a source's rows to a task and its samples."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from statistics import mean
from typing import NamedTuple

from datasets import Dataset

from ..agreement import words
from ..attacks import seed_for
from ..data import PLACE, DataOptions, DataRow, Source, locate, open_source, parse_row, require_mostly_usable, spread
from ..data.class_names import are_ids, require_names
from ..data.columns import FOLDER
from ..data.decoder import describe_place
from ..data.text_files import without_collection
from ..images import UnusableRowError
from ..models.chat import text_of
from .samples import Sample
from .shortlist import BACKGROUND, photo_names, shortlist

UNUSED_PROMPT = "Every row of the data brings its own `prompt`, so the `prompt` setting would not be used."
_LOOKED_AT = 1000
_CAPTION_WORDS = 4  # answers that average this many words are sentences
_ASKING = ("image", "prompt", "question", "system", "hint", "messages")
_ANSWERING = ("answers", "completion", "chosen", "label")


class _Parsed(NamedTuple):
    number: int
    place: str
    row: DataRow | None  # an embedded photo is dropped from it, and read again when it is needed
    problem: str | None


def _answers(row: DataRow) -> tuple[str, ...]:
    return row.answers or ((row.chosen,) if row.chosen else ())


def _yes_or_no(row: DataRow) -> tuple[str, ...]:
    answers = _answers(row)
    said = max(answers, key=answers.count, default="").lower().rstrip(".!")
    return (said,) if said in ("yes", "no") else ()


@dataclass(frozen=True)
class _Reading:
    """What a task takes from a row."""

    references: Callable[[DataRow], tuple[str, ...]]
    needs: str
    roles: tuple[str, ...]  # where its references may come from, the first that the data has
    needs_question: bool = False


READINGS = {
    "captions": _Reading(lambda row: row.captions or _answers(row), "captions", ("captions", *_ANSWERING)),
    "vqa": _Reading(_answers, "a question and answers", _ANSWERING, True),
    "pope": _Reading(_yes_or_no, "a question and a yes or no", _ANSWERING, True),
    "choices": _Reading(lambda row: row.answers if row.choices else (), "choices and an answer", _ANSWERING, True),
    "classes": _Reading(lambda row: () if row.label in (None, "") else (str(row.label),), "a label", ("label",)),
    "photos": _Reading(lambda row: (), "", ()),
}


def _offers(row: DataRow) -> str | None:
    """What was written as a label comes before a preferred answer."""
    if row.answers:
        return "choices" if row.choices else "answers"
    if row.captions or row.label is not None:
        return "captions" if row.captions else "classes"
    return "answers" if row.chosen and (row.prompt or row.question) else None


def guess_task(rows: Sequence[DataRow]) -> str:
    """That of most rows."""
    kinds = Counter(filter(None, map(_offers, rows)))
    if (task := max(kinds, key=kinds.__getitem__, default="photos")) != "answers":
        return task
    answered = [row for row in rows if _answers(row)]
    if all(_yes_or_no(row) and not row.has_answer_list for row in answered):
        return "pope"
    # lmms-eval stores captions as the answers to one fixed question.
    sample = answered[:: len(answered) // _LOOKED_AT + 1]
    are_sentences = mean(len(words(answer)) for row in sample for answer in _answers(row)) >= _CAPTION_WORDS
    is_fixed = len({row.question for row in sample}) == 1 and not any(row.prompt and row.answers for row in sample)
    repeats = any(2 * len(set(row.answers)) <= len(row.answers) for row in sample if row.answers)  # as VQA's do
    return "captions" if are_sentences and is_fixed and not repeats else "vqa"


@without_collection()
def read_samples(
    data: str | Dataset,
    task: str | None = None,
    options: DataOptions | None = None,
    scored: bool = True,
    limit: int | None = None,
    seed: int = 0,
) -> tuple[str, list[Sample], Source]:
    """The task, guessed from the data unless given, and the samples. Unless `scored`, rows need no references.

    With a `limit`, long data gives only the samples that `choose` would pick and a background of others.
    """
    source = open_source(data, options or DataOptions(streaming=False, folders_are_classes=task == "classes"))
    names = photo_names(source)
    parsed = list(_parsed(source, shortlist(source, names, limit, seed) if limit and len(names) > BACKGROUND else None))
    rows = [each.row for each in parsed if each.row]
    kind = task or guess_task(rows)
    if scored and kind == "classes":
        require_names({row.label for row in rows} - {None})
    reading = READINGS[kind]
    used = [role for role in reading.roles if role in source.layout and (scored or kind == "captions")]
    extras = ["choices"] if kind in ("choices", "photos") else ["label"] if "completion" in used else []
    source.announce([*_ASKING, *used[:1], *extras], f"task `{kind}`" if scored else "to attack")
    samples = _samples(source, parsed, names, kind, scored)
    require_mostly_usable((samples[index] for index in spread(len(samples))), Sample.picture, source.name)
    if scored and kind == "photos" and task is None:
        _require_no_labels(source)
    return kind, samples, source


def _require_no_labels(source: Source) -> None:
    if roles := [role for role in ("captions", "answers", "label") if role in source.layout]:
        (column,) = source.layout.roles[roles[0]]
        raise ValueError(
            f"{source.name}: no row has a usable `{column}`. To score without labels, say `--task photos`."
        )
    if columns := source.layout.possible_labels:
        raise ValueError(
            f"{source.name}: `{columns[0]}` may be the label. Say `--columns label={columns[0]}`, or `--task photos` "
            "to score without labels."
        )
    if FOLDER in source.layout.others and (folders := set(source.dataset[FOLDER][:]) - {None}) and are_ids(folders):
        raise ValueError(
            f"{source.name} has class folders such as {min(folders)}. Give a file of their names in `class_names`, "
            "or say `--task photos` to score without labels."
        )


def _parsed(source: Source, indices: Sequence[int] | None) -> Iterator[_Parsed]:
    layout, names = source.layout, source.label_names
    (label,) = layout.roles.get("label", [""])
    rows = source.rows({PLACE, *layout.roles} - {"adversarial_image"}, indices)
    for index, stored in zip(indices or count(), rows, strict=False):
        place = describe_place(source.name, stored.get(PLACE, index + 1))
        if names and isinstance(number := stored[label], int):
            stored[label] = names[number] if number >= 0 else None
        try:
            row = parse_row(stored, layout)
            yield _Parsed(index, place, row if isinstance(row.image, str) else row._replace(image=None), None)
        except UnusableRowError as error:
            yield _Parsed(index, place, None, str(error))


def _samples(source: Source, parsed: list[_Parsed], names: list[str | None], kind: str, scored: bool) -> list[Sample]:
    """A photo's rows of captions become one sample."""
    reading, samples = READINGS[kind], []
    captioned: dict[Hashable, int] = {}
    for index, place, row, problem in parsed:
        references = reading.references(row) if row else ()
        is_asked = row and (row.question or row.prompt or not reading.needs_question)
        if not (row and is_asked and (references or not (scored and reading.needs))):
            problem = problem or f"the task `{kind}` needs {reading.needs}"
            samples.append(Sample(place.removeprefix(f"{source.name}, "), tuple, place=place, problem=problem))
            continue
        name = str(names[index])
        prompt = text_of(row.prompt) if isinstance(row.prompt, list) and len(row.prompt) == 1 else row.prompt
        if row.question and not prompt and not reading.needs_question:
            prompt = "{question}"  # such a task has no wording of its own for one
        at = (
            captioned.setdefault((name, row.question, repr(prompt)), len(samples))
            if kind == "captions"
            else len(samples)
        )
        if at < len(samples):
            samples[at] = samples[at]._replace(references=samples[at].references + references)
        else:
            stored = partial(locate, row.image, source.root) if row.image else partial(_stored_image, source, index)
            samples.append(Sample(name, stored, references, row.question, prompt, row.choices, row.system, place))
    return samples


def _stored_image(source: Source, index: int) -> object:
    return locate(parse_row(source.dataset[index], source.layout).image, source.root)


def with_prompts(samples: Sequence[Sample], prompts: str | Sequence[str] | None, seed: int) -> list[Sample]:
    """Give the user's prompt, or a fixed draw from several, to each sample that brings none."""
    if not prompts:
        return list(samples)
    prompts = [prompts] if isinstance(prompts, str) else prompts
    is_needed = any(sample.question and not sample.prompt for sample in samples)
    if is_needed and not all("{question}" in prompt for prompt in prompts):
        raise ValueError("The data asks questions, so `prompt` must hold {question}.")
    return [
        sample._replace(prompt=prompts[seed_for(sample.name, sample.question, seed, "prompt") % len(prompts)])
        if sample.prompt in (None, "{question}") and not sample.problem
        else sample
        for sample in samples
    ]
