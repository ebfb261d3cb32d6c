"""The settings of `trl-adpo attack` and `trl-adpo evaluate`."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from datasets import Dataset

from ..attacks import ATTACKS, Attack, PixelFraction, check_epsilon
from ..attacks.budget import whole_epsilon
from ..attacks.catalogue import SEARCHES
from ..data import DataArguments, DataOptions
from ..data.parsing import Prompts, checked_prompts
from ..data.splits import HELD_OUT
from ..data.texts import read_templates, read_texts
from ..files import Json, expanded
from ..models import AnsweringModel
from ..models.answering import THINKING_LENGTH
from ..options import option
from ..shipping.blending import check_blend
from .tasks import TASKS

PROTOCOLS = ("quick", "standard", "robustvlm")
_NOISE_DRAWS = 8
_PATHS = (
    *("model", "base_model", "text_encoder", "clip_model", "output_dir", "attacked_dir"),
    *("data", "images", "image_dir", "annotations", "class_names"),
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

    type ModelArgument = str | AnsweringModel | PreTrainedModel | tuple[PreTrainedModel, ProcessorMixin]
    type DataArgument = str | Dataset
else:
    ModelArgument = DataArgument = str  # all that a command line can give


def _listed(value: object) -> list:
    """One value or several. A model with its processor is one value."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2 and hasattr(value[1], "image_processor")
    return [] if value is None else list(value) if isinstance(value, list | tuple) and not is_pair else [value]


def _expanded(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_expanded(item) for item in value]
    return expanded(value) if isinstance(value, str | os.PathLike) else value


@dataclass(kw_only=True)
class AttackSettings:
    steps: int | None = option("Steps of each search. By default 1000 for vt*, as published, and 100 otherwise.", None)
    step_size: PixelFraction | None = option("PGD's step, or APGD's first. By default 1/255 for vt*.", None)
    search: str | None = option("By default PGD for vt* and APGD otherwise.", None, choices=SEARCHES)
    distance: str = option("The distance in VT-Attack's feature and relation terms.", "mse", choices=["mse", "kl"])
    target: list[str] = option("The strings that the `target` attack makes the model write.", [])
    text_encoder: str | None = option("The CLIP or SigLIP that the tower came from, for `clip` and semantics.", None)
    half_precision: bool = option("Search in half precision, where the device has it.", False)
    prompt: Prompts | None = option(
        "Replaces the task's prompt. {question} stands for a row's question. Rows draw from several.", None
    )
    max_completion_length: int | None = option("The most tokens generated for an answer.", None)
    max_thinking_length: int = option(
        "The most tokens that a thinking model may spend before its answer.", THINKING_LENGTH
    )
    seed: int = option("Seeds the sample, the random starts and the intervals.", 0)
    dtype: str | None = option(
        "The type to load weights in. By default float32, if that leaves enough memory.",
        None,
        choices=["float32", "bfloat16", "float16"],
    )
    do_image_splitting: bool | None = option("Overrides tiling in Idefics3 and SmolVLM. False is far faster.", None)
    trust_remote_code: bool = option("Allow code from a model's repository to run.", False)
    batch_size: int | None = option("Photos attacked together. By default as many as fit in memory.", None)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            setattr(self, name, _expanded(value) if name in _PATHS else value)
        self.prompt = checked_prompts(self.prompt) if self.prompt else None
        self.target = list(dict.fromkeys(map(str, _listed(self.target))))
        if self.step_size is not None:
            self.step_size = check_epsilon(self.step_size, "step_size", whole_levels=False)
        for name in ("steps", "limit", "batch_size", "max_completion_length", "max_thinking_length", "noise_draws"):
            if (value := getattr(self, name, None)) is not None and value < 1:
                raise ValueError(f"`{name}` must be at least 1, not {value}.")

    def named(self, name: str) -> list[Attack]:
        """The attack of this name under these settings. `target` gives one for each string."""
        targets: Sequence[str | None] = self.target if name == "target" and self.target else [None]
        return [
            Attack(name, self.steps, self.step_size, self.search, self.distance, target)  # type: ignore[arg-type]
            for target in targets
        ]

    def check_attacks(self, names: list[str]) -> None:
        attacks = [attack for name in names for attack in self.named(name)]
        if self.target and "target" not in names:
            raise ValueError("`target` is used by the `target` attack only. Add `--attack target`.")
        if self.text_encoder and not any(attack.needs_caption for attack in attacks):
            raise ValueError("`text_encoder` is used by the attacks `vt`, `vt-semantics` and `clip` only.")

    def recorded(self, leaving_out: Collection[str] = ()) -> Json:
        """The settings that can change a result."""
        left_out = {"output_dir", "batch_size", *leaving_out}
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name not in left_out}


