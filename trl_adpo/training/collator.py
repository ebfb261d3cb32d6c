"""From pictures to preference pairs: attack the tower as it is now, then let the model describe both pictures."""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from transformers.modeling_layers import GradientCheckpointingLayer

from ..agreement import same_words
from ..attacks import seed_for
from ..attacks.objectives import feature_distance, mixed_loss
from ..data import fill_prompt
from ..images import UnusableRowError, to_image
from ..models import Encoding, Prompt, wrap
from .attack import TrainingAttack
from .config import PairSettings
from .policy import Reference
from .rows import Row, Rows, read_rows, skip


@dataclass
class Pairs:
    """Every row has an attacked picture and a chosen answer. The first `len(rejected)` rows are whole pairs."""

    prompts: list[Prompt]
    clean: list[Tensor]
    attacked: list[Tensor]
    chosen: list[list[int]]
    rejected: list[list[int]]
    texts: list[tuple[str, str]]  # each pair's chosen and rejected answer
    # Each (tower, picture) is encoded once.
    reference: list[Encoding]  # every clean picture, then the pairs' attacked ones
    policy: list[Encoding]  # the pairs' clean pictures, then every attacked one
    faulty: int  # pictures whose attack met a dead or NaN gradient
    refuted: list[bool]  # rows whose generated chosen answer is the one that the data calls undesirable

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def changed(self) -> list[bool]:
        return [chosen != rejected for chosen, rejected in self.texts]

    @property
    def answers(self) -> list[list[int]]:
        """The pairs' chosen answers, then their rejected ones. `paired_policy` and `paired_reference` line up."""
        return self.chosen[: len(self.rejected)] + self.rejected

    @property
    def paired_policy(self) -> list[Encoding]:
        return self.policy[: 2 * len(self.rejected)]

    @property
    def paired_reference(self) -> list[Encoding]:
        return self.reference[: len(self.rejected)] + self.reference[len(self) :]


