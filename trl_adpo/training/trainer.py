"""AdPOTrainer: its set-up, one step, and the collaborators that it hands the rest to."""

import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
from accelerate.utils import gather_object
from huggingface_hub import CommitInfo
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, ProcessorMixin, TrainerCallback, set_seed
from transformers.trainer_utils import TrainOutput, speed_metrics

from ..data.loading import for_loader
from ..data.source import AnyDataset
from ..files import Json, expanded
from ..models.devices import quickest_attention
from ..models.footprint import footprint
from ..shipping.artefact import HardenedTower
from ..shipping.card import Artefact, CardDetails
from ..shipping.parts import TowerPart, read_adapter_config
from . import preparation, recipe
from .attack import TrainingAttack
from .checkpoints import Checkpoints, find_checkpoint
from .clean_floor import hold_clean_floor
from .collator import DataCollatorForAdPO
from .config import AdPOConfig
from .console import shorten_log_lines
from .crops import shown
from .defaults import settle_tiles
from .history import History
from .methods import METHODS, Method
from .methods.adpo import AdPO
from .methods.pairs import Examples
from .monitor import Monitor
from .offered_texts import offer_texts
from .patch_filter import filter_patches, fit_filter, settle_filter
from .policy import compile_tower
from .publishing import Publisher
from .rows import STAND_IN, Row, Rows, require_usable_rows
from .saving import Saver
from .step_log import StepLog, StepReport
from .stopwatch import Stopwatch
from .trl_compat import HookedDPOTrainer
from .validation import validate


