"""The public collator: a thin wrapper that turns stored rows into AdPO's pairs."""

from collections.abc import Sequence

import torch
from peft import PeftModel
from torch.utils.data import get_worker_info
from transformers import PreTrainedModel, ProcessorMixin

from ..images import to_image
from ..models import TextMatcher, wrap
from .attack import TrainingAttack
from .methods.adpo import AdPO
from .methods.pairs import Examples, PairMaker
from .prompts import Prompter
from .reference import Reference
from .rows import Row, StoredRow, read_rows
from .settings import PairSettings
from .stopwatch import Stopwatch


class DataCollatorForAdPO:
    """Turns rows with an `image` into AdPO pairs, by attacking the model as it is now.

    A row may bring its own `prompt`, `adversarial_image`, `chosen` or `rejected`. A subclass that is given to
    `AdPOTrainer` overrides `pair`, which the trainer calls at each step.

    Args:
        model: The model to attack and to ask.
        processor: Its processor.
        ref_model: The original model. By default the reference is the model's tower as it is now.
        **settings: `AdPOConfig`'s `epsilon`, `attack_steps`, `attack_step_size`, `attack_objective`, `feature_source`,
            `prompt`, `max_completion_length`, `chosen_from`, `max_image_side` and `seed`.

    Example:
        >>> collator = DataCollatorForAdPO(model, processor, epsilon=4 / 255)
        >>> batch = collator([{"image": "cat.jpg"}])
        >>> batch["chosen"], batch["rejected"]
    """

    def __init__(
        self,
        model: PreTrainedModel | PeftModel,
        processor: ProcessorMixin,
        ref_model: PreTrainedModel | None = None,
        **settings: object,
    ) -> None:
        checked = PairSettings(**settings)  # type: ignore[arg-type]
        checked.check_pair_settings()
        self.given_settings = {name: getattr(checked, name) for name, value in settings.items() if value is not None}
        self._calls = 0
        self.bind(model, processor, ref_model)
        self.follow(checked)

    def bind(
        self, model: PreTrainedModel | PeftModel, processor: ProcessorMixin, ref_model: PreTrainedModel | None
    ) -> None:
        """Serve this model from now on. Call `follow` next."""
        self.vlm, self.reference = wrap(model, processor), Reference(model, ref_model)

    def follow(self, settings: PairSettings) -> None:
        """Read these settings from now on. A trainer passes its own, so that each setting has one owner."""
        self.settings, self.prompts = settings, Prompter(self.vlm.chat, settings)
        self.maker = PairMaker(self.vlm, self.reference, self.prompts, settings)

    def __call__(self, examples: Sequence[StoredRow]) -> dict[str, object]:
        """Make a pair of every row. It returns `prompt`, `images`, `adversarial_images`, `chosen` and `rejected`."""
        if get_worker_info() is not None:
            raise RuntimeError(
                "DataCollatorForAdPO cannot run in a loader worker, which holds a stale copy of the model. "
                "Use `num_workers=0`, or call it on each batch in the training process."
            )
        if isinstance(self.vlm, TextMatcher):
            raise ValueError("The collator alone needs a model that writes. Give a CLIP or SigLIP to `AdPOTrainer`.")
        settings = self.settings
        rows = self.prompts.usable(read_rows(examples, settings.max_image_side)["rows"]).readable
        if not rows:
            raise ValueError("No image in this batch can be read.")
        self._calls += 1
        search = settings.epsilon, settings.attack_steps or AdPO.attack_steps, settings.attack_step_size
        with torch.no_grad():
            attack = TrainingAttack(self.vlm, Stopwatch(self.vlm.device), *search, settings.seed, self._calls)
            made = self.pair(rows, attack, 1)
        return {
            "prompt": [example.prompt for example in made.rows],
            "images": [to_image(pixels) for pixels in made.clean],
            "adversarial_images": [to_image(pixels) for pixels in made.attacked],
            "chosen": [self.vlm.chat.decode(answer) for answer in made.chosen],
            "rejected": [self.vlm.chat.decode(answer) for answer in made.rejected],
            "pairs": made,
        }

    def pair(self, rows: Sequence[Row], attack: TrainingAttack, pair_every: int) -> Examples:
        """Attack the rows and get their answers.

        Args:
            rows: The decoded rows. A subclass may change them, for example to augment their `pixels`.
            attack: This step's attack.
            pair_every: One row in this many also gets a rejected answer.
        """
        return self.maker.make(rows, attack, pair_every)
