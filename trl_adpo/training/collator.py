"""From pictures to preference pairs: attack the tower as it is now, then let the model describe both pictures."""

import logging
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

from ..attacks import pgd, seed_for
from ..attacks.objectives import feature_distance
from ..images import to_image
from ..models import Prompt, View, wrap
from .config import PairSettings
from .policy import Reference
from .rows import Row, read_rows

logger = logging.getLogger(__name__)


@dataclass
class Pairs:
    """Each (tower, picture) is encoded once. Lists named for a tower hold the clean pictures, then the attacked."""

    prompts: list[Prompt]
    pictures: list[Tensor]
    policy: list[View]
    reference: list[View]
    answers: list[list[int]]  # the chosen, then the rejected
    texts: list[str]
    faulty: int  # pictures whose attack met a dead or NaN gradient

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def changed(self) -> list[bool]:
        return [chosen != rejected for chosen, rejected in zip(self.texts, self.texts[len(self) :], strict=False)]


class DataCollatorForAdPO(PairSettings):
    """Turns rows with an `image` into AdPO pairs.

    A call returns `prompt`, `images`, `adversarial_images`, `chosen` and `rejected`, as lists. A row may bring its own
    `prompt`, `adversarial_image`, `chosen` or `rejected`. The keyword arguments are `AdPOConfig`'s `epsilon`,
    `attack_steps`, `attack_step_size`, `prompt`, `max_completion_length`, `chosen_from` and `max_image_side`.
    The reference is `ref_model`'s tower, or else the model's tower as it is now.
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
        rows = read_rows(examples, self.max_image_side)["rows"].readable
        if not rows:
            raise ValueError("No image in this batch can be read.")
        self._calls += 1
        with torch.no_grad():
            pairs = self.pair(rows, self._calls, self.epsilon)
        images, count = [to_image(picture) for picture in pairs.pictures], len(pairs)
        return {
            "prompt": pairs.prompts,
            "images": images[:count],
            "adversarial_images": images[count:],
            "chosen": pairs.texts[:count],
            "rejected": pairs.texts[count:],
            "pairs": pairs,
        }

    def pair(self, rows: Sequence[Row], step: int, epsilon: float, needs_attacked_reference: bool = True) -> Pairs:
        """With gradients enabled, the policy's features keep their graph, so the loss need not encode again."""
        prompts = [row.prompt or self.prompt for row in rows]
        clean = [row.picture for row in rows]
        with self.inference():
            with self.timed("attack"):
                with self.reference.active():
                    reference = self.vlm.view(clean, prompts)
                attacked, faulty = self._attack(rows, prompts, reference, step, epsilon)
            if needs_attacked_reference:
                with self.reference.active():
                    reference += self.vlm.view(attacked, prompts)
        policy = self.vlm.view(clean + attacked, prompts * 2)

        speakers = (reference if self.chosen_from == "reference" else policy)[: len(rows)] + policy[len(rows) :]
        given = [row.chosen for row in rows] + [row.rejected for row in rows]
        with self.inference(), self.timed("generation"):
            asked = [view.detach() for view, text in zip(speakers, given, strict=True) if text is None]
            generated = iter(self.vlm.generate(asked, self.max_completion_length))
        answers = [
            next(generated) if text is None else self.vlm.chat.answer_ids(prompt, text)
            for prompt, text in zip(prompts * 2, given, strict=True)
        ]
        texts = [self.vlm.chat.decode(answer) for answer in answers]
        return Pairs(prompts, clean + attacked, policy, reference, answers, texts, faulty)

    def _attack(
        self, rows: Sequence[Row], prompts: list[Prompt], targets: list[View], step: int, epsilon: float
    ) -> tuple[list[Tensor], int]:
        given = {index: row.attacked for index, row in enumerate(rows) if row.attacked is not None}
        wanted = [index for index in range(len(rows)) if index not in given]
        faulty = 0
        if wanted:
            found = pgd(
                feature_distance(self.vlm, [prompts[index] for index in wanted], [targets[index] for index in wanted]),
                [rows[index].picture.to(self.vlm.device) for index in wanted],
                epsilon,
                self.attack_steps,
                self.attack_step_size,
                # From the pixels, so the start is the same in any batch, on any rank, and after a resume.
                seeds=[seed_for(self.seed, step, zlib.crc32(rows[index].picture.numpy().data)) for index in wanted],
                keep_best=False,
            )
            given.update(zip(wanted, found.pictures, strict=True))
            if faulty := int(found.faulty.sum()):
                logger.warning("The attack met a zero or NaN gradient on %d of %d pictures.", faulty, len(wanted))
        return [given[index] for index in range(len(rows))], faulty

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Evaluation mode also suspends activation checkpointing, which would disable generation's cache."""
        was_training = self.vlm.model.training
        self.vlm.model.eval()
        try:
            yield
        finally:
            self.vlm.model.train(was_training)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = self._now()
        yield
        self.seconds[phase] += self._now() - started

    def _now(self) -> float:
        if self.vlm.device.type != "cpu":
            torch.accelerator.synchronize(self.vlm.device)
        return time.perf_counter()
