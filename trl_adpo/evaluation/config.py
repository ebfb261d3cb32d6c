"""The settings of `trl-adpo attack` and `trl-adpo evaluate`."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..attacks import ATTACKS, Attack, PixelFraction, check_epsilon
from ..options import option
from .samples import TASKS

PROTOCOLS = ("quick", "robustvlm")
# These cannot change a result, so a run may resume under other values.
_INCIDENTAL = ("output_dir", "batch_size", "fail_under", "examples")


@dataclass(kw_only=True)
class AttackSettings:
    steps: int | None = option("Steps of the search. By default 1000 for vt*, as published, and 100 otherwise.", None)
    step_size: PixelFraction | None = option("PGD's step, or APGD's first. By default 1/255 for vt*.", None)
    search: str | None = option("By default PGD for vt* and APGD otherwise.", None, choices=["pgd", "apgd"])
    distance: str = option("The distance in VT-Attack's feature and relation terms.", "mse", choices=["mse", "kl"])
    target: str | None = option("The string that the `target` attack makes the model write.", None)
    text_encoder: str | None = option("The CLIP or SigLIP that the tower came from, for `clip` and semantics.", None)
    half_precision: bool = option("Search in half precision, where the device has it.", False)
    prompt: str | None = option("Replaces the task's prompt. {question} stands for a row's question.", None)
    max_completion_length: int | None = option("The most tokens generated for an answer.", None)
    seed: int = option("Seeds the sample, the random starts and the intervals.", 0)
    dtype: str = option("The dtype to load weights in.", "float32", choices=["float32", "bfloat16", "float16"])
    do_image_splitting: bool | None = option("Overrides tiling in Idefics3 and SmolVLM. False is far faster.", None)
    trust_remote_code: bool = option("Allow code from a model's repository to run.", False)
    batch_size: int | None = option("Photos attacked together. By default as many as suit their size.", None)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, os.PathLike):
                setattr(self, name, os.fspath(value))
        if self.step_size is not None:
            self.step_size = check_epsilon(self.step_size, "step_size", whole_levels=False)
        for name in ("steps", "limit", "batch_size", "max_completion_length"):
            if (value := getattr(self, name, None)) is not None and value < 1:
                raise ValueError(f"`{name}` must be at least 1, not {value}.")

    def named(self, name: str) -> Attack:
        target = self.target if name == "target" else None
        return Attack(name, self.steps, self.step_size, self.search, self.distance, target)  # type: ignore[arg-type]

    def check_attacks(self, names: list[str]) -> None:
        for name in names:
            self.named(name)
        if self.target and "target" not in names:
            raise ValueError("`target` is used by the `target` attack only. Add `--attack target`.")

    def recorded(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in _INCIDENTAL}


@dataclass(kw_only=True)
class _RunSettings(AttackSettings):
    output_dir: str = option("A new folder, or that of an interrupted run to resume.")
    image_dir: str | None = option("The folder that a data file's image names start from. By default its own.", None)
    limit: int | None = option("Use a fixed, seeded sample of this size.", None)

    def check_output_dir(self, source: str) -> None:
        if Path(self.output_dir).resolve().is_relative_to(Path(source).expanduser().resolve()):
            raise ValueError(f"`output_dir` lies inside {source}, where results would mix with photos. Choose another.")


@dataclass(kw_only=True)
class AttackConfig(_RunSettings):
    model: str = option("A vision-language model, a CLIP or SigLIP, or open_clip:ARCHITECTURE/WEIGHTS.")
    images: str = option("A folder, one image, or a JSON Lines, COCO or Parquet file.")
    attack: str = option("The attack.", "vt", choices=ATTACKS)
    epsilon: PixelFraction = option("The L-infinity budget as a fraction of the pixel range: 8/255.", 8 / 255)
    caption: str | None = option("What `clip` and the semantics term attack, for photos that bring no caption.", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.epsilon = check_epsilon(self.epsilon)
        self.check_attacks([self.attack])
        self.check_output_dir(self.images)


@dataclass(kw_only=True)
class EvaluationConfig(_RunSettings):
    model: list[str] = option("The models to compare. Give the original first.")
    data: str = option("A folder of photos, or a JSON Lines, Parquet, COCO, VQAv2 or POPE file.")
    task: str | None = option("By default it follows from the data.", None, choices=TASKS)
    annotations: str | None = option("VQAv2's answers file, if it is not beside the questions.", None)
    epsilon: list[PixelFraction] = option(
        "The L-infinity budgets. By default 2/255 4/255, or none with attacked_dir.", []
    )
    protocol: str | None = option("The attack protocol. `quick` unless `attack` is given.", None, choices=PROTOCOLS)
    attack: list[str] = option("Single attacks to score, each on its own.", [], choices=ATTACKS)
    attacked_dir: list[str] = option("Folders of pictures attacked earlier, to score for transfer.", [])
    gaussian_noise: PixelFraction = option(
        "A defence: the deviation of noise added to every input, such as 8/255.", 0.0
    )
    clip_model: str | None = option("A CLIP or SigLIP with which to report CLIP score.", None)
    fail_under: float | None = option("Exit with status 1 if the last model scores under this in any condition.", None)
    examples: int = option("How many photos the report shows.", 4)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("model", "epsilon", "attack", "attacked_dir"):
            value = getattr(self, name)
            items = value if isinstance(value, list | tuple) else [value]
            convert: Any = check_epsilon if name == "epsilon" else os.fspath
            setattr(
                self, name, list(dict.fromkeys(map(convert, items))) if name != "model" else list(map(convert, items))
            )
        self.gaussian_noise = check_epsilon(self.gaussian_noise, "gaussian_noise", whole_levels=False)
        if not self.epsilon and (self.attack or self.protocol or not self.attacked_dir):
            self.epsilon = [2 / 255, 4 / 255]
        self.epsilon.sort()
        if self.epsilon and not self.attack:
            self.protocol = self.protocol or "quick"
        if self.protocol not in (None, *PROTOCOLS) or self.task not in (None, *TASKS):
            raise ValueError(f"`protocol` must be one of {PROTOCOLS}, and `task` one of {TASKS}.")
        if not self.model:
            raise ValueError("`model` must name at least one model.")
        if not self.attack and (self.search or self.step_size or self.distance != "mse"):
            raise ValueError("`search`, `step_size` and `distance` apply to `attack`. A protocol fixes its own.")
        self.check_attacks(self.attack)
        self.check_output_dir(self.data)
