"""Running a protocol: one search after another on the samples that still stand, keeping each one's worst result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from ..attacks import Attack, AttackResult
from ..attacks.budget import Start
from ..models.devices import half_precision
from .aiming import Aim, AimedObjective
from .attacker import Attacker
from .examiner import Examiner, Outcome
from .samples import Sample
from .tasks import AnswerObjective
from .tasks.task import SETTLED_BELOW

_QUERIES_A_STEP = 10  # when `steps` replaces the runs' lengths, since a query finds far less than a gradient


@dataclass
class Trial:
    """One sample's progress through a protocol."""

    sample: Sample
    clean: Outcome
    objectives: list[AnswerObjective]  # the task's
    worst: Outcome
    worst_objective: AnswerObjective | None = None
    last_picture: Tensor | None = None
    faults: list[bool] = field(default_factory=list)
    reached: dict[str, float] = field(default_factory=dict)  # the highest value of each run's objective

    @property
    def result(self) -> Outcome:
        return replace(self.worst, faulty=any(self.faults), unmeasured=bool(self.faults) and all(self.faults))


@dataclass(frozen=True)
class Stage:
    """One run of a protocol. `aim` gives a sample's objective, or `None` to leave that sample out."""

    name: str
    aim: Callable[[Examiner, Trial], AnswerObjective | None] | None  # None attacks the encoder's features
    steps: int
    search: Literal["apgd", "square"] = "apgd"
    start: Start | Literal["worst", "last"] = "uniform"
    first_step: float = 2  # in epsilons
    precision: Literal["chosen", "float16", "full"] = "chosen"
    scores_every_point: bool = True


@dataclass(frozen=True)
class Protocol:
    """`stops_when_broken` leaves a sample at the task's own line for broken, and not only near zero."""

    stages: tuple[Stage, ...]
    summary: str
    stops_when_broken: bool = False


@dataclass(frozen=True)
class ProtocolRun:
    """A protocol against one model at one epsilon. `steps` replaces the length of each stage."""

    protocol: Protocol
    examiner: Examiner
    attacker: Attacker
    epsilon: float
    steps: int | None = None
    half: bool = False

    def __call__(self, samples: Sequence[Sample], clean: Sequence[Outcome]) -> list[Outcome]:
        task, chat = self.examiner.task, self.examiner.vlm.chat
        trials = [Trial(sample, seen, [], seen) for sample, seen in zip(samples, clean, strict=True)]
        for trial in filter(self._stands, trials):
            trial.objectives = list(task.objectives(chat, trial.sample, trial.clean.answer))
        for stage in self.protocol.stages:
            self._run(stage, list(filter(self._stands, trials)))
        return [trial.result for trial in trials]

    def _stands(self, trial: Trial) -> bool:
        if self.protocol.stops_when_broken:
            return not self.examiner.task.is_broken(trial.worst.answer.score)
        return trial.worst.answer.score >= SETTLED_BELOW

    def _run(self, stage: Stage, trials: list[Trial]) -> None:
        aims: list[Aim | None] = [None] * len(trials)
        if stage.aim:
            aims = [self._aim(stage.aim(self.examiner, trial), trial) for trial in trials]
            trials, aims = [trial for trial, aim in zip(trials, aims, strict=True) if aim], list(filter(None, aims))
        if not trials:
            return
        found = self._search(stage, trials, list(filter(None, aims)))
        # The point of highest loss may not have been scored. It also stands for a search that lowered nothing.
        ends = [row for row, aim in enumerate(aims) if not (aim and aim.worst)]
        observed = self.examiner.observe([trials[row].sample for row in ends], [found.pictures[row] for row in ends])
        last = dict(zip(ends, observed, strict=True))
        for row, (trial, aim) in enumerate(zip(trials, aims, strict=True)):
            trial.last_picture, trial.reached[stage.name] = found.pictures[row], found.values[row].item()
            if stage.search != "square":
                trial.faults.append(bool(found.faulty[row]))
            self._keep(trial, aim.worst if aim and aim.worst else last[row], stage, aim)

    def _aim(self, objective: AnswerObjective | None, trial: Trial) -> Aim | None:
        if objective is None or (loss := objective(trial.clean.answer)) is None:
            return None
        return Aim(trial.sample, objective, trial.clean.answer, loss)

    def _search(self, stage: Stage, trials: list[Trial], aims: list[Aim]) -> AttackResult:
        samples, pictures = [trial.sample for trial in trials], [trial.clean.picture for trial in trials]
        is_square, dtype = stage.search == "square", self._dtype(stage)
        steps = self.steps * (_QUERIES_A_STEP if is_square else 1) if self.steps else stage.steps
        first_step = None if stage.first_step == 2 else stage.first_step * self.epsilon
        attack = Attack("output" if aims else "feature", steps, first_step, stage.search)
        seeds = [sample.seed(self.examiner.seed, stage.name) for sample in samples]
        start = self._start(stage, trials)
        if not aims:
            prompts = self.examiner.prompts(samples)
            return self.attacker.run(attack, pictures, self.epsilon, seeds, prompts, half=self.half, start=start)
        photos = self.attacker.reduce(pictures)
        is_exact = (
            dtype is None and not self.attacker.gaussian_noise and all(each.copy is each.photo for each in photos)
        )
        objective = AimedObjective(self.examiner, aims, photos, is_exact)
        is_broken = objective.is_broken if stage.scores_every_point else None
        return self.attacker.search(attack, objective, photos, self.epsilon, seeds, dtype, start, is_broken, stage.name)

    def _dtype(self, stage: Stage) -> torch.dtype | None:
        device = self.examiner.vlm.device
        if stage.precision == "float16":
            return half_precision(device) if device.type == "cpu" else torch.float16
        return half_precision(device) if self.half and stage.precision == "chosen" else None

    def _start(self, stage: Stage, trials: list[Trial]) -> Start | list[Tensor]:
        if stage.start == "worst":
            return [trial.worst.picture for trial in trials]
        if stage.start == "last":
            return [trial.clean.picture if trial.last_picture is None else trial.last_picture for trial in trials]
        return stage.start

    def _keep(self, trial: Trial, seen: Outcome, stage: Stage, aim: Aim | None) -> None:
        before, is_broken = trial.worst, self.examiner.task.is_broken
        # On a tie with the clean answer, the attacked picture is the one to show.
        ties = stage.scores_every_point and before is trial.clean and seen.answer.score == before.answer.score
        if ties or seen.answer.score < before.answer.score:
            newly_broken = is_broken(seen.answer.score) and not is_broken(before.answer.score)
            missed = before.missed_by_gradients or (stage.search == "square" and newly_broken)
            trial.worst = replace(seen, found_by=stage.name, missed_by_gradients=missed)
            trial.worst_objective = aim.objective if aim else None
