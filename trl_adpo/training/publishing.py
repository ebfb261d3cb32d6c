"""What a trainer saves and pushes, and the record that goes with it. A collapsed run is saved and never pushed."""

import logging
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import CommitInfo

from ..errors import TrainingFailedError
from ..models.loading import splits_images
from ..shipping.artefact import HardenedTower
from ..shipping.card import Artefact, CardDetails
from .hub import Repository, Uploader
from .output_folder import write_card
from .recipe import recipe_of

if TYPE_CHECKING:
    from .trainer import AdPOTrainer

logger = logging.getLogger(__name__)


class Publisher:
    """`own_optimizer` is the name of an optimizer that the user gave."""

    def __init__(self, trainer: "AdPOTrainer", own_optimizer: str | None) -> None:
        self.trainer, self.own_optimizer, self.uploader = trainer, own_optimizer, Uploader()

    def record(self, measure: bool = True) -> HardenedTower:
        """Without `measure`, it says whether the run has collapsed only if that is known."""
        trainer, args = self.trainer, self.trainer.args
        settings = recipe_of(args, self.own_optimizer) | {"processes": args.world_size, "steps": trainer.history.steps}
        run = trainer.history.recorded() | {"check": trainer.monitor.current(measure)}
        if (tiled := splits_images(trainer.vlm.processor)) is not None:
            run["trained_with_tiling"] = tiled
        return trainer.saver.record(settings, run)

    def checkpoint(self) -> None:
        trainer, args = self.trainer, self.trainer.args
        is_pushed = args.push_to_hub and args.hub_strategy != "end"
        record = self.record(measure=is_pushed)
        self.uploader.wait()  # an upload may still be reading a checkpoint that is about to be rotated
        folder = trainer.checkpoints.save(record)
        if not (is_pushed and trainer.is_world_process_zero()):
            return
        if record.collapse:
            logger.warning("%s is not pushed, because the model has collapsed: %s.", folder, record.collapse)
            return
        trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
        message = f"Training in progress, step {trainer.state.global_step}"
        self.uploader.push_checkpoint(self._repository(), folder, args.hub_strategy.value, message)

    def save(self, folder: str | Path, details: CardDetails) -> tuple[HardenedTower, list[str]]:
        self.uploader.wait()  # an upload may still be reading this folder
        record = self.record()
        return record, self.trainer.saver.save_everything(folder, record, details, self.trainer.hub_model_id)

    def push(
        self,
        folder: str | Path,
        artefact: Artefact,
        message: str,
        details: CardDetails,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
    ) -> Future[CommitInfo] | None:
        trainer, (record, names) = self.trainer, self.save(folder, details)
        if record.collapse:
            raise TrainingFailedError(
                f"The run collapsed: {record.collapse}. Nothing is pushed, and its weights are in {folder}."
            )
        trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
        if trainer.hub_model_id is None:
            trainer.init_hf_repo(token=token, private=private)
        if not trainer.is_world_process_zero():
            return None
        card = partial(trainer.saver.card, record, location=trainer.hub_model_id, details=details)
        path = trainer.saver.folder(folder).path
        return self.uploader.push_saved(self._repository(token, revision), path, names, artefact, card, message)

    def card(self, details: CardDetails) -> None:
        trainer, record = self.trainer, self.record()
        if trainer.is_world_process_zero():
            output = trainer.saver.folder(trainer.args.output_dir)
            output.require_own(record.run_id)
            location = trainer.hub_model_id or str(output.path)
            write_card(output.path, trainer.saver.card(record, "model", location, details))

    def _repository(self, token: str | None = None, revision: str | None = None) -> Repository:
        args = self.trainer.args
        return Repository(self.trainer.hub_model_id, token or args.hub_token, revision or args.hub_revision)
