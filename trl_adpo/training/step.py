"""One training step, and what it logs."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..attacks.budget import levels
from ..models.chat import text_of
from .attack import TrainingAttack
from .baselines import Fare, Tecoa
from .collator import Pairs
from .objective import ObjectiveTrainer
from .rows import Row, Rows
from .samples import log_samples
from .sharding import is_sharded


@dataclass
class Prepared:
    """A batch after its attack. Only `loss` runs through the wrapped model."""

    loss: Callable[[], tuple[Tensor, dict[str, float]]]
    samples: list[dict[str, str]] = field(default_factory=list)
    tokens: int = 0


class StepTrainer(ObjectiveTrainer):
    def __init__(self, *args: Any, baseline_method: Fare | Tecoa | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.baseline_method = baseline_method
        self.skipped_images = 0
        self._samples: list[dict[str, str]] = []
        self._batches_in_step = 0

    def _prepare_for_training(self, *args: Any) -> Any:
        logs = [log for log in self.state.log_history if "num_tokens" in log]  # there are some after a resume
        last = logs[-1] if logs else {}
        self._total_train_tokens, self.skipped_images = last.get("num_tokens", 0), last.get("skipped_images", 0)
        self._batches_in_step = 0
        return super()._prepare_for_training(*args)

    def compute_loss_context_manager(self) -> AbstractContextManager[None]:
        return nullcontext()  # each model call has its own autocast, so the attack and the losses stay in float32

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        collator = self.data_collator
        collator.seconds.clear()
        with collator.timed("step"):
            loss = super().training_step(*args, **kwargs)
        self._batches_in_step = 0 if self.accelerator.sync_gradients else self._batches_in_step + 1
        attack, generation, step = (collator.seconds[phase] for phase in ("attack", "generation", "step"))
        self.record_metrics(
            {"time/attack": attack, "time/generation": generation, "time/scoring": step - attack - generation}
        )
        return loss

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **_: Any) -> Any:
        """`inputs` is a batch from the trainer's loader, or from `DataCollatorForAdPO`."""
        rows: Rows | None = self.data_collator.usable(inputs["rows"]) if "rows" in inputs else None
        weight = float(rows is None or bool(rows.readable))
        search = self.data_collator.search(self.state.global_step, self._current_epsilon())
        with self.whole_model():
            if self.baseline_method is not None:
                if rows is None:
                    raise ValueError("FARE and TeCoA use no pairs. Pass a batch from the trainer's loader.")
                batch = self._prepare_baseline(self.baseline_method, rows.readable or [Rows.stand_in()], search)
            elif rows is None:
                batch = self._prepare_pairs(inputs["pairs"], weight, has_graph=False)
            else:
                has_graph = not is_sharded(self.model)
                with torch.set_grad_enabled(has_graph and torch.is_grad_enabled()):
                    paired, others = self._split(rows)
                    pairs = self.data_collator.pair(paired + others, search, len(paired), self._scores_the_reference)
                batch = self._prepare_pairs(pairs, weight, has_graph)

        metrics: dict[str, float] = {}

        def forward() -> Tensor:
            loss, measured = batch.loss()
            metrics.update(measured if weight else {})
            return loss * weight

        loss = self.through_wrapper(model, forward)
        self._record_step(batch, metrics, skipped=len(rows.slots) - len(rows.readable) if rows else 0)
        return (loss, metrics) if return_outputs else loss

    def _split(self, rows: Rows) -> tuple[list[Row], list[Row]]:
        """The rows that become whole pairs, and the others.

        They are counted through the optimizer's whole batch, so the same rows pair however that batch is divided.
        """
        args = self.args
        first = (self._batches_in_step * args.world_size + args.process_index) * args.per_device_train_batch_size
        paired: list[Row] = []
        others: list[Row] = []
        for place, row in enumerate(rows.slots if rows.readable else [Rows.stand_in()], first):
            if row is not None:
                (paired if row.rejected or place % args.pair_every == 0 else others).append(row)
        return paired, others

    def _prepare_pairs(self, pairs: Pairs, weight: float, has_graph: bool) -> Prepared:
        baseline, count = self._baseline(pairs, weight), len(pairs.rejected)

        def loss() -> tuple[Tensor, dict[str, float]]:
            if has_graph:
                return self._objective(pairs, baseline)
            encodings = self.data_collator.policy_views(pairs.prompts, pairs.clean[:count], pairs.attacked)
            return self._objective(replace(pairs, policy=encodings), baseline)

        samples = [
            {"prompt": text_of(prompt), "chosen": chosen, "rejected": rejected}
            for prompt, (chosen, rejected) in zip(pairs.prompts, pairs.texts, strict=False)
        ]
        answers = pairs.answers + pairs.chosen[count:]
        tokens = sum(len(encoding.inputs["input_ids"]) for encoding in pairs.policy) + sum(map(len, answers))
        return Prepared(loss, samples, tokens)

    def _prepare_baseline(self, method: Fare | Tecoa, rows: list[Row], search: TrainingAttack) -> Prepared:
        with self.data_collator.inference(), self.data_collator.timed("attack"):
            objective = method.objective(rows)
            attacked, faulty = search.run(objective, rows)
        places = list(range(len(rows)))
        return Prepared(lambda: (objective(attacked, places).mean(), {"attack/faulty": faulty / len(rows)}))

    def _current_epsilon(self) -> float:
        warmup = self.args.epsilon_warmup_steps
        warmup = warmup * self.state.max_steps if warmup < 1 else warmup
        if self.state.global_step + 1 >= warmup:
            return self.args.epsilon
        return math.ceil(levels(self.args.epsilon) * (self.state.global_step + 1) / warmup) / 255

    def _record_step(self, batch: Prepared, metrics: dict[str, float], skipped: int) -> None:
        samples = []
        for rank_metrics, rank_samples, rank_tokens, rank_skipped in gather_object(
            [(metrics, batch.samples, batch.tokens, skipped)]
        ):
            self.skipped_images += rank_skipped
            if rank_metrics:
                self.record_metrics(rank_metrics)
                samples += rank_samples
                self._total_train_tokens += rank_tokens
        self._samples = samples or self._samples

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(num_tokens=self._total_train_tokens, skipped_images=self.skipped_images)
        super().log(logs, start_time)
        if self._samples and self.args.log_completions and self.is_world_process_zero():
            log_samples(self._samples, self.state.global_step, self.args, self.callback_handler.callbacks)
        self._samples = []
