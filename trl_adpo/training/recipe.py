"""A run's recipe: the settings that shape its result. A record holds it, and a resume takes it from there."""

import json
from collections.abc import Collection
from dataclasses import fields
from enum import Enum
from pathlib import Path

import torch
from transformers.trainer import TRAINER_STATE_NAME
from trl import DPOConfig

from ..files import Json, read_json
from ..models.devices import half_precision
from ..shipping.artefact import HardenedTower
from .config import AdPOConfig

_OF_THE_OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim", "optim_args")
_OF_AN_UPDATE = (*_OF_THE_OPTIMIZER, "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm")
_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
_INHERITED = (
    *("loss_type", "loss_weights", "beta", "ld_alpha", "use_weighting", "f_divergence_type"),
    *("f_alpha_divergence_coef", "label_smoothing", "discopop_tau", *_OF_AN_UPDATE),
    *(*_BATCH, "bf16", "seed", "data_seed", "train_sampling_strategy"),
)
_ONLY_SHOWN = ("log_completions", "num_completions_to_print", "check_photos")
FIXED_BY_DEEPSPEED = (*_OF_AN_UPDATE, *_BATCH, "bf16")
FIXED_ONCE_BUILT = ("do_image_splitting",)


def recipe_of(args: AdPOConfig, own_optimizer: str | None = None) -> Json:
    """It holds nothing that could be a secret. The name of a user's own optimizer stands for its settings."""
    inherited = {setting.name for setting in fields(DPOConfig)}
    own = [setting.name for setting in fields(AdPOConfig) if setting.name not in inherited]
    left_out = {*_ONLY_SHOWN, *args.other_methods_settings(), *(_OF_THE_OPTIMIZER if own_optimizer else ())}
    if args.text_encoder and Path(args.text_encoder).exists():  # a local path is nobody else's business
        left_out.add("text_encoder")
    values = {name: _plain(getattr(args, name)) for name in (*own, *_INHERITED) if name not in left_out}
    return values | ({"optimizer": own_optimizer} if own_optimizer else {})


def adopt_recipe(args: AdPOConfig, checkpoint: Path, fixed: Collection[str] = ()) -> bool:
    """Give `args` the checkpoint's recipe, or refuse a choice that conflicts with it. Return whether any changed.

    The `fixed` settings are in use already, so they can be compared but no longer changed.
    """
    recorded = HardenedTower.load_record(checkpoint).settings
    wanted = _when_unrecorded(args, recorded) | recorded
    # How a batch is divided, and the precision, may follow the machine.
    wanted |= _same_batch(args, recorded, checkpoint)
    if args.is_given("bf16") or args.fp16 or (recorded["bf16"] and half_precision(args.device) != torch.bfloat16):
        wanted.pop("bf16", None)
    if args.is_given("clean_floor"):  # it acts after the last checkpoint
        wanted.pop("clean_floor", None)
    changes = {
        name: value
        for name, value in wanted.items()
        if name in args.__dataclass_fields__ and _plain(getattr(args, name)) != value
    }
    for name, value in changes.items():
        both = f"{checkpoint} was trained with `{name}={value!r}`, and this run has {_plain(getattr(args, name))!r}."
        if args.is_given(name):
            raise ValueError(f"{both} Leave it out to resume, or start a new run from the saved model.")
        if name in fixed:
            raise ValueError(f"{both} Give it the checkpoint's value.")
    for name, value in changes.items():
        kind = type(getattr(args, name))
        args.derive(**{name: kind(value) if issubclass(kind, Enum) else value})
    if not ((args.is_given("max_steps") and args.max_steps > 0) or args.is_given("num_train_epochs")):
        args.derive(max_steps=read_json(checkpoint / TRAINER_STATE_NAME)["max_steps"])
    args.check()
    return bool(changes)


def _when_unrecorded(args: AdPOConfig, recorded: Json) -> Json:
    """What version 0.1.0 did, before these settings existed. Its runs may go on with the guard."""
    settings: Json = dict.fromkeys(("crop_side", "tile_share", "filter_levels", "clean_floor"), 0.0)
    if recorded.get("method", "adpo") == "adpo":
        settings["feature_source"] = "tokens"
    return settings if args.is_given("max_attack_steps") else settings | {"max_attack_steps": 1}


def _same_batch(args: AdPOConfig, recorded: Json, checkpoint: Path) -> Json:
    size, accumulation = (getattr(args, name) if args.is_given(name) else recorded[name] for name in _BATCH)
    whole = recorded[_BATCH[0]] * recorded[_BATCH[1]] * recorded["processes"]
    if not args.is_given(_BATCH[1]):
        accumulation = max(whole // (size * args.world_size), 1)
    if not args.is_given(_BATCH[0]):
        size = max(whole // (accumulation * args.world_size), 1)
    if size * accumulation * args.world_size != whole:
        raise ValueError(
            f"{checkpoint} was trained on {whole} rows a step, and this run has {size * accumulation * args.world_size}"
            f". Choose `{_BATCH[0]}` and `{_BATCH[1]}` so that the {args.world_size} process(es) take {whole} together."
        )
    return dict(zip(_BATCH, (size, accumulation), strict=True))


def _plain(value: object) -> object:
    return json.loads(json.dumps(value.value if isinstance(value, Enum) else value))