@dataclass(kw_only=True)
class _RunSettings(DataArguments, AttackSettings):
    output_dir: str = option("A new folder, or that of an earlier run to resume or add to.")
    limit: int | None = option("Use a fixed, seeded sample of this size.", None)
    split: str | None = option("The split to read, where there are several. By default test or validation.", None)

    def data_options(self, **others: object) -> DataOptions:
        return DataOptions.of(self, split=self.split, streaming=False, preferred_splits=HELD_OUT, **others)

    def check_output_dir(self, source: str) -> None:
        if Path(self.output_dir).resolve().is_relative_to(Path(source).expanduser().resolve()):
            raise ValueError(f"`output_dir` lies inside {source}, where results would mix with photos. Choose another.")


@dataclass(kw_only=True)
class AttackConfig(_RunSettings):
    """The settings of `attack_folder`. Each field's help is that of `trl-adpo attack --help`."""

    model: str = option("A vision-language model, a CLIP or SigLIP, or open_clip:ARCHITECTURE/WEIGHTS.")
    images: str = option("A folder, one image, a data file or a Hub dataset.")
    image_dir: str | None = option("The folder that a data file's image names start from. By default its own.", None)
    attack: str = option("The attack.", "vt", choices=ATTACKS)
    epsilon: PixelFraction = option("The L-infinity budget as a fraction of the pixel range.", 8 / 255)
    caption: str | None = option("What `clip` and the semantics term attack, for photos that bring no caption.", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.epsilon = whole_epsilon(self.epsilon)
        self.check_attacks([self.attack])
        self.check_output_dir(self.images)


@dataclass(kw_only=True)
class EvaluationConfig(_RunSettings):
    """The settings of `evaluate`. Each field's help is that of `trl-adpo evaluate --help`.

    A list field also takes a single value. `task`, `image_dir`, `fail_under` and `max_clean_drop` take one value for
    all of `data`, or one for each.
    """

    model: list[ModelArgument] = option("The models, the original first. A checkpoint, tower or adapter goes into it.")
    data: list[DataArgument] = option("Folders, data files or Hub datasets.")
    base_model: str | None = option("The model for checkpoints, towers and adapters, if it is not the first.", None)
    task: list[str] = option("By default it follows from the data.", [], choices=list(TASKS))
    image_dir: list[str] = option("The folder that a data file's image names start from. By default its own.", [])
    texts: list[str] = option("For a CLIP or SigLIP: more texts to choose among, or a file of them.", [])
    templates: list[str] = option(
        "For a CLIP or SigLIP: sentences with {} for a class, or a file of them. By default `a photo of a {}.`", []
    )
    blend: list[float] = option("Also score the last model's tower at these shares of the way from the first's.", [])
    epsilon: list[PixelFraction] = option(
        "The L-infinity budgets. By default 2/255 4/255, or none with attacked_dir.", []
    )
    protocol: str | None = option("The attack protocol. `quick` unless `attack` is given.", None, choices=PROTOCOLS)
    attack: list[str] = option("Single attacks to score, each on its own.", [], choices=ATTACKS)
    attacked_dir: list[str] = option("Folders of pictures attacked earlier, to score for transfer.", [])
    gaussian_noise: PixelFraction = option(
        "A defence: the deviation of noise added to every input, such as 8/255.", 0.0
    )
    noise_draws: int | None = option("The draws of that noise over which a gradient is averaged. By default 8.", None)
    clip_model: str | None = option("A CLIP or SigLIP with which to report CLIP score.", None)
    fail_under: list[float] = option("Exit with status 1 if the last model's worst case is under this, such as 90.", [])
    max_clean_drop: list[float] = option(
        "Exit with status 1 if the last model's clean score is more points than this under the first's.", []
    )
    examples: int = option("How many of the last model's failures the report shows.", 4)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("model", "data", "task", "image_dir", "fail_under", "max_clean_drop"):
            setattr(self, name, _listed(getattr(self, name)))
        self.attack, self.attacked_dir = (
            list(dict.fromkeys(_listed(each))) for each in (self.attack, self.attacked_dir)
        )
        self.texts, self.templates = read_texts(self.texts), read_templates(self.templates)
        self.blend = sorted(set(map(check_blend, _listed(self.blend))) - {1})
        self.epsilon = sorted(set(map(whole_epsilon, _listed(self.epsilon))))
        self.gaussian_noise = check_epsilon(self.gaussian_noise, "gaussian_noise", whole_levels=False)
        if self.protocol not in (None, *PROTOCOLS) or not set(self.task) <= set(TASKS):
            raise ValueError(f"`protocol` must be one of {PROTOCOLS}, and `task` one of {tuple(TASKS)}.")
        if not self.model or not self.data:
            raise ValueError("`model` must name at least one model, and `data` at least one file or folder.")
        if not self.attack and (self.search or self.step_size or self.distance != "mse"):
            raise ValueError("`search`, `step_size` and `distance` apply to `attack`. A protocol fixes its own.")
        if self.noise_draws and not self.gaussian_noise:
            raise ValueError("`noise_draws` applies to `gaussian_noise`, which is off.")
        self.check_attacks(self.attack)
        self._check_data()
        if self.is_gated:
            self._check_gate()

    @property
    def is_gated(self) -> bool:
        return bool(self.fail_under or self.max_clean_drop)

    @property
    def draws(self) -> int:
        return (self.noise_draws or _NOISE_DRAWS) if self.gaussian_noise else 1

    @property
    def protocols(self) -> list[str]:
        """A gate always gets a protocol that is aimed at the score, since other attacks can miss a weak model."""
        named = [self.protocol] if self.protocol else [] if self.attack else ["quick"]
        return [*named, "quick"] if self.is_gated and not {"quick", "standard"} & set(named) else named

    def for_data[Item](self, values: Sequence[Item], number: int) -> Item | None:
        """The value of a setting that is given once for all data, or once for each."""
        return values[number % len(values)] if values else None

    def _check_data(self) -> None:
        for name in ("task", "image_dir", "fail_under", "max_clean_drop"):
            if len(getattr(self, name)) not in (0, 1, len(self.data)):
                raise ValueError(f"`{name}` takes one value, or one for each of the {len(self.data)} in `data`.")
        for source in self.data:
            if isinstance(source, str):
                self.check_output_dir(source)
            elif not isinstance(source, Dataset):
                raise ValueError(
                    f"`data` takes paths and `datasets.Dataset`s, not {type(source).__name__}. Pick one split of a "
                    "DatasetDict, and load a stream with `streaming=False`."
                )

    def _check_gate(self) -> None:
        self.fail_under, self.max_clean_drop = list(map(float, self.fail_under)), list(map(float, self.max_clean_drop))
        for name in ("fail_under", "max_clean_drop"):
            if bad := [limit for limit in getattr(self, name) if not math.isfinite(limit) or limit < 0]:
                raise ValueError(f"`{name}` must be a number of points, zero or more, not {bad[0]}.")
        if shares := [limit for limit in self.fail_under if 0 < limit < 1]:
            raise ValueError(
                f"Scores run to 100, so `fail_under` {shares[0]:g} would pass almost any model; "
                f"did you mean {100 * shares[0]:g}?"
            )
        if self.max_clean_drop and len(self.model) < 2:
            raise ValueError("`max_clean_drop` compares the last model with the first. Give the original first.")
        if self.epsilon == [0]:
            raise ValueError("A gate needs a real attack, and an `epsilon` of 0 changes nothing.")
        if self.attack == ["noise"] and not self.protocol:
            raise ValueError("A gate needs a real attack, and `noise` is only a control. Add `--protocol quick`.")
