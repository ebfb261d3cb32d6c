"""AdPOTrainer: checking the arguments, and setting up the model and the data."""

import copy
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from transformers import set_seed

from ..data import DataOptions, Source, open_source
from ..data.loading import for_loader
from ..files import expanded
from ..models import load_processor, wrap
from ..models.loading import splits_images
from ..models.tower import find_tower
from .baselines import Fare, Tecoa, class_names
from .collator import DataCollatorForAdPO
from .config import AdPOConfig, PairSettings
from .monitoring import MonitoringTrainer
from .policy import choose_trained_weights, load_policy
from .rows import NumberedRows, read_rows, require_usable_rows
from .sharding import count_weights, is_sharded


class AdPOTrainer(MonitoringTrainer):
    """Hardens a vision-language model's vision tower with AdPO. It takes `DPOTrainer`'s arguments.

    A row needs `image`, or `images` with one, and may be in any layout that `load_images` reads.
    It may bring `prompt`, `adversarial_image`, `chosen` and `rejected`;
    each replaces the step that would make it. Of `ref_model`, only the tower is used. `peft_config` puts LoRA on the
    tower alone, and `quantization_config` quantises the language model alone.
    """

    _tag_names = ["trl", "adpo"]  # noqa: RUF012
    _name = "AdPO"

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: AdPOConfig | None = None,
        data_collator: DataCollatorForAdPO | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        if isinstance(model, str | Path):
            model = expanded(model)
        name = model if isinstance(model, str) else model.config.name_or_path
        args = args or AdPOConfig(f"{name.rstrip('/').split('/')[-1] or 'model'}-AdPO")
        _check_arguments(args, model, data_collator, compute_metrics, quantization_config)
        source = _checked_datasets(args, train_dataset, eval_dataset)
        train_dataset, classes = for_loader(source), class_names(source) if args.method == "tecoa" else []

        loading = dict(args.model_init_kwargs or {})
        loading.setdefault("trust_remote_code", args.trust_remote_code)
        if isinstance(model, str):
            model = load_policy(model, args.device, quantization_config, **loading)
        args.suit_the_tower(count_weights(find_tower(model)))
        if not (is_sharded(model) or getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None)):
            model.to(args.device)  # before the first forward pass, as some attention kernels run nowhere else
        given_processor = processing_class or (data_collator.vlm.processor if data_collator else None)
        published_processor, processor = _processors(given_processor, name, args, loading)

        # DeepSpeed wants one dtype, and keeps float32 copies of the trained weights itself.
        upcast = args.deepspeed_plugin is None or not (args.bf16 or args.fp16)
        set_seed(args.seed)  # for LoRA's first weights
        model = choose_trained_weights(model, wrap(model, processor), peft_config, upcast)
        collator = _bound_collator(data_collator, args, model, processor, ref_model)
        require_usable_rows(train_dataset, "train_dataset", args.max_image_side, collator.check)
        if upcast and (args.bf16 or args.fp16):
            collator.vlm.autocast_dtype = torch.bfloat16 if args.bf16 else torch.float16
        baseline_method: Fare | Tecoa | None = Fare(collator) if args.method == "fare" else None
        if args.text_encoder is not None:
            baseline_method = Tecoa(collator, args.text_encoder, classes)

        super().__init__(
            model,
            published_processor,
            baseline_method=baseline_method,
            args=args,
            data_collator=collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processor,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self._reference_tower = collator.reference.tower

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Workers only read. The attack waits for `compute_loss`, where it meets the weights of that step."""
        collator = self.data_collator
        self.data_collator: Any = partial(read_rows, max_side=collator.max_image_side)
        try:
            if isinstance(dataset, Dataset | IterableDataset) and dataset is not self.train_dataset:
                dataset = for_loader(open_source(dataset, DataOptions(), "eval_dataset"))
            numbered = NumberedRows(dataset) if isinstance(dataset, Dataset) else dataset
            return super()._get_dataloader(numbered, *args, **kwargs)
        finally:
            self.data_collator = collator

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        return data_collator  # the reader decides which columns are used, whatever `remove_unused_columns` says


def _processors(given: Any, name: str, args: AdPOConfig, loading: dict[str, Any]) -> tuple[Any, Any]:
    """The processor to save with the model, and the one to train with."""
    if given is None and not name:
        raise ValueError("This model was not loaded from a name, so its processor must be given as `processing_class`.")
    published = given or load_processor(name, **loading)
    if splits_images(published) is None or (given and args.do_image_splitting is None):
        return published, published
    training = copy.deepcopy(published)
    training.image_processor.do_image_splitting = bool(args.do_image_splitting)
    return published, training


def _check_arguments(args: Any, model: Any, collator: Any, compute_metrics: Any, quantization_config: Any) -> None:
    if not isinstance(args, AdPOConfig):
        raise TypeError(f"`args` must be an AdPOConfig, not {type(args).__name__}.")
    if collator is not None and not isinstance(collator, DataCollatorForAdPO):
        raise TypeError("`data_collator` must be a DataCollatorForAdPO, or a subclass of it.")
    if compute_metrics is not None:
        raise ValueError("`compute_metrics` cannot be used with AdPO: there are no labels. See `evaluate()`'s metrics.")
    if not isinstance(model, str) and (quantization_config is not None or args.model_init_kwargs):
        raise ValueError("`quantization_config` and `model_init_kwargs` need the model's name, not a loaded model.")
    quantised = quantization_config is not None or getattr(model, "is_quantized", False)
    if quantised and args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3:
        raise ValueError("ZeRO-3 cannot shard a quantised model. Use DDP.")


def _checked_datasets(args: AdPOConfig, train_dataset: Any, eval_dataset: Any) -> Source:
    """Refuse bad data before the model is loaded, and say what is used of the training set."""
    if not isinstance(train_dataset, Dataset | IterableDataset):
        raise TypeError(
            f"`train_dataset` must come from `load_images` or `datasets`, not be a {type(train_dataset).__name__}."
        )
    if isinstance(train_dataset, IterableDataset) and args.max_steps <= 0:
        raise ValueError("A streamed dataset has no length. Set `max_steps`, or load it with `streaming=False`.")
    held_out: Iterable[Any] = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
    for dataset in held_out:
        if dataset is not None:
            require_usable_rows(for_loader(open_source(dataset, DataOptions(), "eval_dataset")), "eval_dataset", None)
        if isinstance(dataset, IterableDataset):
            args.accelerator_config.dispatch_batches = False
    source = open_source(train_dataset, DataOptions(folders_are_classes=args.method == "tecoa"), "train_dataset")
    require_usable_rows(for_loader(source), "train_dataset", None)
    has_prompts = any(role in source.layout for role in ("prompt", "question", "messages"))
    asked = "" if has_prompts else f" with the prompt {args.prompt!r}"
    source.announce(source.layout.roles_to_train(args.method), f"to train{asked}")
    return source


def _bound_collator(
    collator: DataCollatorForAdPO | None, args: AdPOConfig, model: Any, processor: Any, ref_model: Any
) -> DataCollatorForAdPO:
    defaults = vars(PairSettings())
    if collator is None:
        settings = {name: getattr(args, name) for name in defaults}
        return DataCollatorForAdPO(model, processor, ref_model, seed=args.seed, **settings)
    # A setting may be given in either place. Both end up with it, so the saved record is true.
    for name, value in collator.settings().items():
        changed = [each for each in (value, getattr(args, name)) if each != defaults[name]]
        if changed and changed[0] != changed[-1]:
            raise ValueError(f"`{name}` is {getattr(args, name)!r} in `args` but {value!r} in `data_collator`.")
        for holder in (args, collator):
            setattr(holder, name, next(iter(changed), value))
    if ref_model is None and not hasattr(model, "peft_config"):
        ref_model = collator.reference.tower
    collator.bind(model, processor, ref_model)
    return collator