class DataCollatorForAdPO(PairSettings):
    """Turns rows with an `image` into AdPO pairs.

    A call returns `prompt`, `images`, `adversarial_images`, `chosen` and `rejected`, as lists. A row may bring its own
    `prompt`, `adversarial_image`, `chosen` or `rejected`. The keyword arguments are `AdPOConfig`'s `epsilon`,
    `attack_steps`, `attack_step_size`, `attack_objective`, `prompt`, `max_completion_length`, `chosen_from` and
    `max_image_side`. The reference is `ref_model`'s tower, or else the model's tower as it is now.
    """

    def __init__(self, model: Any, processor: Any, ref_model: Any = None, *, seed: int = 42, **settings: Any) -> None:
        super().__init__(**settings)
        self.check_pair_settings()
        self.seed = seed
        self.seconds: dict[str, float] = defaultdict(float)
        self._calls = 0
        self.bind(model, processor, ref_model)

    def bind(self, model: Any, processor: Any, ref_model: Any = None) -> None:
        self.vlm = wrap(model, processor)
        self.reference = Reference(model, ref_model)

    def settings(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(PairSettings)}

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if get_worker_info() is not None:
            raise RuntimeError(
                "DataCollatorForAdPO cannot run in a loader worker, which holds a stale copy of the model. "
                "Use `num_workers=0`, or call it on each batch in the training process."
            )
        rows = self.usable(read_rows(examples, self.max_image_side)["rows"]).readable
        if not rows:
            raise ValueError("No image in this batch can be read.")
        self._calls += 1
        with torch.no_grad():
            pairs = self.pair(rows, self.search(self._calls, self.epsilon))
        return {
            "prompt": pairs.prompts,
            "images": [to_image(picture) for picture in pairs.clean],
            "adversarial_images": [to_image(picture) for picture in pairs.attacked],
            "chosen": [chosen for chosen, _ in pairs.texts],
            "rejected": [rejected for _, rejected in pairs.texts],
            "pairs": pairs,
        }

    def search(self, step: int, epsilon: float) -> TrainingAttack:
        return TrainingAttack(epsilon, self.attack_steps, self.attack_step_size, self.seed, step, self.vlm.device)

    def prompts(self, rows: Sequence[Row]) -> list[Prompt]:
        return [fill_prompt(self._wording(row), row.question, row.choices, row.system) for row in rows]

    def check(self, row: Row) -> None:
        """Raise `UnusableRowError` if the model cannot be shown this row."""
        if not (row.prompt or row.question) and "{question}" in self._wording(row):
            raise UnusableRowError(f"{row.place}: `prompt` holds {{question}}, but this row has no question")
        if refusal := self.vlm.chat.refusal(self.prompts([row])[0], row.picture):
            raise UnusableRowError(f"{row.place}: {refusal}")

    def usable(self, rows: Rows) -> Rows:
        """Without the rows that fail `check`, which are named in a warning."""
        slots = list(rows.slots)
        for at, row in enumerate(slots):
            try:
                if row is not None:
                    self.check(row)
            except UnusableRowError as error:
                skip(error)
                slots[at] = None
        return Rows(slots)

    def _wording(self, row: Row) -> Prompt:
        if row.prompt:
            return row.prompt
        prompt = self.prompt
        if isinstance(prompt, list):  # by the pixels, so the draw is the same in any batch, on any rank, after a resume
            prompt = prompt[seed_for(self.seed, zlib.crc32(row.picture.numpy().data)) % len(prompt)]
        return "{question}" if row.question and "{question}" not in prompt else prompt

    def pair(
        self, rows: Sequence[Row], search: TrainingAttack, count: int | None = None, attacked_reference: bool = True
    ) -> Pairs:
        """The first `count` rows become whole pairs; by default all do.

        With gradients enabled, the policy's features keep their graph, so the loss need not encode again.
        """
        count = len(rows) if count is None else count
        prompts, clean = self.prompts(rows), [row.picture for row in rows]
        chosen = self._given([row.chosen for row in rows], prompts)
        rejected = self._given([row.rejected for row in rows], prompts)
        from_policy, mixed = self.chosen_from == "policy", self.attack_objective == "mixed"
        with self.inference(), torch.no_grad():
            with self.timed("attack"), self.reference.active():
                reference = self.vlm.view(clean, prompts)
            if mixed or (from_policy and count < len(rows)):
                chosen = self._complete(chosen, self.vlm.view(clean, prompts) if from_policy else reference)
            with self.timed("attack"), self._language_model_checkpointed():
                known = (self.vlm, prompts, reference)
                objective = mixed_loss(*known, chosen) if mixed else feature_distance(*known)
                attacked, faulty = search.run(objective, rows)
            if attacked_reference and count:
                with self.reference.active():
                    reference = reference + self.vlm.view(attacked[:count], prompts[:count])
        policy = self.policy_views(prompts, clean[:count], attacked)

        # Whatever is still missing comes from one call. Rows past `count` need no encoding if their answer is known.
        speakers = reference[: len(rows)]
        if from_policy:
            speakers[:count] = policy[:count]
        with self.inference():
            answers = self._complete(chosen + rejected[:count], speakers + policy[count : 2 * count])
        chosen, rejected = answers[: len(rows)], answers[len(rows) :]
        decode = self.vlm.chat.decode
        texts = [(decode(first), decode(second)) for first, second in zip(chosen, rejected, strict=False)]
        refuted = [
            row.is_undesirable and same_words(decode(answer), row.rejected or "")
            for row, answer in zip(rows, chosen, strict=True)
        ]
        return Pairs(prompts, clean, attacked, chosen, rejected, texts, reference, policy, faulty, refuted)

    def policy_views(self, prompts: list[Prompt], clean: list[Tensor], attacked: list[Tensor]) -> list[Encoding]:
        return self.vlm.view(clean + attacked, prompts[: len(clean)] + prompts)

    def _given(self, texts: list[str | None], prompts: list[Prompt]) -> list[list[int]]:
        rows = zip(prompts, texts, strict=True)
        return [self.vlm.chat.answer_ids(prompt, text) if text else [] for prompt, text in rows]

    def _complete(self, answers: list[list[int]], encodings: list[Encoding]) -> list[list[int]]:
        """Generate the answers that are empty."""
        with self.timed("generation"):
            asked = [encoding.detach() for encoding, answer in zip(encodings, answers, strict=True) if not answer]
            generated = iter(self.vlm.generate(asked, self.max_completion_length))
        return [answer or next(generated) for answer in answers]

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Evaluation mode also suspends activation checkpointing, which would slow the attack."""
        was_training = self.vlm.model.training
        self.vlm.model.eval()
        try:
            yield
        finally:
            self.vlm.model.train(was_training)

    @contextmanager
    def _language_model_checkpointed(self) -> Iterator[None]:
        """Inside `inference`, let its layers checkpoint again: a 7B model's activations would fill the GPU."""
        decoder = self.vlm.model.get_decoder()
        layers = [part for part in decoder.modules() if isinstance(part, GradientCheckpointingLayer)]
        for layer in layers:
            layer.training = True  # not `train()`, which would wake the dropout inside
        try:
            yield
        finally:
            for layer in layers:
                layer.training = False

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = self._now()
        yield
        self.seconds[phase] += self._now() - started

    def _now(self) -> float:
        if self.vlm.device.type != "cpu":
            torch.accelerator.synchronize(self.vlm.device)
        return time.perf_counter()
