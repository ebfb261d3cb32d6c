"""The settings of a training run."""

import copy
import logging
import math
import os
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields
from typing import Self

import torch
from trl import DPOConfig

from ..data.texts import read_templates, read_texts
from ..files import Json, expanded
from ..models.devices import half_precision
from ..options import option
from .losses import OWN_LOSSES, TRL_LOSSES
from .methods import METHODS
from .refusals import ONLINE, REFUSED
from .settings import PairSettings
from .sharding import join_cpu_ranks
from .trl_compat import use_one_gpu

_PUBLISHED_RATE, _HIGHEST_RATE = 1e-5, 5e-5


@dataclass
class AdPOConfig(PairSettings, DPOConfig):
    """`DPOConfig` with AdPO's settings. Options that cannot work with online image pairs are refused by name.

    A trainer works on a copy, which is `trainer.args`. `trl-adpo train --help` and docs/training.md list each field.

    Args:
        output_dir: Where checkpoints and the model go.
        epsilon: The attack's budget, as a fraction of the pixel range.
        method: `adpo`, `fare`, `tecoa`, or a name that was added to `trl_adpo.training.METHODS`.

    Example:
        >>> AdPOConfig(output_dir="hardened", epsilon=2 / 255, num_train_epochs=1)
    """

    learning_rate: float | None = option("AdamW's peak rate. By default 1e-5, and up to 5e-5 for a small tower.", None)
    adam_beta1: float = option("AdamW's momentum.", 0.5)
    adam_beta2: float = option("The decay of AdamW's second moment.", 0.95)
    warmup_steps: float = option("Raise the learning rate over this many steps, or this share of them.", 0.05)
    max_length: int | None = option("Not available. See `max_completion_length`.", None)
    remove_unused_columns: bool = option("Has no use here: other columns never reach the model.", False)
    loss_type: list[str] = option(
        f"The preference loss, or several to add up: {', '.join(TRL_LOSSES + OWN_LOSSES)}.", ["sigmoid"]
    )

    method: str = option("`adpo`, or `fare` or `tecoa` to compare it with.", "adpo")
    text_encoder: str | None = option("For TeCoA: the CLIP or SigLIP that the tower came from.", None)
    texts: list[str] = option(
        "For a CLIP or SigLIP: the names that it chooses among, or a file of them. By default the data's.", []
    )
    templates: list[str] = option(
        "For a CLIP or SigLIP: sentences with {} for a name, or a file of them. By default `a photo of a {}.`", []
    )
    crop_side: float | None = option(
        "For a CLIP or SigLIP: train on random crops of this share of its input's side. By default 0.7. 0 is off.", None
    )
    tile_share: float | None = option(
        "For a model that is saved with tiling on: the share of photos that also give a tile. By default 0.25.", None
    )
    filter_levels: float | None = option(
        "First make the tower ignore patterns that are fainter than this. By default 8, or 16 for a CLIP. 0 is off.",
        None,
    )
    clean_floor: float | None = option("The share of clean accuracy to keep. By default 0.95. 0 is off.", None)
    pair_every: int = option("One row in this many becomes a preference pair, or none with 0. All train on Eq. 5.", 4)
    lm_weight: float = option("Lambda: the weight of the chosen answer's loss on the attacked image (Eq. 5).", 1.0)
    lm_token_weighting: bool = option("Weight each token of Eq. 5 by its own detached probability.", False)
    feature_weight: float = option("The weight of the term that holds features near the reference's clean ones.", 20.0)
    mask_ties: bool = option("Take no preference gradient from rows whose two answers are the same.", True)
    simpo_gamma: float = option("SimPO's target margin.", 0.5)
    epsilon_warmup_steps: float = option("Raise epsilon from 1/255 over this many steps, or this share of them.", 0.5)
    max_attack_steps: int = option(
        "If the model learns to defeat the attack, the run lengthens it up to this. 1 turns that off.", 8
    )
    check_photos: int | None = option(
        "The photos that the run's own check attacks. By default 4 to 64, by the run's length. 0 turns it off.", None
    )
    do_image_splitting: bool | None = option(
        "Train on Idefics3 or SmolVLM tiles. By default off, unless a processor is given.", None
    )
    log_completions: bool = option("Show sample answers at each log, and keep them in completions.jsonl.", True)
    num_completions_to_print: int = option("How many sample answers to show.", 2)

    def __new__(cls, *_: object, **settings: object) -> Self:
        config = super().__new__(cls)
        # A parser and `dataclasses.replace` pass every field, so there only a value that is no default was chosen.
        is_whole = settings.keys() >= {setting.name for setting in fields(cls) if setting.init}
        config._given = {
            name for name, value in settings.items() if value is not None and not (is_whole and value == _default(name))
        }
        return config

    def __post_init__(self) -> None:
        self.text_encoder = self.text_encoder and expanded(self.text_encoder)
        self.texts, self.templates = read_texts(self.texts), read_templates(self.templates)
        self.check()
        self._refuse_unworkable_options()
        self.attack_steps = self.attack_steps or METHODS[self.method].attack_steps
        self._suit_the_device()
        if self.deepspeed and self.learning_rate is None:
            self.learning_rate = _PUBLISHED_RATE  # DeepSpeed's own config takes the rate now, before a tower is seen
        # Unused weights are frozen, and buffers must not change between the tower's forward pass and its backward.
        if self.ddp_find_unused_parameters is None:
            self.ddp_find_unused_parameters: bool | None = False
        if self.ddp_broadcast_buffers:
            raise ValueError("`ddp_broadcast_buffers` cannot be used with AdPO: it rewrites buffers during a step.")
        self.ddp_broadcast_buffers: bool = False
        if self.metric_for_best_model is None and (self.load_best_model_at_end or self.save_strategy == "best"):
            self.metric_for_best_model: str | None = "score"  # the loss is lowest on a collapsed model
        super().__post_init__()
        self.pad_to_multiple_of = None
        if self.n_gpu > 1:
            logging.getLogger(__name__).warning("Training on one of %d GPUs. `accelerate launch` uses all.", self.n_gpu)
            use_one_gpu(self)
        if (self.activation_checkpointing_kwargs or {}).get("use_reentrant"):
            raise ValueError("`use_reentrant` checkpointing cannot be used with AdPO: it blocks the attack's gradient.")
        self._settled = {setting.name: getattr(self, setting.name) for setting in fields(self)}

    def is_given(self, name: str) -> bool:
        """Whether the user chose this setting's value, when the config was made or afterwards."""
        return name in self._given or getattr(self, name) != self._settled[name]

    def mark_given(self, names: Collection[str]) -> None:
        self._given: set[str] = self._given | set(names)

    def derive(self, **values: object) -> None:
        """Set values that follow from the model or from a checkpoint, and so are not the user's choice."""
        for name, value in values.items():
            setattr(self, name, value)
        self._settled = self._settled | values

    def for_one_trainer(self) -> Self:
        """A copy, so that what one model decides does not reach the next trainer that is given this config."""
        own = copy.copy(self)
        own.derive(accelerator_config=copy.deepcopy(self.accelerator_config))
        return own

    def suit_the_tower(self, weights: int, matches_texts: bool = False) -> None:
        """A rate that a 22M tower needs to learn quickly wrecks an 86M one, so it falls with the number of weights."""
        if self.learning_rate is None:
            rate = (2800 if matches_texts else 1000) / weights
            self.derive(learning_rate=float(f"{min(max(rate, _PUBLISHED_RATE), _HIGHEST_RATE):.1e}"))

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """A warm-up starts at a rate of zero, so a run of one step has none."""
        return 0 if num_training_steps == 1 else super().get_warmup_steps(num_training_steps)

    def to_dict(self) -> Json:
        """What loggers write to disk. Trainer hides `hub_token`, but not a token among the loading arguments."""
        settings = super().to_dict()
        if "token" in (settings["model_init_kwargs"] or {}):
            settings["model_init_kwargs"] = {**settings["model_init_kwargs"], "token": "<TOKEN>"}
        return settings

    def other_methods_settings(self) -> list[str]:
        own = METHODS[self.method].own_settings
        return [name for method in METHODS.values() for name in method.own_settings if name not in own]

    def check(self) -> None:
        """Refuse values that cannot work, alone or together."""
        self.check_pair_settings()
        self._check_numbers()
        self._check_losses()
        self._check_method()

    def _check_numbers(self) -> None:
        for name in (
            "lm_weight",
            "feature_weight",
            "epsilon_warmup_steps",
            "learning_rate",
            "check_photos",
            "filter_levels",
        ):
            if (value := getattr(self, name)) is not None and not 0 <= float(value) < math.inf:
                raise ValueError(f"`{name}` must be zero or more, not {value}.")
        for name in ("crop_side", "tile_share", "clean_floor"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise ValueError(f"`{name}` is a share from 0 to 1, such as 0.9, and not {value}.")
        for name, least in (("pair_every", 0), ("max_attack_steps", 1)):
            if getattr(self, name) < least:
                raise ValueError(f"`{name}` must be at least {least}, not {getattr(self, name)}.")

    def _check_losses(self) -> None:
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        if not self.loss_type or not set(self.loss_type) <= {*TRL_LOSSES, *OWN_LOSSES}:
            raise ValueError(f"Unknown `loss_type` {self.loss_type}. Choose from {TRL_LOSSES + OWN_LOSSES}.")
        for loss in {"kto", "simpo"} & set(self.loss_type):
            for name in ("ld_alpha", "use_weighting", "f_divergence_type"):
                if self.is_set(name):
                    raise ValueError(f"`{name}` cannot be used with `loss_type='{loss}'`.")
        smoothed = {"exo_pair", "robust", "aot", "aot_unpaired", "udpo"}
        if self.label_smoothing and not smoothed & set(self.loss_type):
            raise ValueError(f"`label_smoothing` has no effect on {self.loss_type}. It applies to {sorted(smoothed)}.")

    def _check_method(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"`method` must be one of {tuple(METHODS)}, not {self.method!r}.")
        if self.text_encoder is not None and "text_encoder" not in METHODS[self.method].own_settings:
            raise ValueError("Only `method='tecoa'` needs `text_encoder`, the tower's CLIP or SigLIP.")
        if unused := next(filter(self.is_set, self.other_methods_settings()), None):
            owner = next(method for method in METHODS.values() if unused in method.own_settings)
            raise ValueError(
                f"`{unused}` belongs to {owner.__name__}, and has no effect with `method={self.method!r}`."
            )

    def is_set(self, name: str) -> bool:
        """Whether this setting is not at its default."""
        value, default = getattr(self, name), _default(name)
        return value not in (None, default, "") and (value is not False or default is True)

    def _refuse_unworkable_options(self) -> None:
        for name, reason in REFUSED.items():
            if self.is_set(name):
                raise ValueError(f"`{name}` cannot be used with AdPO: {reason}.")
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            raise ValueError(f"`fsdp` cannot be used with AdPO: {REFUSED['fsdp']}.")
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise ValueError(f"`train_sampling_strategy` must be 'random' or 'sequential': {ONLINE}.")

    def _suit_the_device(self) -> None:
        on_cpu = self.use_cpu or not torch.accelerator.is_available()
        if on_cpu:
            self.dataloader_pin_memory = False
            if self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
                join_cpu_ranks()
            self.use_cpu: bool = True
        if self.bf16 is None:
            launched_with = os.environ.get("ACCELERATE_MIXED_PRECISION")
            self.fp16: bool = self.fp16 or launched_with == "fp16"
            device = torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator()
            # Without it, float32 is the default: the attack's small gradients would round to zero in float16.
            suits = launched_with == "bf16" or half_precision(device or torch.device("cpu")) == torch.bfloat16
            self.bf16: bool | None = suits and not self.fp16
        if on_cpu and self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing: bool | None = False


def _default(name: str) -> object:
    if (setting := AdPOConfig.__dataclass_fields__.get(name)) is None:
        return None
    return setting.default if setting.default_factory is MISSING else setting.default_factory()
