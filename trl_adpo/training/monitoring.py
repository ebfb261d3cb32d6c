"""Evaluation during training: does the model still give the reference's answers?"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from transformers.trainer_utils import EvalLoopOutput

from ..agreement import same_words, word_overlap
from .rows import Rows
from .sharding import is_sharded
from .step import StepTrainer

# A model can learn to defeat a one-step attack and no other, which only a longer attack shows.
_FEWEST_ATTACK_STEPS = 10


class MonitoringTrainer(StepTrainer):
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
                self._evaluate_rows(self.data_collator.usable(batch["rows"])), use_gather_object=True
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
        search = self.data_collator.search(-1, self.args.epsilon)
        if search.steps < _FEWEST_ATTACK_STEPS:
            search = replace(search, steps=_FEWEST_ATTACK_STEPS, step_size=None)
        metrics: dict[str, float] = {}
        with self.whole_model():
            pairs = self.data_collator.pair(rows.readable or [Rows.stand_in()], search)
            if self.baseline_method is None:
                loss, metrics = self._objective(pairs, self._baseline(pairs, bool(rows.readable)))
                metrics["loss"] = loss.item()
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
            records.append({"agreement": sum(agreement.values()) / 4, **agreement, **metrics})
        return [records.pop(0) if row else {} for row in rows.slots]
