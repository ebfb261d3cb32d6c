"""AdPOTrainer: setting up, one training step, and evaluation."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from torch import Tensor
from transformers import set_seed
from transformers.trainer_utils import EvalLoopOutput

from ..agreement import same_words, word_overlap
from ..attacks.budget import levels
from ..images import undecoded
from ..models import load_processor, wrap
from ..models.chat import text_of
from ..models.loading import splits_images
from ..models.tower import find_tower
from .collator import DataCollatorForAdPO, Pairs
from .config import AdPOConfig, PairSettings
from .objective import ObjectiveTrainer
from .policy import choose_trained_weights, load_policy
from .rows import Rows, read_rows, require_a_readable_row
from .samples import log_samples
from .sharding import is_sharded


class AdPOTrainer(ObjectiveTrainer):
    """Hardens a vision-language model's vision tower with AdPO. It takes `DPOTrainer`'s arguments.

    A row needs `image`, or `images` with one. It may bring `prompt`, `adversarial_image`, `chosen` and `rejected`;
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
        if isinstance(model, Path):
            model = str(model)
        name = model if isinstance(model, str) else model.config.name_or_path
        args = args or AdPOConfig(f"{name.rstrip('/').split('/')[-1] or 'model'}-AdPO")
        _check_arguments(args, model, data_collator, compute_metrics, quantization_config)
        train_dataset = _checked_datasets(args, train_dataset, eval_dataset)

        loading = dict(args.model_init_kwargs or {})
        loading.setdefault("trust_remote_code", args.trust_remote_code)
        if isinstance(model, str):
            model = load_policy(model, args.device, quantization_config, **loading)
        find_tower(model)
        if not (is_sharded(model) or getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None)):
            model.to(args.device)  # before the first forward pass, as some attention kernels run nowhere else
        given_processor = processing_class or (data_collator.vlm.processor if data_collator else None)
        published_processor, processor = _processors(given_processor, name, args, loading)

        # DeepSpeed wants one dtype, and keeps float32 copies of the trained weights itself.
        upcast = args.deepspeed_plugin is None or not (args.bf16 or args.fp16)
        set_seed(args.seed)  # for LoRA's first weights
        model = choose_trained_weights(model, wrap(model, processor), peft_config, upcast)
        collator = _bound_collator(data_collator, args, model, processor, ref_model)
        if upcast and (args.bf16 or args.fp16):
            collator.vlm.autocast_dtype = torch.bfloat16 if args.bf16 else torch.float16

        super().__init__(
            model,
            published_processor,
            args=args,
            data_collator=collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processor,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self._reference_tower = collator.reference.tower
        self.skipped_images = 0
        self._samples: list[dict[str, str]] = []

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Workers only read. The attack waits for `compute_loss`, where it meets the weights of that step."""
        collator = self.data_collator
        self.data_collator: Any = partial(read_rows, max_side=collator.max_image_side)
        try:
            return super()._get_dataloader(undecoded(dataset), *args, **kwargs)
        finally:
            self.data_collator = collator

    def _set_signature_columns_if_needed(self) -> None:
        self._signature_columns = ["image", "images", "adversarial_image", "prompt", "chosen", "rejected"]

    def _prepare_for_training(self, *args: Any) -> Any:
        logs = [log for log in self.state.log_history if "num_tokens" in log]  # there are some after a resume
        last = logs[-1] if logs else {}
        self._total_train_tokens, self.skipped_images = last.get("num_tokens", 0), last.get("skipped_images", 0)
        return super()._prepare_for_training(*args)

    def compute_loss_context_manager(self) -> AbstractContextManager[None]:
        return nullcontext()  # each model call has its own autocast, so the attack and the losses stay in float32

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        collator = self.data_collator
        collator.seconds.clear()
        with collator.timed("step"):
            loss = super().training_step(*args, **kwargs)
        attack, generation, step = (collator.seconds[phase] for phase in ("attack", "generation", "step"))
        self.record_metrics(
            {"time/attack": attack, "time/generation": generation, "time/scoring": step - attack - generation}
        )
        return loss

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **_: Any) -> Any:
        """`inputs` is a batch from the trainer's loader, or from `DataCollatorForAdPO`."""
        rows: Any = inputs.get("rows")
        weight = float(rows is None or bool(rows.readable))
        keep_graph = rows is not None and not is_sharded(self.model)
        with self.whole_model(), torch.set_grad_enabled(keep_graph and torch.is_grad_enabled()):
            pairs = inputs.get("pairs") or self._pair(rows, self.state.global_step, self._current_epsilon())
            baseline = self._baseline(pairs, weight)

        metrics: dict[str, float] = {}

        def forward() -> Tensor:
            views = pairs.policy if keep_graph else self.vlm.view(pairs.pictures, pairs.prompts * 2)
            loss, measured = self._objective(pairs, baseline, views)
            metrics.update(measured if weight else {})
            return loss * weight

        loss = self.through_wrapper(model, forward)
        self._record_step(pairs, metrics, skipped=len(rows.slots) - len(rows.readable) if rows else 0)
        return (loss, metrics) if return_outputs else loss

    def _pair(self, rows: Rows, step: int, epsilon: float) -> Pairs:
        return self.data_collator.pair(rows.readable or [Rows.stand_in()], step, epsilon, self._scores_the_reference)

    def _current_epsilon(self) -> float:
        warmup = self.args.epsilon_warmup_steps
        warmup = warmup * self.state.max_steps if warmup < 1 else warmup
        if self.state.global_step + 1 >= warmup:
            return self.args.epsilon
        return math.ceil(levels(self.args.epsilon) * (self.state.global_step + 1) / warmup) / 255

    def _record_step(self, pairs: Pairs, metrics: dict[str, float], skipped: int) -> None:
        answers = zip(pairs.prompts, pairs.texts, pairs.texts[len(pairs) :], strict=False)
        samples = [
            {"prompt": text_of(prompt), "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in answers
        ]
        tokens = sum(
            len(view.inputs["input_ids"]) + len(answer)
            for view, answer in zip(pairs.policy, pairs.answers, strict=True)
        )
        self._samples = []
        for rank_metrics, rank_samples, rank_tokens, rank_skipped in gather_object(
            [(metrics, samples, tokens, skipped)]
        ):
            self.skipped_images += rank_skipped
            if rank_metrics:
                self.record_metrics(rank_metrics)
                self._samples += rank_samples
                self._total_train_tokens += rank_tokens

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(num_tokens=self._total_train_tokens, skipped_images=self.skipped_images)
        super().log(logs, start_time)
        if self._samples and self.args.log_completions and self.is_world_process_zero():
            log_samples(self._samples, self.state.global_step, self.args, self.callback_handler.callbacks)
        self._samples = []

    def evaluation_loop(
        self, dataloader: Any, description: str, *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        """The losses, and how well the model still gives the reference's clean answers, clean and under attack."""
        self.model.eval()
        if self.is_deepspeed_enabled and self.deepspeed is None and not is_sharded(self.model):
            self.model.to(self.args.device)
        self.callback_handler.eval_dataloader = dataloader
        totals: dict[str, float] = defaultdict(float)
        count = skipped = 0
        for batch in dataloader:
            for record in self.accelerator.gather_for_metrics(
                self._evaluate_rows(batch["rows"]), use_gather_object=True
            ):
                count, skipped = count + bool(record), skipped + (not record)
                for name, value in record.items():
                    totals[name] += value
            self.control: Any = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        if not count:
            raise ValueError("No images can be read from the evaluation dataset.")
        metrics = {name: total / count for name, total in totals.items()} | {"skipped_images": skipped}
        return EvalLoopOutput(
            None, None, {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}, count
        )

    @torch.no_grad()
    def _evaluate_rows(self, rows: Rows) -> list[dict[str, float]]:
        """One record a row, empty for an unreadable one."""
        with self.whole_model():
            pairs = self._pair(rows, step=-1, epsilon=self.args.epsilon)
            loss, metrics = self._objective(pairs, self._baseline(pairs, bool(rows.readable)), pairs.policy)
            count = len(pairs)
            answers = self.vlm.generate(pairs.reference[:count] + pairs.policy, self.args.max_completion_length)
        texts = [self.vlm.chat.decode(answer) for answer in answers]
        records = []
        for expected, clean, attacked in zip(texts, texts[count:], texts[2 * count :], strict=False):
            agreement = {
                "clean_agreement": float(same_words(clean, expected)),
                "attacked_agreement": float(same_words(attacked, expected)),
                "clean_overlap": word_overlap(clean, expected),
                "attacked_overlap": word_overlap(attacked, expected),
            }
            records.append({"loss": loss.item(), "agreement": sum(agreement.values()) / 4, **agreement, **metrics})
        return [records.pop(0) if row else {} for row in rows.slots]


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


def _checked_datasets(args: AdPOConfig, train_dataset: Any, eval_dataset: Any) -> Any:
    """Refuse bad data before the model is loaded, and return the training set."""
    if not isinstance(train_dataset, Dataset | IterableDataset):
        raise TypeError(
            f"`train_dataset` must come from `load_images` or `datasets`, not be a {type(train_dataset).__name__}."
        )
    if isinstance(train_dataset, IterableDataset) and args.max_steps <= 0:
        raise ValueError("A streamed dataset has no length. Set `max_steps`, or load it with `streaming=False`.")
    held_out: Iterable[Any] = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
    for dataset in held_out:
        if dataset is not None:
            require_a_readable_row(undecoded(dataset), "eval_dataset")
        if isinstance(dataset, IterableDataset):
            args.accelerator_config.dispatch_batches = False
    train_dataset = undecoded(train_dataset)
    require_a_readable_row(train_dataset, "train_dataset")
    return train_dataset


def _bound_collator(
    collator: DataCollatorForAdPO | None, args: AdPOConfig, model: Any, processor: Any, ref_model: Any
) -> DataCollatorForAdPO:
    defaults = vars(PairSettings())
    if collator is None:
        settings = {name: getattr(args, name) for name in defaults}
        return DataCollatorForAdPO(model, processor, ref_model, seed=args.seed, **settings)
    # A setting may be given in either place. Both end up with it, so the saved record is true.
    for name, value in collator.settings().items():
        changed = {value, getattr(args, name)} - {defaults[name]}
        if len(changed) > 1:
            raise ValueError(f"`{name}` is {getattr(args, name)!r} in `args` but {value!r} in `data_collator`.")
        for holder in (args, collator):
            setattr(holder, name, next(iter(changed), value))
    if ref_model is None and not hasattr(model, "peft_config"):
        ref_model = collator.reference.tower
    collator.bind(model, processor, ref_model)
    return collator
