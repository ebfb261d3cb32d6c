"""Every use of TRL's and Trainer's private names. They change between releases, so both versions are bounded."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset, IterableDataset
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import GenerationConfig, PreTrainedModel
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer_callback import ExportableState
from trl import DPOConfig, DPOTrainer
from trl.models.utils import _ForwardRedirection, add_hooks, remove_hooks

from ..models import Scores
from ..models.devices import sent
from .rows import NumberedRows, read_rows
from .sharding import gathered, is_sharded

_LOSS_SETTINGS = ("beta", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef", "label_smoothing")


def use_one_gpu(args: DPOConfig) -> None:
    """Trainer would use DataParallel, which TRL refuses."""
    args._n_gpu = 1


def dpo_loss(
    args: DPOConfig, policy: Scores, reference_log_probs: Tensor, terms: Sequence[tuple[str, float]]
) -> tuple[Tensor, dict[str, float]]:
    """TRL's own loss and metrics for these weighted loss types, on scores of chosen rows and then rejected rows."""
    with torch.no_grad():
        log_probs = policy.logits.log_softmax(-1)
        fixed = [
            *(reference_log_probs, policy.mask, policy.logits.argmax(-1) == policy.ids, policy.logits.mean(-1)),
            torch.special.entr(log_probs.exp()).sum(-1),
            (2 * log_probs).logsumexp(-1) if args.use_weighting else policy.mask,
        ]
    # TRL reads some forty numbers one by one, so it gets them on the CPU in one copy.
    own, *others = torch.stack([policy.log_probs, *(each.float() for each in fixed)]).cpu()
    reference, mask, is_top1, mean_logits, entropy, log_sum_sq_probs = (each.detach() for each in others)
    outputs = SimpleNamespace(
        log_probs=own,
        entropy=entropy,
        mean_logits=mean_logits,
        is_top1=is_top1.bool(),
        log_sum_sq_probs=log_sum_sq_probs,
    )
    trainer = SimpleNamespace(
        **{name: getattr(args, name) for name in (*_LOSS_SETTINGS, "use_weighting")},
        args=args,
        loss_types=[name for name, _ in terms],
        loss_weights=[weight for _, weight in terms],
        model=_NoModel().eval(),
        ref_model=lambda **_: SimpleNamespace(log_probs=reference),
        # Ranks can hold different numbers of rows, so metrics are merged later, by the trainer.
        accelerator=SimpleNamespace(device=own.device, gather=_same, gather_for_metrics=_same),
        aux_loss_enabled=False,
        precompute_ref_logps=False,
        _metrics={"eval": defaultdict(list)},
        _total_train_tokens=0,
    )
    # TRL shifts its inputs by one: the added column stands for the prompt.
    mask = nn.functional.pad(mask.long(), (1, 0))
    loss = DPOTrainer._compute_loss(trainer, lambda **_: outputs, {"input_ids": mask, "completion_mask": mask}, False)
    metrics = {name: values[0] for name, values in trainer._metrics["eval"].items() if name != "num_tokens"}
    return sent(torch.as_tensor(loss), policy.ids.device), metrics


