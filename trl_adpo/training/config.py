"""AdPO's settings, and the DPO settings that cannot apply."""

import logging
import os
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from transformers.utils import is_torch_bf16_gpu_available
from trl import DPOConfig

from ..attacks import PixelFraction, check_epsilon
from ..data.parsing import Prompts, checked_prompts
from ..files import expanded
from ..options import option
from .sharding import join_cpu_ranks

TRL_LOSSES = (
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
    *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
)
OWN_LOSSES = ("kto", "simpo", "step_dpo")
METHODS = ("adpo", "fare", "tecoa")

DEFAULT_PROMPT = "What is the content of the image?"
_PUBLISHED_RATE = 1e-5
_ADPO_ONLY = (
    *("attack_objective", "chosen_from", "pair_every", "lm_weight", "lm_token_weighting", "feature_weight"),
    *("mask_ties", "simpo_gamma", "loss_type", "loss_weights", "beta", "ld_alpha", "use_weighting"),
    *("f_divergence_type", "label_smoothing"),
)
_ONLINE = "the pairs are made anew at each step"
_UNCUT = "prompts are never cut or packed; `max_completion_length` limits the answers"
_REFERENCE = "the reference stays the original tower"
_NO_LABELS = "evaluation reports agreement with the reference, not logits and labels"
_REFUSED = {
    "max_length": _UNCUT,
    "truncation_mode": _UNCUT,
    "padding_free": _UNCUT,
    "pad_to_multiple_of": _UNCUT,
    "pad_token": "the processor's own pad token is used",
    "precompute_ref_log_probs": _ONLINE,
    "precompute_ref_batch_size": _ONLINE,
    "dataset_num_proc": f"{_ONLINE}; use `dataloader_num_workers`",
    "include_num_input_tokens_seen": f"{_ONLINE}; `num_tokens` is logged instead",
    "sync_ref_model": _REFERENCE,
    "ref_model_mixup_alpha": _REFERENCE,
    "ref_model_sync_steps": _REFERENCE,
    "router_aux_loss_coef": "the language model's router is frozen",
    "neftune_noise_alpha": "noise on the embeddings would reach the reference too",
    "label_smoothing_factor": "there are no labels; see `label_smoothing`",
    "label_names": _NO_LABELS,
    "include_for_metrics": _NO_LABELS,
    "batch_eval_metrics": _NO_LABELS,
    "bf16_full_eval": "it would round the trained weights",
    "fp16_full_eval": "it would round the trained weights",
    "use_liger_kernel": "it replaces the model's forward pass",
    "torch_compile": "the attack and generation do not run through the compiled module",
    "torch_compile_backend": "the attack and generation do not run through the compiled module",
    "torch_compile_mode": "the attack and generation do not run through the compiled module",
    "activation_offloading": "it expects one backward pass a step, and the attack makes several",
    "fsdp": "the attack needs whole weights; use DeepSpeed ZeRO-3 to shard them",
    "parallelism_config": "only data parallelism and DeepSpeed ZeRO are supported",
}
_RECORDED = (
    *("loss_type", "loss_weights", "beta", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay"),
    *("adam_beta1", "adam_beta2", "max_grad_norm"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "bf16", "seed"),
)


@dataclass
class PairSettings:
    """How a picture becomes a preference pair. `AdPOConfig` and `DataCollatorForAdPO` share these."""

    epsilon: PixelFraction = option("The attack's L-infinity budget as a fraction of the pixel range: 4/255.", 4 / 255)
    attack_steps: int = option("PGD steps for each picture.", 1)
    attack_step_size: PixelFraction | None = option("PGD's step. By default 2.5 * epsilon / attack_steps.", None)
    attack_objective: str = option(
        "`mixed` moves the tower's tokens and the chosen answer's loss. `features` is Eq. 1, as published.",
        "mixed",
        choices=["mixed", "features"],
    )
    prompt: Prompts = option("The prompt for rows that bring none, or several to draw from.", DEFAULT_PROMPT)
    max_completion_length: int = option("The most tokens generated for an answer.", 32)
    chosen_from: str = option(
        "Who writes the chosen answer. `policy` is as published, and can collapse.",
        "reference",
        choices=["reference", "policy"],
    )
    max_image_side: int | None = option("Larger photos are shrunk to this many pixels before the attack.", 1024)

    def check_pair_settings(self) -> None:
        self.epsilon = check_epsilon(self.epsilon)
        self.prompt = checked_prompts(DEFAULT_PROMPT if self.prompt is None else self.prompt)  # as an absent flag is
        if self.attack_step_size is not None:
            self.attack_step_size = check_epsilon(self.attack_step_size, "attack_step_size", whole_levels=False)
        for name in ("attack_steps", "attack_step_size", "max_completion_length", "max_image_side"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"`{name}` must be more than zero, not {value}.")
        if self.attack_objective not in ("mixed", "features"):
            raise ValueError(f"`attack_objective` must be 'mixed' or 'features', not {self.attack_objective!r}.")
        if self.chosen_from not in ("reference", "policy"):
            raise ValueError(f"`chosen_from` must be 'reference' or 'policy', not {self.chosen_from!r}.")


@dataclass
class AdPOConfig(PairSettings, DPOConfig):
    """`DPOConfig` with AdPO's settings. Options that cannot work with online image pairs are refused by name."""

    learning_rate: float | None = option("AdamW's peak rate. By default 1e-5, and up to 5e-5 for a small tower.", None)
    adam_beta1: float = option("AdamW's momentum.", 0.5)
    adam_beta2: float = option("The decay of AdamW's second moment.", 0.95)
    warmup_steps: float = option("Raise the learning rate over this many steps, or this share of them.", 0.05)
    max_length: int | None = option("Not available. See `max_completion_length`.", None)
    remove_unused_columns: bool = option("Has no use here: other columns never reach the model.", False)
    loss_type: list[str] = option(
        f"The preference loss, or several to add up: {', '.join(TRL_LOSSES + OWN_LOSSES)}.", ["sigmoid"]
    )

    method: str = option("AdPO, or a baseline to compare it with.", "adpo", choices=METHODS)
    text_encoder: str | None = option("For TeCoA: the CLIP or SigLIP that the tower came from.", None)
    pair_every: int = option("One row in this many becomes a whole preference pair. All train on Eq. 5.", 4)
    lm_weight: float = option("Lambda: the weight of the chosen answer's loss on the attacked image (Eq. 5).", 1.0)
    lm_token_weighting: bool = option("Weight each token of Eq. 5 by its own detached probability.", False)
    feature_weight: float = option("The weight of the term that holds features near the reference's clean ones.", 20.0)
    mask_ties: bool = option("Take no preference gradient from rows whose two answers are the same.", True)
    simpo_gamma: float = option("SimPO's target margin.", 0.5)
    epsilon_warmup_steps: float = option("Raise epsilon from 1/255 over this many steps, or this share of them.", 0.5)
    do_image_splitting: bool | None = option(
        "Train on Idefics3 or SmolVLM tiles. By default off, unless a processor is given.", None
    )
    log_completions: bool = option("Show sample answers at each log, and keep them in completions.jsonl.", True)
    num_completions_to_print: int = option("How many sample answers to show.", 2)

    def __post_init__(self) -> None:
        self.check_pair_settings()
        self.text_encoder = self.text_encoder and expanded(self.text_encoder)
        self._check_losses()
        self._check_method()
        self._refuse_unworkable_options()
        self._suit_the_device()
        if self.deepspeed and self.learning_rate is None:
            self.learning_rate = _PUBLISHED_RATE  # DeepSpeed's own config takes the rate now, before a tower is seen
        # Unused weights are frozen, and buffers must not change between the tower's forward pass and its backward.
        if self.ddp_find_unused_parameters is None:
            self.ddp_find_unused_parameters: bool | None = False
        if self.ddp_broadcast_buffers:
            raise ValueError("`ddp_broadcast_buffers` cannot be used with AdPO: it rewrites buffers during a step.")
        self.ddp_broadcast_buffers: bool = False
        if self.metric_for_best_model is None and self.load_best_model_at_end:
            self.metric_for_best_model: str | None = "agreement"  # the loss is lowest on a collapsed model
        super().__post_init__()
        self.pad_to_multiple_of = None
        if self.n_gpu > 1:  # Trainer would use DataParallel, which TRL refuses
            logging.getLogger(__name__).warning("Training on one of %d GPUs. `accelerate launch` uses all.", self.n_gpu)
            self._n_gpu = 1
        if (self.activation_checkpointing_kwargs or {}).get("use_reentrant"):
            raise ValueError("`use_reentrant` checkpointing cannot be used with AdPO: it blocks the attack's gradient.")

    def to_dict(self) -> dict[str, Any]:
        """What loggers write to disk. Trainer hides `hub_token`, but not a token among the loading arguments."""
        settings = super().to_dict()
        if "token" in (settings["model_init_kwargs"] or {}):
            settings["model_init_kwargs"] = {**settings["model_init_kwargs"], "token": "<TOKEN>"}
        return settings

    def suit_the_tower(self, weights: int) -> None:
        """A rate that a 22M tower needs to learn quickly wrecks an 86M one, so it falls with the number of weights."""
        if self.learning_rate is None:
            self.learning_rate = float(f"{min(max(1000 / weights, _PUBLISHED_RATE), 5e-5):.1e}")

    def recipe(self) -> dict[str, Any]:
        """The settings that shape the result, and nothing that could hold a secret."""
        inherited = {setting.name for setting in fields(DPOConfig)}
        own = [setting.name for setting in fields(AdPOConfig) if setting.name not in inherited]
        names = [name for name in own if name not in ("log_completions", "num_completions_to_print")]
        unused = () if self.method == "adpo" else _ADPO_ONLY
        values = {name: getattr(self, name) for name in (*names, *_RECORDED) if name not in unused}
        if self.text_encoder is None or Path(self.text_encoder).exists():  # a local path is nobody else's business
            del values["text_encoder"]
        return {name: getattr(value, "value", value) for name, value in values.items()}

    def _check_losses(self) -> None:
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        if not self.loss_type or not set(self.loss_type) <= {*TRL_LOSSES, *OWN_LOSSES}:
            raise ValueError(f"Unknown `loss_type` {self.loss_type}. Choose from {TRL_LOSSES + OWN_LOSSES}.")
        for name in ("lm_weight", "feature_weight", "epsilon_warmup_steps"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"`{name}` must be zero or more, not {getattr(self, name)}.")
        if self.pair_every < 1:
            raise ValueError(f"`pair_every` must be at least 1, not {self.pair_every}.")
        for loss in {"kto", "simpo"} & set(self.loss_type):
            for name in ("ld_alpha", "use_weighting", "f_divergence_type"):
                if self._is_set(name):
                    raise ValueError(f"`{name}` cannot be used with `loss_type='{loss}'`.")
        smoothed = {"exo_pair", "robust", "aot", "aot_unpaired", "udpo"}
        if self.label_smoothing and not smoothed & set(self.loss_type):
            raise ValueError(f"`label_smoothing` has no effect on {self.loss_type}. It applies to {sorted(smoothed)}.")

    def _check_method(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"`method` must be one of {METHODS}, not {self.method!r}.")
        if (self.method == "tecoa") != (self.text_encoder is not None):
            raise ValueError("`method='tecoa'` needs `text_encoder`, the tower's CLIP or SigLIP. No other uses it.")
        if self.method != "adpo" and (unused := [name for name in _ADPO_ONLY if self._is_set(name)]):
            raise ValueError(f"`{unused[0]}` belongs to AdPO's loss, and has no effect with `method='{self.method}'`.")

    def _is_set(self, name: str) -> bool:
        setting = self.__dataclass_fields__[name]
        default = setting.default_factory() if setting.default_factory is not MISSING else setting.default
        value = getattr(self, name)
        return value not in (None, default, "") and (value is not False or default is True)

    def _refuse_unworkable_options(self) -> None:
        for name, reason in _REFUSED.items():
            if self._is_set(name):
                raise ValueError(f"`{name}` cannot be used with AdPO: {reason}.")
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            raise ValueError(f"`fsdp` cannot be used with AdPO: {_REFUSED['fsdp']}.")
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise ValueError(f"`train_sampling_strategy` must be 'random' or 'sequential': {_ONLINE}.")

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
            suits = launched_with == "bf16" or (not on_cpu and is_torch_bf16_gpu_available())
            self.bf16: bool | None = suits and not self.fp16
        if on_cpu and self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing: bool | None = False