class AdPOTrainer(HookedDPOTrainer):
    """Hardens the vision tower of a vision-language model, a CLIP or a SigLIP. It takes `DPOTrainer`'s arguments.

    Args:
        model: A model's name or folder, or a loaded model.
        ref_model: The original model, of which only the tower is used. By default the tower is copied.
        args: The settings. The trainer works on a copy.
        data_collator: A `DataCollatorForAdPO`, or a subclass that overrides `pair`.
        train_dataset: Rows with an `image`, in any layout that `load_images` reads. A row may bring `prompt`,
            `adversarial_image`, `chosen` and `rejected`, and each replaces the step that would make it.
        eval_dataset: Held-out rows, or a dict of such sets. The run checks itself on these, or on the first set.
        processing_class: The processor. By default it is loaded by the model's name.
        compute_metrics: Not available, as there are no logits and labels to give it.
        callbacks: More `TrainerCallback`s.
        optimizers: An optimizer and a scheduler, in place of those that `args` describes.
        quantization_config: Quantises the language model alone.
        peft_config: Puts LoRA on the tower alone.

    Example:
        >>> trainer = AdPOTrainer(model, args=AdPOConfig("hardened"), train_dataset=load_images("photos/"))
        >>> trainer.train()
        >>> trainer.save_model()
    """

    args: AdPOConfig
    data_collator: DataCollatorForAdPO  # type: ignore[assignment]

    def __init__(
        self,
        model: str | Path | PreTrainedModel | PeftModel,
        ref_model: PreTrainedModel | None = None,
        args: AdPOConfig | None = None,
        data_collator: DataCollatorForAdPO | None = None,
        train_dataset: AnyDataset | None = None,
        eval_dataset: AnyDataset | dict[str, AnyDataset] | None = None,
        processing_class: ProcessorMixin | None = None,
        compute_metrics: None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        model = expanded(model) if isinstance(model, str | Path) else model
        name = model if isinstance(model, str) else model.config.name_or_path
        args = preparation.own_settings(args, name, data_collator)
        if checkpoint := find_checkpoint(args.resume_from_checkpoint, args.output_dir):
            recipe.adopt_recipe(args, checkpoint, recipe.FIXED_BY_DEEPSPEED if args.deepspeed else ())
            if peft_config is None and TowerPart(checkpoint).is_adapter and not isinstance(model, PeftModel):
                peft_config = read_adapter_config(checkpoint, trainable=True)
        preparation.check_arguments(args, model, data_collator, compute_metrics, quantization_config)
        self.data = preparation.training_data(args, train_dataset)
        self.monitor = Monitor(self, *preparation.check_photos(self.data, eval_dataset))
        preparation.suit_the_kind_of_model(args, model, self.data, checkpoint is not None)

        model = preparation.loaded(args, model, quantization_config)
        given_processor = processing_class or (data_collator.vlm.processor if data_collator else None)
        published_processor, processor = preparation.processors(args, given_processor, name)
        settle_tiles(args, published_processor, processor, checkpoint is not None)
        model = preparation.trainable(args, model, processor, peft_config)
        collator = preparation.bound_collator(args, data_collator, model, processor, ref_model)
        rows = for_loader(self.data)
        require_usable_rows(rows, "train_dataset", args.max_image_side, collator.prompts.check)

        self.vlm, self.stopwatch, self.history = collator.vlm, Stopwatch(args.device), History.starting_from(name)
        self.vlm.autocast_dtype = preparation.autocast_dtype(args)
        settle_filter(args, self.vlm, checkpoint is not None)
        offer_texts(args, self.vlm, self.data)
        self.method: Method = METHODS[args.method](args, collator, self.data)
        self.saver, self.checkpoints = Saver(args, model, collator, published_processor), Checkpoints(self)
        self.publisher = Publisher(self, type(optimizers[0]).__name__ if optimizers[0] else None)
        self.step_log = StepLog(self)
        self._batches_in_step, self._longest_row = 0, footprint(self.vlm).longest_row
        if args.torch_compile:
            compile_tower(self.vlm.tower, args.torch_compile_backend, args.torch_compile_mode)
        super().__init__(
            model,
            args,
            data_collator=collator,
            train_dataset=rows,
            eval_dataset=eval_dataset,
            processing_class=processor,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self.reference_tower = collator.reference.tower
        shorten_log_lines(self.callback_handler)

    @property
    def check(self) -> Json | None:
        """The scores of the run's last check, as `tower.json` keeps them. Its `collapse` is `None` for a sound run."""
        return self.monitor.summary()

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: object) -> TrainOutput:
        """Train, and end with a table of the model beside the original.

        Args:
            resume_from_checkpoint: A checkpoint, or `True` for the latest. By default the setting of that name.
                The run goes on under the checkpoint's recipe, and a setting that conflicts with it is refused.

        Raises:
            TrainingFailedError: The run diverged.
        """
        wanted = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        checkpoint = find_checkpoint(wanted, self.args.output_dir)
        if checkpoint:
            self._resume(checkpoint)
        with self.saver.claimed(self.args.output_dir, self.history.id):
            self.step_log.begin(checkpoint)
            self.monitor.reset()
            self._batches_in_step, self.history.floor = 0, {}
            output = super().train(checkpoint and str(checkpoint), **kwargs)
            self.publisher.uploader.wait()
            self.history.divergence.require_progress(self.args, self.history.steps)
            if self.args.clean_floor and not (self.monitor.current() or {}).get("collapse"):  # a blend would hide that
                self.history.floor = hold_clean_floor(self)
            self.monitor.finish()
        return output

    def training_step(self, model: nn.Module, inputs: Json, num_items_in_batch: Tensor | None = None) -> Tensor:
        attention = quickest_attention(self.vlm.model, self.args.device, self._attention_dtype, self._longest_row)
        with self.stopwatch.timing("step"), attention:
            loss = super().training_step(model, inputs, num_items_in_batch)
        self._batches_in_step = 0 if self.accelerator.sync_gradients else self._batches_in_step + 1
        self.step_log.add_times(self.stopwatch.take())
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Json, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor | tuple[Tensor, dict[str, float]]:
        """`inputs` is a batch from the trainer's loader, or from `DataCollatorForAdPO`."""
        rows = self._usable(inputs["rows"]) if "rows" in inputs else None
        if rows is None:
            return self._loss(model, inputs["pairs"], None, return_outputs)
        step = self.state.global_step, self.state.max_steps
        with shown(self.vlm, rows.readable or [STAND_IN], self.args, *step) as views:
            return self._loss(model, views, rows, return_outputs)

    def _loss(
        self, model: nn.Module, given: list[Row] | Examples, rows: Rows | None, return_outputs: bool
    ) -> Tensor | tuple[Tensor, dict[str, float]]:
        attack = self.attack_at(self.state.global_step)
        with self.whole_model():
            if isinstance(given, list):
                batch = self.method.prepare(given, attack)
            elif isinstance(self.method, AdPO):
                batch = self.method.batch_of(given)
            else:
                raise ValueError(
                    f"`method={self.args.method!r}` uses no pairs. Pass a batch from the trainer's loader."
                )
        weight, metrics = float(rows is None or bool(rows.readable)), {}

        def forward() -> Tensor:
            loss, measured = self.method.loss(batch)
            metrics.update(measured)
            # A loss that is not finite gets such a gradient too, which is what every backend leaves a step out for.
            return loss * torch.where(loss.detach().isfinite(), weight, torch.nan)

        loss = self.through_wrapper(model, forward)
        report = StepReport.of(self.method, batch, rows, attack, metrics)
        for each in gather_object([report]):
            self.step_log.add(each)
            self.history.guard.observe(each.rises)
        return (loss, report.metrics) if return_outputs else loss

    def attack_at(self, step: int | None) -> TrainingAttack:
        """The training attack of a step. `None` stands for evaluation, which has the whole budget."""
        args, guard = self.args, self.history.guard
        attack = partial(TrainingAttack, self.vlm, self.stopwatch, steps=guard.steps(args), seed=args.seed)
        if step is None:
            return attack(args.epsilon, step_size=guard.step_size(args), training_step=-1)
        epsilon = guard.epsilon(args, step, self.state.max_steps)
        longer = guard.longer_steps(args, step, self.state.max_steps)
        return attack(epsilon, step_size=guard.step_size(args), training_step=step, longer_steps=longer)

    def before_first_step(self) -> None:
        band = fit_filter(self)  # it may refuse the data, so it comes before the long check of the original
        self.monitor.begin()
        filter_patches(self.vlm.tower, band)

    def before_update(self, gradient_norm: float) -> None:
        history, step = self.history, self.state.global_step + 1
        history.divergence.watch(self.args, self.model, step, gradient_norm)
        history.steps += 1
        if (share := history.guard.decide(self.args, step)) is not None:
            self.record_metrics({"attack/share": share})

    def after_update(self) -> None:
        self.monitor.consider()

    def evaluate(
        self,
        eval_dataset: AnyDataset | dict[str, AnyDataset] | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Score a whole held-out set, clean and under the check's attack. docs/training.md lists the metrics."""
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if dataset is None:
            raise ValueError("`evaluate` needs an `eval_dataset`.")
        if isinstance(dataset, dict):
            each = (self.evaluate(rows, ignore_keys, f"{metric_key_prefix}_{name}") for name, rows in dataset.items())
            return {name: value for metrics in each for name, value in metrics.items()}
        nn.Module.train(self.model, False)  # `eval` would pick any Hub kernels' forms that have no backward pass
        started, measured = time.time(), validate(self, preparation.held_out_rows(dataset))
        metrics = speed_metrics(metric_key_prefix, started, num_samples=measured.pop("samples"))
        metrics |= {f"{metric_key_prefix}_{name}": value for name, value in measured.items()}
        self.stopwatch.take()
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)  # type: ignore[has-type]
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self.step_log.totals())
        super().log(logs, start_time)
        self.step_log.show_samples()

    def save_checkpoint(self) -> None:
        self.publisher.checkpoint()

    def load_checkpoint(self, folder: Path) -> None:
        self.checkpoints.load(folder)
        self.history = History.of(HardenedTower.load_record(folder), self.history.id)

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the whole model with any adapter merged, the tower in `tower/`, and any adapter in `adapter/`.

        Args:
            output_dir: By default that of `args`. A folder that holds another run's model is refused.

        Raises:
            TrainingFailedError: The weights are not finite, or `push_to_hub` is set and the run has collapsed.
        """
        folder = output_dir or self.args.output_dir
        if not self.args.push_to_hub or _internal_call:
            self.publisher.save(folder, CardDetails())
        elif upload := self.publisher.push(folder, "model", "Model save", CardDetails()):
            upload.result()

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        artefact: Artefact = "model",
        **card: str | Path | list[str] | None,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save, then upload in one commit. No other file in `output_dir` is uploaded.

        Args:
            commit_message: The commit's message.
            blocking: Whether to wait for the upload.
            token: A Hub token, in place of `hub_token`.
            revision: A branch, which is created if it is new.
            private: Whether a new repository is private.
            artefact: `model`, `tower` or `adapter`.
            **card: The arguments of `create_model_card`.

        Raises:
            TrainingFailedError: The run has collapsed. It is saved, and nothing is uploaded.

        Example:
            >>> trainer.push_to_hub(artefact="tower", results="report/results.json")
        """
        if artefact not in ("model", "adapter", "tower"):
            raise ValueError(f"`artefact` must be 'model', 'adapter' or 'tower', not {artefact!r}.")
        if artefact == "adapter" and not isinstance(self.model, PeftModel):
            raise ValueError("There is no adapter to push: this trainer was built without `peft_config`.")
        details = self.saver.card_details(**card)  # type: ignore[arg-type]
        upload = self.publisher.push(self.args.output_dir, artefact, commit_message, details, token, revision, private)
        return upload.result() if upload and blocking else upload

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        results: str | Path | None = None,
    ) -> None:
        """Write the card to `output_dir`. It is `README.md`, or `MODEL_CARD.md` where the user has written that.

        Args:
            model_name: The card's title.
            dataset_name: The training data's name on the Hub.
            tags: More tags.
            results: An evaluation's folder or `results.json`. Only the scores of exactly these weights are taken.
        """
        self.publisher.card(self.saver.card_details(model_name, dataset_name, tags, results))

    @property
    def _attention_dtype(self) -> torch.dtype | None:
        """`None` leaves the attention as it is, as it must be where the user chose it."""
        is_chosen = "attn_implementation" in (self.args.model_init_kwargs or {})
        return None if is_chosen else self.vlm.autocast_dtype

    def _usable(self, rows: Rows) -> Rows:
        args = self.args
        first = (self._batches_in_step * args.world_size + args.process_index) * args.per_device_train_batch_size
        for position, row in enumerate(rows.slots, first):
            if row is not None:
                row.position = position
                if row.inputs:
                    self.vlm.preprocess.remember(row.pixels, row.inputs)
        return self.data_collator.prompts.usable(rows)

    def _resume(self, checkpoint: Path) -> None:
        self.checkpoints.read(checkpoint)
        fixed = (*recipe.FIXED_ONCE_BUILT, *(recipe.FIXED_BY_DEEPSPEED if self.is_deepspeed_enabled else ()))
        offered = self.args.texts, self.args.templates, self.args.method
        if recipe.adopt_recipe(self.args, checkpoint, fixed):
            set_seed(self.args.seed)
            self.follow_settings()
            self.vlm.autocast_dtype = preparation.autocast_dtype(self.args)
            if offered != (self.args.texts, self.args.templates, self.args.method):
                offer_texts(self.args, self.vlm, self.data)
            if type(self.method) is not METHODS[self.args.method]:
                self.method = METHODS[self.args.method](self.args, self.data_collator, self.data)
        # A checkpoint that is resumed into another folder starts a run of its own there.
        run_id = HardenedTower.load_record(checkpoint).run_id
        if run_id in self.saver.folder(self.args.output_dir).runs():
            self.history.id = run_id
