"""From `AdPOTrainer`'s arguments to checked data, a model whose tower can be trained, and its collator."""

import copy

import torch
from datasets import Dataset, IterableDataset
from peft import PeftConfig, PeftModel
from transformers import BitsAndBytesConfig, PreTrainedModel, ProcessorMixin, set_seed

from ..data import DataOptions, Source, open_source
from ..data.loading import for_loader
from ..data.source import AnyDataset
from ..data.texts import require_no_conversation
from ..files import Json
from ..models import load_processor, wrap
from ..models.gradient_check import cut_gradient
from ..models.loading import is_matcher, require_whole_model, splits_images
from ..models.tower import find_tower
from .collator import DataCollatorForAdPO
from .config import AdPOConfig
from .defaults import settle_kind
from .methods import METHODS
from .methods.adpo import AdPO
from .offered_texts import roles_for_texts
from .policy import choose_trained_weights, load_policy
from .rows import require_usable_rows
from .sharding import count_weights, gathered, is_sharded

type Model = PreTrainedModel | PeftModel


def own_settings(args: AdPOConfig | None, model_name: str, collator: DataCollatorForAdPO | None) -> AdPOConfig:
    """The trainer's copy. A setting may be given to the collator or in `args`, and from here on it alone holds it."""
    args = args or AdPOConfig(f"{model_name.rstrip('/').split('/')[-1] or 'model'}-AdPO")
    if not isinstance(args, AdPOConfig):
        raise TypeError(f"`args` must be an AdPOConfig, not {type(args).__name__}.")
    if collator is not None and not isinstance(collator, DataCollatorForAdPO):
        raise TypeError("`data_collator` must be a DataCollatorForAdPO, or a subclass of it.")
    args = args.for_one_trainer()
    for name, value in collator.given_settings.items() if collator else ():
        if args.is_given(name) and getattr(args, name) != value:
            raise ValueError(f"`{name}` is {getattr(args, name)!r} in `args` but {value!r} in `data_collator`.")
        setattr(args, name, value)
        args.mark_given([name])
    args.check()
    return args


def check_arguments(
    args: AdPOConfig,
    model: str | Model,
    collator: DataCollatorForAdPO | None,
    compute_metrics: object,
    quantization_config: BitsAndBytesConfig | None,
) -> None:
    if collator is not None and type(collator).__call__ is not DataCollatorForAdPO.__call__:
        raise ValueError(
            f"`data_collator` overrides `__call__`, which the trainer would never call: it attacks inside the step. "
            f"Let {type(collator).__name__} override `pair` instead, or give the dataset a transform."
        )
    is_subclass = collator is not None and type(collator).pair is not DataCollatorForAdPO.pair
    if is_subclass and not issubclass(METHODS[args.method], AdPO):
        raise ValueError(f"`data_collator` overrides `pair`, and `method={args.method!r}` makes no pairs.")
    if compute_metrics is not None:
        raise ValueError("`compute_metrics` cannot be used with AdPO: there are no labels. See `evaluate()`'s metrics.")
    if not isinstance(model, str) and (quantization_config is not None or args.model_init_kwargs):
        raise ValueError("`quantization_config` and `model_init_kwargs` need the model's name, not a loaded model.")
    quantised = quantization_config is not None or getattr(model, "is_quantized", False)
    if quantised and args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3:
        raise ValueError("ZeRO-3 cannot shard a quantised model. Use DDP.")


def training_data(args: AdPOConfig, dataset: AnyDataset | None) -> Source:
    """Refuse bad data before the model is loaded."""
    if not isinstance(dataset, Dataset | IterableDataset):
        raise TypeError(
            f"`train_dataset` must come from `load_images` or `datasets`, not be a {type(dataset).__name__}."
        )
    if isinstance(dataset, IterableDataset) and args.max_steps <= 0:
        raise ValueError("A streamed dataset has no length. Set `max_steps`, or load it with `streaming=False`.")
    method = METHODS[args.method]
    source = open_source(dataset, DataOptions(folders_are_classes=method.needs_labels), "train_dataset")
    require_usable_rows(for_loader(source), "train_dataset", None)
    method.check_data(source)
    return source


