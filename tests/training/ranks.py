"""What each of test_distributed.py's two processes runs."""

import json
import os
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig

from tests import tiny
from tests.training import test_matchers
from tests.training.helpers import PLAIN_SGD, given_pairs, logged, pictures, trainer_for

MATCHER_METHODS = ("adpo", "tecoa")
GIVEN = {**PLAIN_SGD, "learning_rate": 1e-3, "max_steps": 2}


def lora_config():
    return LoraConfig(r=2, init_lora_weights=True, lora_dropout=0)


def zero_config(stage):
    return {
        "zero_optimization": {"stage": int(stage or 0), "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": "auto",
        "train_batch_size": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
    }


def train_matcher(model, folder, method, **settings):
    """One step on crops. TeCoA's labels are not the model's own choices, so its clean floor must act."""
    rows = pictures(64).add_column("label", ["bird", "grass"] * 32)
    settings |= {"method": method, "max_steps": 1, "learning_rate": 0.1, "clean_floor": 0.9999, "filter_levels": 8}
    trainer = test_matchers.trainer_for(model, folder / f"matcher-{method}", rows, **PLAIN_SGD | settings)
    trainer.train()
    trainer.save_model()


def main(model, folder, stage, lora, matcher):
    folder = Path(folder)
    for method in () if lora else MATCHER_METHODS:
        sharding = {"deepspeed": zero_config(stage)} if stage else {}
        train_matcher(matcher, folder, method, per_device_train_batch_size=2, **sharding)

    def build(name, dataset, **settings):
        extra = {"peft_config": lora_config() if lora else None, "eval_dataset": dataset}
        sharding = {"deepspeed": zero_config(stage)} if stage else {}
        return trainer_for(
            model, folder / name, dataset, extra=extra, per_device_train_batch_size=1, **sharding, **settings
        )

    given = build("given", given_pairs(), gradient_accumulation_steps=2, **GIVEN)
    sound = given.method.loss

    def spoilt_on_one_rank(batch):
        loss, metrics = sound(batch)
        return loss * (torch.nan if given.state.global_step == 2 and given.args.process_index else 1), metrics

    # The third step is left out, so the run equals one of two steps.
    given.args.max_steps, given.method.loss = 3, spoilt_on_one_rank
    given.train()
    given.save_model()

    # In order, the first rank gets the unreadable file, and the short answer that needs no generation.
    paths = [str(folder / f"{index}.png") for index in range(8)]
    rows = Dataset.from_dict(
        {"image": paths, "chosen": [None, None, "a cat"] + [None] * 5, "rejected": [None, None, "no"] + [None] * 5}
    )
    online = {
        "max_steps": 4,
        "max_completion_length": 12,
        "train_sampling_strategy": "sequential",
        "loss_type": ["sigmoid", "kto"],
        "activation_checkpointing": True,
        "save_strategy": "steps",
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "per_device_eval_batch_size": 3,
        "bf16": bool(lora),
        "check_photos": 2,
    }
    whole = build("whole", rows, **online)
    untrained = whole.evaluate()
    whole.train()
    whole.save_model()
    resumed = build("resumed", rows, **online)
    resumed.train(folder / "whole" / "checkpoint-2")
    resumed.save_model()
    if whole.is_world_process_zero():
        report = {name: logged(whole, name) for name in ("skipped_images", "eval_skipped_images", "eval_agreement")}
        report |= {"untrained": untrained["eval_clean_agreement"], "mode": whole.accelerator.distributed_type.value}
        report["sharded"] = any(hasattr(weight, "ds_id") for weight in whole.model.parameters())
        (folder / "report.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def write_photos(folder):
    for index, image in enumerate(tiny.images(8)):
        image.save(folder / f"{index}.png")
    (folder / "0.png").write_text("not a picture")


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # on a busy machine, a thread of gloo's can outlive the interpreter and abort it
