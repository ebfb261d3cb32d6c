"""White-box protocols: rounds of APGD on the answer's loss, of which each sample's worst result counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..attacks import Attack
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
    random_start: bool
    summary: str


PROTOCOLS = {
    "quick": Protocol(
        20, (Round(),), (), True, "one APGD-{steps} run from a random start against the model's own clean answer"
    ),
    "robustvlm": Protocol(
        100,
        (*(Round(reference=index, half=True) for index in range(5)), Round(from_best=True)),
        (Round(target="maybe"), Round(target="Word")),
        False,
        "APGD-{steps} against each of up to five references in half precision where the device has it, then at the "
        "weights' precision from the best point; for VQA also towards the targets maybe and Word",
    ),
}


def run_protocol(
    name: str, subject: Subject, samples: Sequence[Sample], clean: Sequence[Outcome], epsilon: float
) -> list[Outcome]:
    protocol, task, config = PROTOCOLS[name], subject.task, subject.config
    prompts = subject.prompts(samples)
    best: dict[int, tuple[Outcome, list[int]]] = {}  # each sample's lowest score, and the answer that was attacked
    faults: dict[int, list[bool]] = {row: [] for row in range(len(samples))}

    def answer_to_attack(row: int, stage: Round) -> list[int] | None:
        references = task.attacked_references(samples[row])
        if stage.from_best:
            return best[row][1]
        if stage.reference is None or (stage.reference == 0 and not references):
            return clean[row].ids
        if stage.reference >= len(references):
            return None
        return subject.vlm.chat.answer_ids(prompts[row], references[stage.reference])

    for number, stage in enumerate(protocol.rounds + (protocol.vqa_rounds if task.name == "vqa" else ())):
        standing = [
            row for row in faults if not task.is_broken(min(clean[row].score, best.get(row, (clean[row],))[0].score))
        ]
        answers = {row: ids for row in standing if (ids := answer_to_attack(row, stage)) is not None}
        if not answers:
            continue
        batch = [samples[row] for row in answers]

        def is_broken(pictures: list[Tensor], rows: list[int], batch: list[Sample] = batch) -> list[bool]:
            return [seen.score == 0 for seen in subject.observe([batch[row] for row in rows], pictures)]

        attack = Attack(
            "target" if stage.target else "output",
            config.steps or protocol.steps,
            epsilon or None,
            "apgd",
            target=stage.target,
        )
        found = subject.attacker.run(
            attack,
            [clean[row].picture for row in answers],
            epsilon,
            [sample.seed(config.seed, number) for sample in batch],
            [prompts[row] for row in answers],
            answers=list(answers.values()),
            half=stage.half or (config.half_precision and name == "quick"),
            start=[best[row][0].picture for row in answers]
            if stage.from_best
            else "uniform"
            if protocol.random_start
            else "clean",
            # Only a score of zero cannot get worse, so only that ends a search early.
            is_broken=is_broken if task.broken_below is None else None,
        )
        for row, seen, faulty in zip(
            answers, subject.observe(batch, found.pictures), found.faulty.tolist(), strict=True
        ):
            faults[row].append(faulty)
            if row not in best or seen.score < best[row][0].score:
                best[row] = seen, answers[row]

    worst = [
        best[row][0] if row in best and best[row][0].score <= seen.score else seen for row, seen in enumerate(clean)
    ]
    return [
        replace(seen, faulty=any(faults[row]), unmeasured=any(faults[row]) and all(faults[row]))
        for row, seen in enumerate(worst)
    ]
