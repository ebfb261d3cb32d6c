"""The conditions under which each photo is scored: clean, under each attack at each epsilon, and attacked earlier."""

import json
from dataclasses import dataclass, replace

from ..attacks import Attack
from ..attacks.budget import levels
from . import robustvlm
from .config import PROTOCOLS, EvaluationConfig
from .protocols import QUICK, STANDARD
from .tasks import Task
from .transfer import read_manifest
from .trials import Protocol

CLEAN, NOISE, TRANSFER, WORST = "clean", "noise", "transfer", "worst"
_DEFAULT_LEVELS = (2, 4)


@dataclass(frozen=True)
class Condition:
    """It holds all the settings of its attack, so that a later run can put another model through the same one."""

    attack: str  # one of the four names above, a protocol or a single attack
    levels: int | None = None  # epsilon, in whole 8-bit levels
    target: str | None = None
    folder: str | None = None
    steps: int | None = None
    step_size: float | None = None
    search: str | None = None
    distance: str = "mse"
    text_encoder: str | None = None
    half_precision: bool = False

    @property
    def identity(self) -> tuple[object, ...]:
        """A run holds one condition of each identity."""
        return self.attack, self.levels, self.target, self.folder

    @property
    def epsilon(self) -> float | None:
        return None if self.levels is None else self.levels / 255

    @property
    def is_white_box(self) -> bool:
        """Whether it searches against the model that it scores."""
        return bool(self.levels) and self.attack not in (NOISE, WORST)

    @property
    def single_attack(self) -> Attack:
        settings = self.steps, self.step_size, self.search, self.distance, self.target
        return Attack(self.attack, *settings)  # type: ignore[arg-type]

    def label(self, with_target: bool = False) -> str:
        if self.folder is not None:
            return f"transfer {self.folder}"
        target = f" {json.dumps(self.target, ensure_ascii=False)}" if with_target and self.target else ""
        return self.attack if self.levels is None else f"{self.attack}{target} {self.levels}/255"

    def protocol(self, task: Task) -> Protocol | None:
        if self.attack not in PROTOCOLS:
            return None
        return {"quick": QUICK, "standard": STANDARD, "robustvlm": robustvlm.protocol_for(task)}[self.attack]


def budgets(config: EvaluationConfig) -> list[int]:
    """The epsilons to attack at, in levels."""
    if config.epsilon:
        return [levels(epsilon) for epsilon in config.epsilon]
    if config.attack or config.protocol or not config.attacked_dir:
        return list(_DEFAULT_LEVELS)
    if not config.is_gated:
        return []
    made = [read_manifest(folder) for folder in config.attacked_dir]
    found = sorted({levels(each["epsilon"]) for each in made if each and each["attack"] != NOISE} - {0})
    if not found:
        raise ValueError(
            "A gate needs a real attack on the model itself, and `attacked_dir` does not show one. Add `epsilon`."
        )
    return found


def list_conditions(config: EvaluationConfig) -> list[Condition]:
    """Those that `config` asks for, but for the worst cases."""
    attacks = [Condition(NOISE)]
    for attack in (attack for name in config.attack if name != NOISE for attack in config.named(name)):
        if attack.target and config.protocol == "robustvlm":
            attack = replace(attack, steps=attack.steps or robustvlm.TARGET_STEPS)
        attack = attack.resolve(True, config.text_encoder is not None)
        settings = attack.steps, attack.step_size, attack.search, attack.distance
        text_encoder = config.text_encoder if attack.needs_caption else None
        attacks.append(
            Condition(attack.name, None, attack.target, None, *settings, text_encoder, config.half_precision)
        )
    attacks += [Condition(name, steps=config.steps, half_precision=config.half_precision) for name in config.protocols]
    return [
        Condition(CLEAN),
        *dict.fromkeys(replace(attack, levels=each) for each in budgets(config) for attack in attacks),
        *(Condition(TRANSFER, folder=folder) for folder in config.attacked_dir),
    ]