def suit_the_kind_of_model(args: AdPOConfig, model: str | Model, data: Source, is_resumed: bool) -> None:
    """Settle what differs for a CLIP or SigLIP before any weight is loaded, and say what is used of the data."""
    config = require_whole_model(model, **_loading_arguments(args)) if isinstance(model, str) else model.config
    roles, purpose = METHODS[args.method].roles(data.layout), "to train"
    settle_kind(args, data, is_matcher(config), is_resumed)
    if is_matcher(config):
        require_no_conversation(data)
        roles = roles | roles_for_texts(args, data)
    elif not any(role in data.layout for role in ("prompt", "question", "messages")):
        purpose += f" with the prompt {args.prompt!r}"
    data.announce(roles, purpose)


def held_out_rows(dataset: AnyDataset) -> AnyDataset:
    rows = for_loader(open_source(dataset, DataOptions(), "eval_dataset"))
    require_usable_rows(rows, "eval_dataset", None)
    return rows


def check_photos(data: Source, eval_dataset: AnyDataset | dict[str, AnyDataset] | None) -> tuple[AnyDataset, bool]:
    """The rows that the run checks itself on, and whether they are held out. Every held-out set is tried now."""
    sets = eval_dataset.values() if isinstance(eval_dataset, dict) else [] if eval_dataset is None else [eval_dataset]
    held_out = list(map(held_out_rows, sets))
    return (held_out[0], True) if held_out else (for_loader(data), False)


def loaded(args: AdPOConfig, model: str | Model, quantization_config: BitsAndBytesConfig | None) -> Model:
    policy: Model = model
    if isinstance(model, str):
        policy = load_policy(model, args.device, quantization_config, _loading_arguments(args))
    args.suit_the_tower(count_weights(find_tower(policy)), is_matcher(policy.config))
    if not (is_sharded(policy) or getattr(policy, "is_quantized", False) or getattr(policy, "hf_device_map", None)):
        policy.to(args.device)  # before the first forward pass, as some attention kernels run nowhere else
    return policy


def processors(args: AdPOConfig, given: ProcessorMixin | None, name: str) -> tuple[ProcessorMixin, ProcessorMixin]:
    """The processor to save with the model, and the one to train with."""
    if given is None and not name:
        raise ValueError("This model was not loaded from a name, so its processor must be given as `processing_class`.")
    published = given or load_processor(name, **_loading_arguments(args))
    if splits_images(published) is None or (given and args.do_image_splitting is None):
        return published, published
    training = copy.deepcopy(published)
    training.image_processor.do_image_splitting = bool(args.do_image_splitting)
    return published, training


def trainable(args: AdPOConfig, model: Model, processor: ProcessorMixin, peft_config: PeftConfig | None) -> Model:
    set_seed(args.seed)  # for LoRA's first weights
    vlm = wrap(model, processor)
    vlm.autocast_dtype = autocast_dtype(args) if vlm.uses_flash_attention else None
    model = choose_trained_weights(model, vlm, peft_config, upcast=not _is_cast_whole(args))
    with gathered(model):
        if cut := cut_gradient(vlm, is_dead_cut=True):
            raise ValueError(f"This model cannot be hardened: {cut}.")
    return model


def autocast_dtype(args: AdPOConfig) -> torch.dtype | None:
    return None if _is_cast_whole(args) else torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def bound_collator(
    args: AdPOConfig,
    collator: DataCollatorForAdPO | None,
    model: Model,
    processor: ProcessorMixin,
    ref_model: Model | None,
) -> DataCollatorForAdPO:
    if collator is None:
        collator = DataCollatorForAdPO(model, processor, ref_model)
        collator.follow(args)
        return collator
    if ref_model is None and not isinstance(model, PeftModel):
        ref_model = collator.reference.tower
    collator.bind(model, processor, ref_model)
    collator.follow(args)
    return collator


def _is_cast_whole(args: AdPOConfig) -> bool:
    """DeepSpeed wants one dtype, and keeps float32 copies of the trained weights itself."""
    return args.deepspeed_plugin is not None and bool(args.bf16 or args.fp16)


def _loading_arguments(args: AdPOConfig) -> Json:
    return {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
