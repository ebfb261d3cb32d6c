"""Fixed photos on which a model is scored beside the original, with the evaluation's tasks and its aimed attack."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import mean, stdev

from accelerate import PartialState
from accelerate.utils import gather_object

from ..data import DataRow, fill_prompt, find_layout, parse_row
from ..evaluation.attacker import Attacker
from ..evaluation.examiner import Examiner
from ..evaluation.protocols import DURING_TRAINING
from ..evaluation.samples import Sample
from ..evaluation.sampling import READINGS, guess_task
from ..evaluation.tasks import MATCHING_TASKS, TASKS, SameChoice, Task
from ..evaluation.trials import ProtocolRun
from ..images import UnusableRowError
from ..models import TextMatcher
from .collator import DataCollatorForAdPO
from .config import AdPOConfig
from .rows import NumberedRows, Row, StoredRow, read_rows

_LEAST_SKILL = 20  # points over chance that the original needs, for a task to show damage
_KEPT_SHARE = 0.25  # of that skill, under which a model has collapsed
_FEWEST_TO_JUDGE, _FEWEST_TO_SEE_ONE_ANSWER = 8, 4
_OTHERS = 32  # answers to other photos, whose mean score is a photo's chance level


@dataclass(frozen=True)
class Answers:
    """A model's answers by the rows' numbers. A row whose every attack was faulty has `None`, and counts as broken."""

    clean: dict[int, str]
    attacked: dict[int, str | None]
    is_finite: bool


@dataclass(frozen=True)
class Check:
    """One model's scores. `collapse` says why it is of no use, if it is not."""

    clean: float
    attacked: float | None
    collapse: str | None = None


@dataclass(frozen=True)
class Scoring:
    """A task with each row's sample."""

    task: Task
    samples: dict[int, Sample]

    def total(self, answers: Mapping[int, str | None]) -> float:
        scores = {at: 0 if text is None else self.task.score(text, self.samples[at]) for at, text in answers.items()}
        above, below = map(sum, zip(*(self.task.ratio(self.samples[at], scores[at]) for at in scores), strict=True))
        return above / below if below else 100.0

    def skill(self, answers: dict[int, str]) -> tuple[float, float]:
        """How far answers score over those that were given to other photos, and the standard error of that."""
        others, score = list(answers.values())[:_OTHERS], self.task.score
        margins = [
            score(text, self.samples[at]) - mean(score(other, self.samples[at]) for other in others)
            for at, text in answers.items()
        ]
        return mean(margins), stdev(margins) / math.sqrt(len(margins)) if len(margins) > 1 else math.inf


