"""`trainer.evaluate()`: the run's check on a whole dataset, with the training loss."""

from collections import defaultdict
from statistics import mean
from typing import TYPE_CHECKING

from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset

from ..agreement import same_words, word_overlap
from .check import Answers, CheckSet
from .monitor import measuring
from .rows import STAND_IN, NumberedRows

if TYPE_CHECKING:
    from .trainer import AdPOTrainer


def validate(trainer: "AdPOTrainer", dataset: Dataset | IterableDataset) -> dict[str, float]:
    """Every rank must call this. A stream is held in memory, with its images as they are stored."""
    with measuring(trainer):
        stored = NumberedRows(dataset) if isinstance(dataset, Dataset) else list(dataset)
        photos = CheckSet(stored, trainer.args, trainer.data_collator)
        answers = photos.ask(len(stored))
        losses = _losses(trainer, photos)
    check = photos.judge(answers)
    attacked = check.attacked or 0.0
    return {
        "score": 0.0 if check.collapse else (check.clean + attacked) / 2,  # a blind model is the same under attack
        "clean_score": check.clean,
        "attacked_score": attacked,
        **_agreement(photos, answers),
        **losses,
        "skipped_images": len(stored) - len(photos.original),
        "samples": len(photos.original),
    }


def _agreement(photos: CheckSet, answers: Answers) -> dict[str, float]:
    metrics = {"agreement": (photos.agreement.total(answers.clean) + photos.agreement.total(answers.attacked)) / 200}
    for kind, said in (("clean", answers.clean), ("attacked", answers.attacked)):
        for name, compare in (("agreement", same_words), ("overlap", word_overlap)):
            each = (text is not None and compare(text, photos.original[at]) for at, text in said.items())
            metrics[f"{kind}_{name}"] = mean(map(float, each))
    return metrics


def _losses(trainer: "AdPOTrainer", photos: CheckSet) -> dict[str, float]:
    """Under the training attack, with every row a pair."""
    found = []
    for rows in photos.batches(list(photos.original)):
        with trainer.vlm.inference():
            batch = trainer.method.prepare(list(rows.values()) or [STAND_IN], trainer.attack_at(None))
            loss, metrics = trainer.method.loss(batch)
        found.append((len(rows), metrics | {"loss": loss.item()}))
    totals: dict[str, float] = defaultdict(float)
    for count, metrics in gather_object(found):
        for name, value in metrics.items() if count else ():
            totals[name] += value * count / len(photos.original)
    return totals