class HookedDPOTrainer(DPOTrainer, ABC):
    """`DPOTrainer` with its private extension points given plain names. It holds no logic of AdPO's."""

    _tag_names = ["trl", "adpo"]  # noqa: RUF012
    _name = "AdPO"

    def __init__(self, model: PreTrainedModel | PeftModel, args: DPOConfig, **kwargs: object) -> None:
        base = model.get_base_model() if isinstance(model, PeftModel) else model
        loading, args.model_init_kwargs = args.model_init_kwargs, None  # used already; TRL would warn that they are not
        self.reference_tower: nn.Module | None = None
        with _left_as_it_is(base), _not_compiled_whole(args):
            # Any `ref_model` stops TRL from loading a second model. The property below hides it from the rest.
            super().__init__(model=model, ref_model=nn.Module(), args=args, **kwargs)
        args.model_init_kwargs = loading
        if not args.fp16:  # each model call has its own autocast, and only float16 needs accelerate's loss scaling
            self.accelerator.native_amp = False

    @abstractmethod
    def before_first_step(self) -> None:
        """The model is wrapped and any checkpoint is loaded. It may be called again in later epochs."""

    @abstractmethod
    def before_update(self, gradient_norm: float) -> None:
        """The gradients are whole. DeepSpeed has made its update already, unless they are not finite."""

    @abstractmethod
    def after_update(self) -> None:
        """Before the step is logged, evaluated or saved. It is called again when an epoch ends."""

    @abstractmethod
    def save_checkpoint(self) -> None: ...

    @abstractmethod
    def load_checkpoint(self, folder: Path) -> None: ...

    @property
    def ref_model(self) -> nn.Module | None:
        """The frozen tower, or `None` with LoRA. It is never sharded: each rank attacks and generates on its own."""
        return self.reference_tower

    @ref_model.setter
    def ref_model(self, _: nn.Module | None) -> None:
        pass

    def record_metrics(self, metrics: dict[str, float], replacing: bool = False) -> None:
        """TRL averages these until its next training log."""
        for name, value in metrics.items():
            self._metrics["train"][name] = [value] if replacing else [*self._metrics["train"][name], value]

    def follow_settings(self) -> None:
        """Trainer copies these out of `args` when it is built, and a resume may change them after that."""
        self._train_batch_size = self.args.train_batch_size
        self.accelerator.dataloader_config.data_seed = self.args.data_seed

    def through_wrapper[Result](self, wrapper: nn.Module, function: Callable[[], Result]) -> Result:
        """Run `function` as the wrapped model's forward pass, which DDP and DeepSpeed need in order to sync."""
        if wrapper is self.model:
            return function()
        # DDP cannot scatter an empty list of arguments.
        return _ForwardRedirection()(wrapper, self.model, lambda _: function(), None)

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        """Under ZeRO-3, gather the weights and pause its hooks, so that ranks may do different amounts of work."""
        if not is_sharded(self.model):
            yield
            return
        with gathered(self.model):
            remove_hooks(self.model_wrapped)
            # TRL leaves the outermost hook, which talks to the other ranks at the start of each forward pass.
            outermost = self.model._forward_pre_hooks.copy()
            self.model._forward_pre_hooks.clear()
            try:
                yield
            finally:
                self.model._forward_pre_hooks.update(outermost)
                add_hooks(self.model_wrapped)

    def write_training_state(self, folder: Path) -> None:
        """All of a checkpoint but its weights and `trainer_state.json`. Every rank must call this."""
        self.store_flos()
        if not self.args.save_only_model:
            with self._frozen_weights_left_out():
                self._save_optimizer_and_scheduler(str(folder))
            self._save_scaler(str(folder))
            self._save_rng_state(str(folder))
        states = defaultdict(list)
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                states[type(callback).__name__].append(callback.state())
        self.state.stateful_callbacks = {name: each if len(each) > 1 else each[0] for name, each in states.items()}

    def load_deepspeed_state(self, folder: Path) -> None:
        deepspeed_load_checkpoint(self.model_wrapped, str(folder), load_module_strict=False)

    def compute_loss_context_manager(self) -> AbstractContextManager[None]:
        return nullcontext()  # the attack and the losses stay in float32

    @contextmanager
    def _frozen_weights_left_out(self) -> Iterator[None]:
        if not self.is_deepspeed_enabled:
            yield
            return
        engine = self.model_wrapped
        engine.save_checkpoint = partial(engine.save_checkpoint, exclude_frozen_parameters=True)
        try:
            yield
        finally:
            del engine.save_checkpoint

    def _get_dataloader(self, dataset: Dataset | IterableDataset, *args: object, **kwargs: object) -> DataLoader:
        """Workers only read. The attack waits for `compute_loss`, where it meets the weights of that step."""
        collator = self.data_collator  # type: ignore[has-type]
        self.data_collator = partial(read_rows, max_side=self.args.max_image_side, preprocess=collator.vlm.preprocess)
        try:
            numbered = NumberedRows(dataset) if isinstance(dataset, Dataset) else dataset
            return super()._get_dataloader(numbered, *args, **kwargs)
        finally:
            self.data_collator = collator

    def _get_collator_with_removed_columns[Result](
        self, data_collator: Result, description: str | None = None
    ) -> Result:
        return data_collator  # the reader decides which columns are used, whatever `remove_unused_columns` says

    def _prepare_for_training(
        self, max_steps: int, loader: DataLoader, checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader]:
        if not self.is_deepspeed_enabled:
            return super()._prepare_for_training(max_steps, loader, checkpoint)
        prepared = super()._prepare_for_training(max_steps, loader, None)  # it would ask for the frozen weights too
        if checkpoint:
            self.load_checkpoint(Path(checkpoint))
            self._load_optimizer_and_scheduler(checkpoint)
        return prepared

    def _run_epoch(self, **kwargs: object) -> None:
        if self.state.global_step >= self.state.max_steps:  # Trainer would take one more step of a finished run
            self.control.should_training_stop = True
            return
        self.before_first_step()
        super()._run_epoch(**kwargs)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | float | None = None) -> Tensor | float | None:
        norm = super()._get_grad_norm(model, grad_norm)
        self.before_update(0.0 if norm is None else float(norm))
        return norm

    def _maybe_log_save_evaluate(self, *args: object, **kwargs: object) -> None:
        self.after_update()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self.save_checkpoint()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.load_checkpoint(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self.load_checkpoint(Path(self.state.best_model_checkpoint))


class _NoModel(nn.Module):
    """Keeps TRL from toggling the real model's checkpointing, which leaks a hook each time."""

    is_activation_checkpointing = False
    activation_checkpointing_enable = activation_checkpointing_disable = None


def _same(value: Tensor) -> Tensor:
    return value


@contextmanager
def _not_compiled_whole(args: DPOConfig) -> Iterator[None]:
    """Accelerate would compile the model's own call, which neither the attack nor generation goes through."""
    asked = args.torch_compile, args.torch_compile_backend, args.torch_compile_mode
    args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
    try:
        yield
    finally:
        args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = asked


@contextmanager
def _left_as_it_is(model: PreTrainedModel) -> Iterator[None]:
    """Undo, or head off, what building a DPOTrainer does to a model."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before = {name: vars(model).get(name) for name in ("forward", "_hf_peft_config_loaded", "generation_config")}
    model.generation_config = before["generation_config"] or GenerationConfig()  # TRL writes to it, and a CLIP has none
    model.requires_grad_(False)  # with a quantised model, TRL would cast the trained weights to bfloat16
    model._hf_peft_config_loaded = True  # Trainer refuses a quantised model without an adapter
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
        for name, value in before.items():  # TRL's fused head is not used, and would break `deepcopy`
            vars(model).pop(name, None)
            if value is not None:
                setattr(model, name, value)
