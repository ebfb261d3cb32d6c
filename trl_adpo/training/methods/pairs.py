"""From images to preference pairs: attack the tower as it is now, then let the model describe both images."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...agreement import same_words
from ...attacks.objectives import feature_distance, mixed_loss
from ...models import AnsweringModel, Encoding, Prompt
from ..attack import TrainingAttack
from ..prompts import Prompter
from ..reference import Reference
from ..rows import Row
from ..settings import PairSettings


@dataclass(eq=False, repr=False)
class Encodings:
    """One image, and what each tower makes of it. An encoding that no loss needs is never made."""

    pixels: Tensor
    policy: Encoding = field(init=False)
    reference: Encoding = field(init=False)


@dataclass(eq=False)
class Example:
    """One row after its attack. Every row has a chosen answer, and only a pair has a rejected one."""

    prompt: Prompt
    is_pair: bool
    chosen: list[int]
    rejected: list[int]
    clean: Encodings
    attacked: Encodings
    is_tie: bool = False  # both answers read the same
    is_refuted: bool = False  # its generated chosen answer is the one that the data calls undesirable


@dataclass
class Examples:
    """One batch, with its pairs first. The properties are its columns."""

    rows: list[Example]

    @property
    def pairs(self) -> list[Example]:
        return [example for example in self.rows if example.is_pair]

    @property
    def clean(self) -> list[Tensor]:
        return [example.clean.pixels for example in self.rows]

    @property
    def attacked(self) -> list[Tensor]:
        return [example.attacked.pixels for example in self.rows]

    @property
    def chosen(self) -> list[list[int]]:
        return [example.chosen for example in self.rows]

    @property
    def rejected(self) -> list[list[int]]:
        return [example.rejected for example in self.pairs]


@dataclass(frozen=True)
class PairMaker:
    """Each tower encodes each image once, and those features serve the attack, generation and scoring."""

    vlm: AnsweringModel
    reference: Reference
    prompts: Prompter
    settings: PairSettings

    def make(self, rows: Sequence[Row], attack: TrainingAttack, pair_every: int) -> Examples:
        """With gradients enabled, the policy's encodings keep their graph, so the loss need not encode again."""

        def is_pair(row: Row) -> bool:
            return bool(row.data.rejected) or (pair_every > 0 and row.position % pair_every == 0)

        rows = sorted(rows, key=lambda row: not is_pair(row))
        examples = Examples([self._example(row, is_pair(row)) for row in rows])
        with self.vlm.inference(), torch.no_grad():
            self._attack(examples, rows, attack)
        self.encode_with_policy(examples)
        with self.vlm.inference():
            self._answer(examples, attack)
        decode = self.vlm.chat.decode
        for example, row in zip(examples.rows, rows, strict=True):
            chosen = decode(example.chosen)
            example.is_tie = example.is_pair and chosen == decode(example.rejected)
            example.is_refuted = row.data.is_undesirable and same_words(chosen, row.data.rejected or "")
        return examples

    def encode_with_policy(self, examples: Examples) -> None:
        """The pairs' clean images and every attacked one, in one pass."""
        images = [*((each, each.clean) for each in examples.pairs), *((each, each.attacked) for each in examples.rows)]
        encodings = self.vlm.view([image.pixels for _, image in images], [example.prompt for example, _ in images])
        for (_, image), encoding in zip(images, encodings, strict=True):
            image.policy = encoding

    def encode_with_reference(self, examples: Sequence[Example], images: Sequence[Encodings]) -> None:
        with self.reference.active():
            encodings = self.vlm.view([image.pixels for image in images], [example.prompt for example in examples])
        for image, encoding in zip(images, encodings, strict=True):
            image.reference = encoding

    def _example(self, row: Row, is_pair: bool) -> Example:
        (prompt,) = self.prompts([row])
        chosen, rejected = (
            self.vlm.chat.answer_ids(prompt, text) if text else [] for text in (row.data.best_answer, row.data.rejected)
        )
        return Example(prompt, is_pair, chosen, rejected, Encodings(row.pixels), Encodings(row.pixels))

    def _attack(self, examples: Examples, rows: Sequence[Row], attack: TrainingAttack) -> None:
        prompts = [example.prompt for example in examples.rows]
        with attack.stopwatch.timing("attack"):
            self.encode_with_reference(examples.rows, [example.clean for example in examples.rows])
        targets = [example.clean.reference for example in examples.rows]
        from_policy, is_mixed = self.settings.chosen_from == "policy", self.settings.attack_objective == "mixed"
        # Otherwise the chosen answers can wait, and come from one call with the rejected ones.
        if is_mixed or (from_policy and len(examples.pairs) < len(rows)):
            speakers = self.vlm.view(examples.clean, prompts) if from_policy else targets
            self._generate([(each.chosen, by) for each, by in zip(examples.rows, speakers, strict=True)], attack)
        known = self.vlm, prompts, targets
        objective = (
            mixed_loss(*known, examples.chosen, self.settings.feature_source) if is_mixed else feature_distance(*known)
        )
        for example, pixels in zip(examples.rows, attack.run(objective, rows), strict=True):
            example.attacked.pixels = pixels

    def _answer(self, examples: Examples, attack: TrainingAttack) -> None:
        from_policy = self.settings.chosen_from == "policy"
        chosen = [
            (each.chosen, each.clean.policy if from_policy else each.clean.reference)
            for each in examples.rows
            if not each.chosen
        ]
        self._generate([*chosen, *((each.rejected, each.attacked.policy) for each in examples.pairs)], attack)

    def _generate(self, answers: Sequence[tuple[list[int], Encoding]], attack: TrainingAttack) -> None:
        """Fill in the answers that are empty, each from its encoding."""
        missing = [(answer, encoding.detach()) for answer, encoding in answers if not answer]
        with attack.stopwatch.timing("generation"):
            generated = self.vlm.generate([encoding for _, encoding in missing], self.settings.max_completion_length)
        for (answer, _), ids in zip(missing, generated, strict=True):
            answer.extend(ids)
