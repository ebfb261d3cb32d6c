"""The run's own check: when it is made, on which photos, and what it tells the user."""

import logging
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from accelerate import PartialState

from ..data.source import AnyDataset
from ..files import Json
from ..models.tower import tower_parameters
from ..processes import on_first_rank
from ..shipping.artefact import fingerprint
from .check import Check, CheckSet
from .console import print_check
from .rows import Row, draw_rows, read_rows
from .sharding import gathered

if TYPE_CHECKING:
    from .trainer import AdPOTrainer

logger = logging.getLogger(__name__)

_ROWS_AN_ATTACKED_PHOTO, _ATTACKED_PHOTOS = 400, (4, 64)
_ROWS_A_CLEAN_PHOTO, _CLEAN_PHOTOS = 32, (16, 64)
_CHANCES = 10  # a check may be made at each tenth of the run
_TIME_SHARE = 0.04  # the guard's comparisons take a few percent more


class Monitor:
    """Scores the model beside the original at the start of a run, when time allows, and at its end.

    It changes no weight and no random state, so it may go by the clock.
    """

    def __init__(self, trainer: "AdPOTrainer", dataset: AnyDataset, is_held_out: bool) -> None:
        self.trainer, self.dataset, self.is_held_out = trainer, dataset, is_held_out
        self.reset()

    def reset(self) -> None:
        self.seconds = 0.0  # spent on checks
        self._photos: CheckSet | None = None
        self._original: Check | None = None
        self._latest: Check | None = None
        self._weights = torch.zeros(0)  # a sample of those that the latest check is of
        self._started = self._cost = 0.0
        self._attacked, self._considered = 0, -1

    def begin(self) -> None:
        """Choose the photos and score the original, unless that is done. Every rank must call this."""
        trainer, args, started = self.trainer, self.trainer.args, time.perf_counter()
        if self._photos is not None or args.check_photos == 0:
            return
        rows = trainer.state.max_steps * trainer.get_total_train_batch_size(args)
        attacked = args.check_photos or int(np.clip(rows // _ROWS_AN_ATTACKED_PHOTO, *_ATTACKED_PHOTOS))
        count = max(attacked, int(np.clip(rows // _ROWS_A_CLEAN_PHOTO, *_CLEAN_PHOTOS)))
        with measuring(trainer):
            stored = draw_rows(self.dataset, count, args.seed)
            if trainer.is_world_process_zero():
                kind = (
                    "photos of `eval_dataset`" if self.is_held_out else "training photos, as it has no `eval_dataset`"
                )
                logger.warning("The run checks itself on %d %s.", len(stored), kind)
            self._photos = photos = CheckSet(stored, args, trainer.data_collator)
            self._attacked = min(attacked, len(photos.original))
            with trainer.data_collator.reference.active():
                self._original = photos.judge(photos.ask(self._attacked, photos.original))
        trainer.record_metrics(_metrics(self._original, "check/original_"))
        self._started = time.perf_counter()
        self.seconds = self._cost = self._started - started

    def consider(self) -> None:
        """After a step, check the model if the run is ending or a check fits. Every rank must call this."""
        trainer, step = self.trainer, self.trainer.state.global_step
        if self._photos is None or step == self._considered:
            return
        self._considered = step
        if trainer.control.should_training_stop or self._is_due(step, trainer.state.max_steps):
            check = self._check(with_attack=True)
            trainer.record_metrics(_metrics(check, "check/"), replacing=True)
            trainer.control.should_log |= trainer.args.logging_strategy != "no"
            if check.collapse and trainer.is_world_process_zero() and not trainer.control.should_training_stop:
                logger.warning("At step %d the model has collapsed: %s. It may yet recover.", step, check.collapse)

    def finish(self) -> None:
        """Show the weights that the run ends with, which may be an earlier checkpoint's. Every rank must call this."""
        self.begin()
        if self._photos is not None:
            self._check(with_attack=True)
        if (summary := self.summary()) and self.trainer.is_world_process_zero():
            print_check(summary)

    def current(self, measure: bool = True) -> Json | None:
        """The check of the weights as they are. If there is none, `measure` makes one without an attack."""
        if self._photos is None:
            return None
        if measure:
            self._check(with_attack=False)
        return self.summary() if measure or torch.equal(self._weights, self._sample_weights()) else None

    def summary(self) -> Json | None:
        if not (self._latest and self._original and self._photos):
            return None
        return {
            "metric": self._photos.scoring.task.metric,
            "epsilon": self.trainer.args.epsilon,
            "held_out": self.is_held_out,
            "clean_photos": len(self._photos.original),
            "attacked_photos": self._attacked,
            "original": {"clean": self._original.clean, "attacked": self._original.attacked},
            "trained": {"clean": self._latest.clean, "attacked": self._latest.attacked},
            "collapse": self._latest.collapse,
            "can_show_a_collapse": self._photos.can_show_a_collapse,
        }

    def _is_due(self, step: int, max_steps: int) -> bool:
        """Time is kept for the last check. A run that evaluates on a schedule of its own needs no other."""
        if (
            self.trainer.args.eval_strategy != "no"
            or step * _CHANCES // max_steps == (step - 1) * _CHANCES // max_steps
        ):
            return False
        allowed = _TIME_SHARE * (time.perf_counter() - self._started)
        return on_first_rank(PartialState(), lambda: self.seconds + 2 * self._cost <= allowed)

    def _check(self, with_attack: bool) -> Check:
        """Ranks share one with an attack. Without, each works alone, since a script may save on one rank only."""
        assert self._photos is not None
        started, weights = time.perf_counter(), self._sample_weights()
        if not (self._latest and torch.equal(self._weights, weights)) or (
            with_attack and self._latest.attacked is None
        ):
            with measuring(self.trainer):
                answers = self._photos.ask(self._attacked if with_attack else 0, shared=with_attack)
            self._latest, self._weights = self._photos.judge(answers), weights
            self._cost = time.perf_counter() - started if with_attack else self._cost
        self.seconds += time.perf_counter() - started
        return self._latest

    def _sample_weights(self) -> torch.Tensor:
        with gathered(self.trainer.vlm.tower):
            return torch.cat(list(fingerprint(tower_parameters(self.trainer.vlm.tower)).values())).nan_to_num()


@contextmanager
def measuring(trainer: "AdPOTrainer") -> Iterator[None]:
    """With whole weights, and with no trace on the random state of training, which a dataset's transform draws from."""
    states, device = (random.getstate(), np.random.get_state()), trainer.args.device
    with trainer.whole_model(), torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])


def sampled_rows(trainer: "AdPOTrainer", dataset: AnyDataset, count: int) -> Iterator[Row]:
    """This rank's share of a fixed sample, decoded one by one. Use it while `measuring`."""
    args = trainer.args
    for stored in draw_rows(dataset, count, args.seed)[args.process_index :: args.world_size]:
        yield from trainer.data_collator.prompts.usable(read_rows([stored], args.max_image_side)["rows"]).readable


def _metrics(check: Check, prefix: str) -> dict[str, float]:
    return {f"{prefix}clean": check.clean, f"{prefix}attacked": check.attacked or 0.0}
