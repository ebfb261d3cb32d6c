"""The settings that the trainer and the public collator share."""

from dataclasses import dataclass

from ..attacks import PixelFraction, check_epsilon
from ..data.parsing import Prompts, checked_prompts
from ..options import option

DEFAULT_PROMPT = "What is the content of the image?"


@dataclass
class PairSettings:
    """How an image becomes a preference pair."""

    epsilon: PixelFraction = option(
        "The attack's L-infinity budget as a fraction of the pixel range. A CLIP's default is 1/255.", 4 / 255
    )
    attack_steps: int | None = option("PGD steps for each image. By default 1, or 2 for FARE and TeCoA.", None)
    attack_step_size: PixelFraction | None = option("PGD's step. By default 2.5 * epsilon / attack_steps.", None)
    attack_objective: str = option(
        "`mixed` moves the tower's tokens and the chosen answer's loss. `features` is Eq. 1, as published.",
        "mixed",
        choices=["mixed", "features"],
    )
    feature_source: str = option(
        "Where features are compared: as the language model has them `received`, as the tower's `tokens`, or `both`.",
        "both",
        choices=["both", "received", "tokens"],
    )
    prompt: Prompts = option("The prompt for rows that bring none, or several to draw from.", DEFAULT_PROMPT)
    max_completion_length: int = option("The most tokens generated for an answer.", 32)
    chosen_from: str = option(
        "Who writes the chosen answer. `policy` is as published, and can collapse.",
        "reference",
        choices=["reference", "policy"],
    )
    max_image_side: int | None = option("Larger photos are shrunk to this many pixels before the attack.", 1024)
    seed: int = option("Seeds the order of the data and the attack's random starts.", 42)

    def check_pair_settings(self) -> None:
        self.epsilon = check_epsilon(self.epsilon)
        self.prompt = checked_prompts(DEFAULT_PROMPT if self.prompt is None else self.prompt)  # as an absent flag is
        if self.attack_step_size is not None:
            self.attack_step_size = check_epsilon(self.attack_step_size, "attack_step_size", whole_levels=False)
        for name in ("attack_steps", "attack_step_size", "max_completion_length", "max_image_side"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"`{name}` must be more than zero, not {value}.")
        if self.feature_source not in ("both", "received", "tokens"):
            raise ValueError(f"`feature_source` must be 'both', 'received' or 'tokens', not {self.feature_source!r}.")
        if self.attack_objective not in ("mixed", "features"):
            raise ValueError(f"`attack_objective` must be 'mixed' or 'features', not {self.attack_objective!r}.")
        if self.chosen_from not in ("reference", "policy"):
            raise ValueError(f"`chosen_from` must be 'reference' or 'policy', not {self.chosen_from!r}.")
