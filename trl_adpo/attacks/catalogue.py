"""The attacks by name: which objective each maximises, and with which search."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from ..models import AnsweringModel, ContrastiveEncoder, Prompt
from .budget import Start
from .objectives import answer_loss, feature_distance
from .searches import AttackResult, BrokenCheck, Objective, apgd, noise, pgd
from .square import square
from .tokens import TEXT_TERMS, Distance, Encoder, TokenObjective

Search = Literal["pgd", "apgd", "square"]
SEARCHES = get_args(Search)
_TOKEN_TERMS = {
    "vt": ("feature", "relation", "semantics"),
    "vt-feature": ("feature",),
    "vt-relation": ("relation",),
    "vt-semantics": ("semantics",),
    "vt-feature-relation": ("feature", "relation"),
    "cosine": ("cosine",),
    "clip": ("clip",),
}
ATTACKS = (*_TOKEN_TERMS, "feature", "output", "target", "noise")
_VT_STEPS, _VT_STEP_SIZE = 1000, 1 / 255
_STEPS = 100


@dataclass(frozen=True)
class Attack:
    """An attack's settings. What is left as `None` follows the VT-Attack paper for `vt*`, and is APGD-100 otherwise."""

    name: str
    steps: int | None = None
    step_size: float | None = None
    search: Search | None = None
    distance: Distance = "mse"
    target: str | None = None

    def __post_init__(self) -> None:
        if self.name not in ATTACKS:
            raise ValueError(f"Unknown attack {self.name!r}. Choose from {', '.join(ATTACKS)}.")
        if (self.name == "target") != bool(self.target):
            raise ValueError("The `target` attack, and no other, takes a `target` string for the model to write.")
        if self.steps is not None and self.steps < 1:
            raise ValueError(f"steps must be at least 1, not {self.steps}.")
        if self.step_size == 0:
            raise ValueError("step_size must be more than zero.")
        if self.search not in (None, *SEARCHES) or self.distance not in ("mse", "kl"):
            raise ValueError("search must be `pgd`, `apgd` or `square`, and distance `mse` or `kl`.")
        if self.search == "square" and self.step_size:
            raise ValueError("The Square search always moves by the whole budget, so it takes no `step_size`.")

    @property
    def needs_caption(self) -> bool:
        return bool(TEXT_TERMS & set(_TOKEN_TERMS.get(self.name, ())))

    def resolve(self, has_language_model: bool, has_text_encoder: bool) -> "Attack":
        """Fill in the defaults, and take the name of what can really be run on this model."""
        attack = replace(self, name="vt-feature-relation") if self.name == "vt" and not has_text_encoder else self
        if attack.needs_caption and not has_text_encoder:
            raise ValueError(
                f"`{self.name}` needs the tower's paired CLIP or SigLIP text encoder. Name it in `text_encoder`."
            )
        if self.name in ("output", "target") and not has_language_model:
            raise ValueError(f"`{self.name}` needs a language model, and this is a bare encoder.")
        if self.name == "noise":
            return Attack("noise")
        is_vt = self.name.startswith("vt")
        search = self.search or ("pgd" if is_vt else "apgd")
        step_size = self.step_size or (_VT_STEP_SIZE if is_vt and search == "pgd" else None)
        return replace(attack, search=search, steps=self.steps or (_VT_STEPS if is_vt else _STEPS), step_size=step_size)

    def objective(
        self,
        model: Encoder,
        pictures: Sequence[Tensor],
        prompts: Sequence[Prompt] = (),
        answers: Sequence[list[int]] = (),
        captions: Sequence[str] = (),
        paired: ContrastiveEncoder | None = None,
    ) -> Objective:
        """`answers` are the tokens that `output` attacks; `captions` are what `clip` and the semantics term attack."""
        if self.name == "noise":
            return lambda attacked, rows: torch.zeros(len(rows))
        if self.name in _TOKEN_TERMS:
            return TokenObjective(model, pictures, _TOKEN_TERMS[self.name], self.distance, paired, captions)
        if not isinstance(model, AnsweringModel):
            return TokenObjective(model, pictures, ["feature"])  # a bare encoder's features are its tokens
        if self.name == "feature":
            with torch.no_grad():
                return feature_distance(model, prompts, model.view(pictures, prompts))
        if self.target:
            return answer_loss(model, prompts, [model.chat.answer_ids(prompt, self.target) for prompt in prompts], True)
        return answer_loss(model, prompts, answers)

    def run(
        self,
        objective: Objective,
        pictures: Sequence[Tensor],
        epsilon: float,
        seeds: Sequence[int] | None = None,
        start: Start | Sequence[Tensor] | None = None,
        is_broken: BrokenCheck | None = None,
        draws: int = 1,
    ) -> AttackResult:
        if self.name == "noise":
            return noise(pictures, epsilon, seeds)
        if self.steps is None:
            raise ValueError("Call `resolve` before `run`.")
        if self.search == "square":
            return square(objective, pictures, epsilon, self.steps, seeds=seeds, is_broken=is_broken)
        if start is None:
            start = "gaussian" if self.name.startswith("vt") else "uniform"
        search = pgd if self.search == "pgd" else apgd
        return search(
            objective,
            pictures,
            epsilon,
            self.steps,
            self.step_size,
            start=start,
            seeds=seeds,
            is_broken=is_broken,
            draws=draws,
        )
