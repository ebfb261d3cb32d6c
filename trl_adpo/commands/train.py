"""What `trl-adpo train` and `examples/train.py` run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from datasets import IterableDataset
from joblib import cpu_count
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..data import DataArguments, DataOptions, open_source
from ..data.loading import decoded
from ..data.source import AnyDataset
from ..data.splits import HELD_OUT, TRAINING
from ..demo import quick_start
from ..errors import TrainingFailedError
from ..files import expanded, unused_folder
from ..models import load_processor
from ..options import option
from ..training import AdPOConfig, AdPOTrainer
from ..training.checkpoints import find_checkpoint
from ..training.methods import METHODS
from ..training.recipe import FIXED_BY_DEEPSPEED, adopt_recipe
from ..training.refusals import REFUSED
from .dry_run import dry_run
from .parsing import given_names, parse

_SHUFFLE_BUFFER = 256


@dataclass
class ScriptArguments(DataArguments):
    dataset_name: str | None = option("A folder, a data file or a Hub dataset.", None)
    image_dir: str | None = option("The folder that a data file's image names start from. By default its own.", None)
    dataset_train_split: str | None = option("The split to train on, where there are several. By default train.", None)
    dataset_test_split: str | None = option("The split to evaluate on. By default test or validation.", None)
    dataset_streaming: bool | None = option("By default a Hub dataset is streamed, which needs max_steps.", None)
    eval_dataset_name: str | None = option(
        "Held-out photos. By default local data gives up eval_size of its own.", None
    )
    processor_name_or_path: str | None = option("Another model's processor, for a checkpoint without its own.", None)
    eval_size: int = option("The most photos to evaluate on.", 64)
    dry_run: bool = option("Take a few steps, then print the expected time, the memory and a sample pair.", False)


KINDS = [ScriptArguments, AdPOConfig, ModelConfig]
ALIASES = {"model": "model_name_or_path"}
# The flags that help shows first. One of ours brings its own description.
COMMON = {
    "model_name_or_path": "The model, CLIP or SigLIP to harden. With no model or data, it is the demo's pocket model.",
    "dataset_name": "",
    "output_dir": "A new folder. By default trl-adpo-output.",
    "epsilon": "",
    "dry_run": "",
    "num_train_epochs": "Passes over the data. Default: 3",
    "max_steps": "A number of steps, in place of that.",
    "per_device_train_batch_size": "Rows in a batch. Default: 8",
    "gradient_accumulation_steps": "Batches in a step. Default: 1",
    "resume_from_checkpoint": "A checkpoint, or `true` for the latest. Its recipe is used.",
    "bf16": "Compute in bfloat16. By default on, where the device has it.",
    "dtype": "The type of the frozen weights: float32, bfloat16 or float16. Default: float32",
    "use_peft": "Train a LoRA adapter on the tower.",
    "load_in_4bit": "Quantise the language model.",
    "push_to_hub": "Upload the result to --hub_model_id.",
}
HIDDEN = {*REFUSED, "ddp_broadcast_buffers", "remove_unused_columns", "lora_modules_to_save", "lora_target_parameters"}


def run(arguments: Sequence[str]) -> None:
    given = given_names(KINDS, arguments)
    is_pocket = "model_name_or_path" not in given
    defaults = {"output_dir": str(unused_folder("trl-adpo-output")), **(quick_start.RECIPE if is_pocket else {})}
    data, args, options = parse("train", KINDS, arguments, **defaults)
    _check_flags(data, options, given)
    args.mark_given(given)
    if checkpoint := find_checkpoint(args.resume_from_checkpoint, args.output_dir):
        adopt_recipe(args, checkpoint, FIXED_BY_DEEPSPEED if args.deepspeed else ())  # it bears on how data is read
    args.resume_from_checkpoint = checkpoint and str(checkpoint)
    _use_every_core(args)
    build = partial(_trainer, data, args, options)
    trainer = dry_run(args, build) if data.dry_run else _train(build())
    trainer.accelerator.wait_for_everyone()  # a rank that leaves with work in flight can abort
    trainer.accelerator.state.destroy_process_group()
    if collapse := (trainer.check or {}).get("collapse"):
        raise TrainingFailedError(
            f"The run collapsed: {collapse}. Its weights are kept in {args.output_dir}. Lower `learning_rate` or "
            "`epsilon`, and train again."
        )


def _train(trainer: AdPOTrainer) -> AdPOTrainer:
    with trainer.saver.claimed(trainer.args.output_dir):
        trainer.train()
        is_evaluated = any("eval_score" in log for log in trainer.state.log_history[-2:])
        if trainer.eval_dataset is not None and not is_evaluated:
            trainer.evaluate()
        trainer.save_model()
    if not (trainer.check or {}).get("collapse"):
        trainer.accelerator.print(f"Saved the hardened model to {trainer.args.output_dir}")
    return trainer


def _check_flags(data: ScriptArguments, options: ModelConfig, given: set[str]) -> None:
    if not options.model_name_or_path and (
        data.dataset_name or data.eval_dataset_name or "model_name_or_path" in given
    ):
        raise ValueError("Name the model to harden with --model. `trl-adpo demo` needs none.")
    if options.model_name_or_path and data.dataset_name is None:
        raise ValueError("Name the training photos with --dataset_name: a folder, a file or a Hub dataset.")
    of_lora = sorted(name for name in given if name.startswith("lora_") or name in ("use_dora", "use_rslora"))
    if of_lora and not options.use_peft:
        raise ValueError(f"--{of_lora[0]} has no effect without --use_peft.")


def _trainer(data: ScriptArguments, args: AdPOConfig, options: ModelConfig) -> AdPOTrainer:
    train_dataset, eval_dataset = _datasets(data, args)
    chosen = {
        "revision": options.model_revision,
        "attn_implementation": options.attn_implementation,
        "dtype": options.dtype,
    }
    args.model_init_kwargs = {name: value for name, value in chosen.items() if value} | (args.model_init_kwargs or {})
    return AdPOTrainer(
        options.model_name_or_path or _pocket_model(args),
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        processing_class=load_processor(expanded(data.processor_name_or_path)) if data.processor_name_or_path else None,
        quantization_config=get_quantization_config(options),
        peft_config=get_peft_config(options),
    )


def _use_every_core(args: AdPOConfig) -> None:
    """`accelerate launch` gives a process one thread, which suits a GPU and starves a lone CPU process."""
    launched = "ACCELERATE_DYNAMO_BACKEND" in os.environ
    if launched and args.device.type == "cpu" and args.world_size == 1 and torch.get_num_threads() == 1:
        torch.set_num_threads(cpu_count(only_physical_cores=True))


def _pocket_model(args: AdPOConfig) -> str:
    folder = Path(args.output_dir, "original")
    with args.main_process_first(local=False):
        if not (folder / "config.json").is_file():
            if args.deepspeed_plugin is not None:
                raise ValueError("Under DeepSpeed, name a model with --model_name_or_path.")
            quick_start.save_pocket_model(folder, seed=0)
    return str(folder)


def _datasets(data: ScriptArguments, args: AdPOConfig) -> tuple[AnyDataset, AnyDataset | None]:
    splits, needs_labels = [], METHODS[args.method].needs_labels

    def load(name: str, split: str | None, preferred: Sequence[str] = HELD_OUT) -> AnyDataset:
        reading = {"split": split, "preferred_splits": preferred, "streaming": data.dataset_streaming}
        options = DataOptions.of(data, image_dir=data.image_dir, folders_are_classes=needs_labels, **reading)
        # The trainer decodes the images itself, so a stream's shuffle buffer holds them compressed.
        source = open_source(name, options)
        splits.append(source.split)
        return decoded(source, bool(data.dataset_streaming), decodes=False)

    train = (
        load(data.dataset_name, data.dataset_train_split, TRAINING)
        if data.dataset_name
        else quick_start.training_pictures(0)
    )
    held_out = None
    if data.eval_dataset_name:
        held_out = load(data.eval_dataset_name, data.dataset_test_split)
    elif args.eval_strategy != "no" or args.do_eval or args.eval_on_start:
        if data.dataset_name and (
            (splits[0] and data.dataset_test_split) or not Path(data.dataset_name).expanduser().exists()
        ):
            held_out = load(data.dataset_name, data.dataset_test_split or HELD_OUT[0])
        elif isinstance(train, IterableDataset):
            train, held_out = train.skip(data.eval_size), train
        else:
            size = min(data.eval_size, max(len(train) // 5, 1))
            train, held_out = train.train_test_split(size, seed=args.seed).values()
    if isinstance(train, IterableDataset):
        train = train.shuffle(args.seed, buffer_size=_SHUFFLE_BUFFER)
    if isinstance(held_out, IterableDataset):
        held_out = held_out.take(data.eval_size)
    elif held_out is not None:
        held_out = held_out.shuffle(args.seed).take(min(data.eval_size, len(held_out)))
    return train, held_out
