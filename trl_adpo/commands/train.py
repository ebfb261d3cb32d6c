"""What `trl-adpo train` and `examples/train.py` run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import IterableDataset
from joblib import cpu_count
from trl import ModelConfig, TrlParser, get_peft_config, get_quantization_config

from ..data import DataArguments, DataOptions, open_source
from ..data.loading import decoded
from ..data.splits import HELD_OUT, TRAINING
from ..demo import quick_start
from ..files import expanded, unused_folder
from ..models import load_processor
from ..options import option
from ..training import AdPOConfig, AdPOTrainer
from . import parse, with_checked_config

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


def run(arguments: Sequence[str]) -> None:
    defaults: dict[str, Any] = {"output_dir": str(unused_folder("trl-adpo-output"))}
    is_pocket = not _names_a_model(arguments)
    data, args, options = parse(
        "train",
        [ScriptArguments, AdPOConfig, ModelConfig],
        arguments,
        **defaults,
        **(quick_start.RECIPE if is_pocket else {}),
    )
    if not is_pocket and data.dataset_name is None:
        raise ValueError("Name the training photos with --dataset_name: a folder, a file or a Hub dataset.")
    _use_every_core(args)
    train_dataset, eval_dataset = _datasets(data, args)

    model = options.model_name_or_path or _pocket_model(args)
    chosen = {
        "revision": options.model_revision,
        "attn_implementation": options.attn_implementation,
        "dtype": options.dtype,
    }
    args.model_init_kwargs = {name: value for name, value in chosen.items() if value} | (args.model_init_kwargs or {})
    trainer = AdPOTrainer(
        model,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        processing_class=load_processor(expanded(data.processor_name_or_path)) if data.processor_name_or_path else None,
        quantization_config=get_quantization_config(options),
        peft_config=get_peft_config(options),
    )
    resume = args.resume_from_checkpoint
    trainer.train({"true": True, "false": False}.get(str(resume).lower(), resume))
    if eval_dataset is not None:
        trainer.evaluate()
    trainer.save_model()
    trainer.accelerator.print(f"Saved the hardened model to {args.output_dir}")
    trainer.accelerator.state.destroy_process_group()


def _use_every_core(args: AdPOConfig) -> None:
    """`accelerate launch` gives a process one thread, which suits a GPU and starves a lone CPU process."""
    launched = "ACCELERATE_DYNAMO_BACKEND" in os.environ
    if launched and args.device.type == "cpu" and args.world_size == 1 and torch.get_num_threads() == 1:
        torch.set_num_threads(cpu_count(only_physical_cores=True))


def _names_a_model(arguments: Sequence[str]) -> bool:
    arguments = with_checked_config([ScriptArguments, AdPOConfig, ModelConfig], arguments)
    parser = TrlParser([ModelConfig], add_help=False, allow_abbrev=False)
    return bool(parser.parse_args_and_config(arguments, return_remaining_strings=True)[0].model_name_or_path)


def _pocket_model(args: AdPOConfig) -> str:
    folder = Path(args.output_dir, "original")
    with args.main_process_first(local=False):
        if not (folder / "config.json").is_file():
            if args.deepspeed_plugin is not None:
                raise ValueError("Under DeepSpeed, name a model with --model_name_or_path.")
            quick_start.save_pocket_model(folder, seed=0)
    return str(folder)


def _datasets(data: ScriptArguments, args: AdPOConfig) -> tuple[Any, Any]:
    splits = []

    def load(name: str, split: str | None, preferred: Sequence[str] = HELD_OUT) -> Any:
        reading = {"split": split, "preferred_splits": preferred, "streaming": data.dataset_streaming}
        options = DataOptions.of(data, image_dir=data.image_dir, folders_are_classes=args.method == "tecoa", **reading)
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
