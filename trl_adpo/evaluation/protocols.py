"""White-box protocols: rounds of APGD on the answer's loss, of which each sample's worst result counts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from ..attacks import Attack
from ..attacks.budget import Start
from .samples import Sample
from .subject import Outcome, Subject


@dataclass(frozen=True)
class Round:
    """Attacks the model's own clean answer, unless another is named."""

    reference: int | None = None
    target: str | None = None
    from_best: bool = False
    half: bool = False


@dataclass(frozen=True)
class Protocol:
    steps: int
    rounds: tuple[Round, ...]
    vqa_rounds: tuple[Round, ...]
    start: Start
    summary: str


PROTOCOLS = {
    "quick": Protocol(
        20, (Round(),), (), "uniform", "one APGD-{steps} run from a random start against the model's own clean answer"
    ),
    "robustvlm": Protocol(
        100,
        (*(Round(reference=index, half=True) for index in range(5)), Round(from_best=True)),
        (Round(target="maybe"), Round(target="Word")),
        "clean",
        "APGD-{steps} against each of up to five references in half precision where the device has it, then at the "
        "weights' precision from the best point; for VQA also towards the targets maybe and Word",
    ),
}


@dataclass
class _Trial:
    """One sample's progress through the rounds."""

    sample: Sample
    clean: Outcome
    best: Outcome | None = None  # the attacked picture with the lowest score
    best_answer: list[int] | None = None  # the answer that was attacked to get it
    faults: list[bool] = field(default_factory=list)

    def record(self, seen: Outcome, answer: list[int], faulty: bool) -> None:
        self.faults.append(faulty)
        if self.best is None or seen.score < self.best.score:
            self.best, self.best_answer = seen, answer

    @property
    def worst(self) -> Outcome:
        seen = self.best if self.best and self.best.score <= self.clean.score else self.clean
        return replace(seen, faulty=any(self.faults), unmeasured=bool(self.faults) and all(self.faults))


def run_protocol(
    name: str, subject: Subject, samples: Sequence[Sample], clean: Sequence[Outcome], epsilon: float
) -> list[Outcome]:
    protocol, task, config = PROTOCOLS[name], subject.task, subject.config
    trials = [_Trial(*pair) for pair in zip(samples, clean, strict=True)]
    for number, stage in enumerate(protocol.rounds + (protocol.vqa_rounds if task.name == "vqa" else ())):
        standing = [trial for trial in trials if not task.is_broken(trial.worst.score)]
        attacked = [(trial, ids) for trial in standing if (ids := _answer_to_attack(subject, trial, stage))]
        if not attacked:
            continue
        batch = [trial.sample for trial, _ in attacked]
        best_points = [(trial.best or trial.clean).picture for trial, _ in attacked]
        kind = "target" if stage.target else "output"
        found = subject.attacker.run(
            Attack(kind, config.steps or protocol.steps, epsilon, "apgd", target=stage.target),
            [trial.clean.picture for trial, _ in attacked],
            epsilon,
            [sample.seed(config.seed, number) for sample in batch],
            subject.prompts(batch),
            answers=[ids for _, ids in attacked],
            half=stage.half or (config.half_precision and name == "quick"),
            start=best_points if stage.from_best else protocol.start,
            # Only a score of zero cannot get worse, so only that ends a search early.
            is_broken=partial(_scores_zero, subject, batch) if task.broken_below is None else None,
        )
        outcomes = subject.observe(batch, found.pictures)
        for (trial, ids), seen, faulty in zip(attacked, outcomes, found.faulty.tolist(), strict=True):
            trial.record(seen, ids, faulty)
    return [trial.worst for trial in trials]


def _answer_to_attack(subject: Subject, trial: _Trial, stage: Round) -> list[int] | None:
    references = subject.task.attacked_references(trial.sample)
    if stage.from_best:
        return trial.best_answer
    if stage.reference is None or (stage.reference == 0 and not references):
        return trial.clean.ids
    if stage.reference >= len(references):
        return None
    return subject.vlm.chat.answer_ids(subject.task.prompt_for(trial.sample), references[stage.reference])


def _scores_zero(subject: Subject, samples: list[Sample], pictures: list[Tensor], rows: list[int]) -> list[bool]:
    return [seen.score == 0 for seen in subject.observe([samples[row] for row in rows], pictures)]