class CheckSet:
    """It uses the rows' labels where the original does well on them, and else agreement with the original's answers.

    Every rank builds it together, with the model's weights whole. `stored` is read again at each use.
    """

    def __init__(self, stored: list[StoredRow] | NumberedRows, args: AdPOConfig, collator: DataCollatorForAdPO) -> None:
        self.stored, self.args, self.collator, self.vlm = stored, args, collator, collator.vlm
        kind = guess_task(list(self._parsed()))
        found: list[tuple[int, Sample, str]] = []
        for rows in self.batches(range(len(stored))):
            samples = [self._sample(row, kind) for row in rows.values()]
            with self.vlm.inference(), collator.reference.active():
                pixels, prompts = [row.pixels for row in rows.values()], [each.prompt or "" for each in samples]
                answers = self.vlm.answer(pixels, prompts, args.max_completion_length) if rows else []
            found += zip(rows, samples, answers, strict=True)
        if not (found := sorted(gather_object(found))):
            raise ValueError("None of the images that the run would be checked on can be read.")
        self.original = {at: answer for at, _, answer in found}
        self.agreement = self._fitted(
            self._task("photos"), {at: each._replace(references=(own,)) for at, each, own in found}
        )
        self.scoring = self._labelled(kind, {at: sample for at, sample, _ in found}) or self.agreement

    @property
    def can_show_a_collapse(self) -> bool:
        return len(self.original) >= _FEWEST_TO_JUDGE and self.agreement.skill(self.original)[0] >= _LEAST_SKILL

    def batches(self, numbers: Sequence[int], shared: bool = True) -> Iterator[dict[int, Row]]:
        """The usable rows of this rank's share. Every rank gets as many batches, so some may be empty."""
        args, state = self.args, PartialState()
        size = args.per_device_eval_batch_size
        if not args.is_given("per_device_eval_batch_size"):  # an attack needs the memory that training does
            size = args.per_device_train_batch_size
        rank, ranks = (state.process_index, state.num_processes) if shared else (0, 1)
        for start in range(0, len(numbers), size * ranks):
            own = numbers[start : start + size * ranks][rank::ranks]
            rows = read_rows([self.stored[at] for at in own], self.args.max_image_side)["rows"]
            yield {at: row for at, row in zip(own, self.collator.prompts.usable(rows).slots, strict=True) if row}

    def ask(self, attacked: int, known: dict[int, str] | None = None, shared: bool = True) -> Answers:
        """The answers to every photo, but for those that are `known`, and to the first `attacked` under attack.

        If `shared`, every rank must ask.
        """
        numbers, samples = list(self.original), self.scoring.samples
        examiner = Examiner(self.vlm, self.scoring.task, self.args.seed)
        attack = ProtocolRun(DURING_TRAINING, examiner, Attacker(self.vlm), self.args.epsilon)
        wanted, found = set(numbers[:attacked]), []
        for rows in self.batches(numbers[:attacked] if known else numbers, shared):
            aimed = [at for at in rows if at in wanted]
            with self.vlm.inference():
                seen = examiner.observe([samples[at] for at in rows], [row.pixels for row in rows.values()])
                clean = dict(zip(rows, seen, strict=True))
                worst = attack([samples[at] for at in aimed], [clean[at] for at in aimed])
            texts = {at: None if each.unmeasured else each.answer.text for at, each in zip(aimed, worst, strict=True)}
            found += [(at, each.answer.text, texts.get(at), each.perplexity) for at, each in clean.items()]
        found = sorted(gather_object(found) if shared else found)
        return Answers(
            known or {at: text for at, text, _, _ in found},
            {at: text for at, _, text, _ in found if at in wanted},
            all(perplexity is not None for *_, perplexity in found),
        )

    def judge(self, answers: Answers) -> Check:
        attacked = self.scoring.total(answers.attacked) if answers.attacked else None
        return Check(self.scoring.total(answers.clean), attacked, self._collapse(answers))

    def _collapse(self, answers: Answers) -> str | None:
        count = len(answers.clean)
        if not answers.is_finite:
            return "its outputs are not finite"
        before, after = (len(set(each.values())) for each in (self.original, answers.clean))
        if after == 1 and before > 2 and count >= _FEWEST_TO_SEE_ONE_ANSWER:
            return f"it gives one answer to all {count} clean photos, where the original gives {before}"
        # A model that is taught new answers leaves the original's, so the labels must agree.
        if self.can_show_a_collapse and all(self._has_lost(each, answers) for each in (self.agreement, self.scoring)):
            return f"its answers to {count} clean photos fit them hardly better than its answers to other photos do"
        return None

    def _has_lost(self, scoring: Scoring, answers: Answers) -> bool:
        skill, error = scoring.skill(answers.clean)
        return skill + error < _KEPT_SHARE * scoring.skill(self.original)[0]

    def _parsed(self) -> Iterator[DataRow]:
        for at in range(len(self.stored)):
            with suppress(UnusableRowError):  # `batches` names it
                stored = self.stored[at]
                yield parse_row(stored, find_layout(tuple(stored)))._replace(image=None, adversarial_image=None)

    def _sample(self, row: Row, kind: str) -> Sample:
        data, reading = row.data, READINGS[kind]
        (prompt,) = self.collator.prompts([row])
        if reading.needs_question and data.question and not data.prompt:  # the task's wording asks for a short answer
            prompt = fill_prompt(TASKS[kind].prompt, data.question, data.choices, data.system)
        name = str(zlib.crc32(row.pixels.numpy().data))
        return Sample(name, tuple, reading.references(data), data.question, prompt, data.choices, place=row.place)

    def _labelled(self, kind: str, samples: dict[int, Sample]) -> Scoring | None:
        if not all(sample.references for sample in samples.values()) or len({s.name for s in samples.values()}) < 2:
            return None
        scoring = self._fitted(self._task(kind), samples)
        return scoring if scoring.skill(self.original)[0] >= _LEAST_SKILL else None

    def _task(self, kind: str) -> Task:
        if isinstance(self.vlm, TextMatcher):
            return MATCHING_TASKS.get(kind, SameChoice)(self.vlm.candidates)
        return TASKS[kind]()

    def _fitted(self, task: Task, samples: dict[int, Sample]) -> Scoring:
        task.max_completion_length = self.args.max_completion_length
        task.fit(list(samples.values()))
        task.prepare(list(samples.values()))
        return Scoring(task, samples)
