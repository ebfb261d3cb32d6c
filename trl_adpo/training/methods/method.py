"""What every training method provides."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from ...data import Layout, Source
from ..attack import TrainingAttack
from ..rows import Row

if TYPE_CHECKING:
    from ..collator import DataCollatorForAdPO
    from ..config import AdPOConfig


class Method[Batch](ABC):
    """A way to harden a tower: how a batch is attacked, and the loss that training lowers.

    The trainer supplies the rest: data, precision, several devices, checkpoints and the run's own check.

    Attributes:
        args: The run's settings.
        vlm: The model in training. `vlm.view(pixels, prompts)` encodes images, and `vlm.score` scores answers.
        reference: Inside `with reference.active():`, `vlm` is the original model and takes no gradient.
        prompts: Gives the prompts of some rows.
        attack_steps: The default of the setting of that name.
        own_settings: The settings that only this method reads. With another method they are refused.
        needs_labels: Whether rows need a `label`. If so, a folder's subfolders are its classes.

    Example:
        >>> class Distance(Method):
        ...     def prepare(self, rows, attack):
        ...         with self.reference.active():
        ...             targets = self.vlm.view([row.pixels for row in rows], self.prompts(rows))
        ...         objective = feature_distance(self.vlm, self.prompts(rows), targets)
        ...         return objective, attack.run(objective, rows)
        ...
        ...     def loss(self, batch):
        ...         objective, attacked = batch
        ...         return objective(attacked, list(range(len(attacked)))).mean(), {}
        >>> METHODS["distance"] = Distance
    """

    attack_steps: ClassVar[int] = 2
    own_settings: ClassVar[tuple[str, ...]] = ()
    needs_labels: ClassVar[bool] = False

    def __init__(self, args: "AdPOConfig", collator: "DataCollatorForAdPO", data: Source) -> None:
        self.args, self.collator = args, collator
        self.vlm, self.reference, self.prompts = collator.vlm, collator.reference, collator.prompts

    @classmethod
    def roles(cls, layout: Layout) -> set[str]:
        """The roles of the columns that it reads. The run names the others as left out."""
        return {"image", "adversarial_image", *(["label"] if cls.needs_labels else [])}

    @classmethod
    def check_data(cls, data: Source) -> None:
        """Refuse data that it cannot train on. The model is not loaded yet."""
        return

    @abstractmethod
    def prepare(self, rows: list[Row], attack: TrainingAttack) -> Batch:
        """Attack the rows, and gather whatever else `loss` needs. Devices may do different amounts of work here."""

    @abstractmethod
    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, float]]:
        """The loss, averaged over rows, and any metrics to log. Encode with the model in training here."""

    def samples(self, batch: Batch) -> list[dict[str, str]]:
        """A `prompt` with a `chosen` and a `rejected` answer, for each row that has them."""
        return []

    def tokens(self, batch: Batch) -> int:
        """How many tokens the language model reads for the loss."""
        return 0
