"""Checkpoints that hold only what changes, appear whole or not at all, and resume exactly."""

import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS
from safetensors.torch import load_file
from torch import Tensor
from transformers import Trainer
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

from ..models.tower import tower_parameters
from ..shipping.artefact import RECORD, HardenedTower, differing
from .hub import PushingTrainer
from .saving import STAGING


class CheckpointingTrainer(PushingTrainer):
    _staging: Path | None = None  # set while a checkpoint is being written

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> Any:
        output = Path(self.args.output_dir)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = get_last_checkpoint(output) if output.is_dir() else None
            if resume_from_checkpoint is None:
                raise ValueError(f"There is no checkpoint in {output} to resume from.")
        if resume_from_checkpoint:
            resume_from_checkpoint = Path(resume_from_checkpoint).expanduser()
            self._read_checkpoint(resume_from_checkpoint)
        elif not self._saved_here and (any(output.glob("checkpoint-*/*")) or (output / "config.json").exists()):
            raise FileExistsError(
                f"{output} holds an earlier run's checkpoints or model. Continue it with `resume_from_checkpoint`, "
                "or choose another `output_dir`."
            )
        self._saved_here = True
        return super().train(str(resume_from_checkpoint) if resume_from_checkpoint else None, **kwargs)

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the whole model with any adapter merged, the tower alone in `tower/`, and the adapter in `adapter/`."""
        if self._staging is not None and output_dir is not None:
            self._save_what_changes(Path(output_dir))
        else:
            super().save_model(output_dir, _internal_call)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:  # a checkpoint is pushed once it has its final name
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_what_changes(self, folder: Path) -> None:
        if isinstance(self.model, PeftModel):
            self._save_adapter(folder)
        elif tower := self._trained_tower():
            self._save_tower(tower, folder)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Write under another name, then rename: a kill never leaves half a checkpoint to resume from."""
        run = Path(self._get_output_dir(trial))
        checkpoint = run / f"checkpoint-{self.state.global_step}"
        staged = run / STAGING / checkpoint.name
        if self.args.should_save:
            shutil.rmtree(staged.parent, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        staged.mkdir(parents=True, exist_ok=True)
        self._staging = staged.parent
        try:
            Trainer._save_checkpoint(self, model, trial)  # TRL's would write a text model's card
        finally:
            self._staging = None
        best = run / f"checkpoint-{self.state.best_global_step}"
        if best == checkpoint or best.is_dir():
            self.state.best_model_checkpoint = str(best)
        if self.args.should_save:
            self.state.save_to_json(staged / TRAINER_STATE_NAME)
            self._finish_current_push()  # an upload may still be reading a checkpoint that is about to be rotated
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            with suppress(FileNotFoundError):
                checkpoint.rename(staged.parent / "replaced")
            staged.rename(checkpoint)
            shutil.rmtree(staged.parent)
            rotate_checkpoints(str(run), self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.is_deepspeed_enabled:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        engine = self.model_wrapped
        engine.save_checkpoint = partial(engine.save_checkpoint, exclude_frozen_parameters=True)
        try:
            super()._save_optimizer_and_scheduler(output_dir)
        finally:
            del engine.save_checkpoint

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if not (self.is_deepspeed_enabled and resume_from_checkpoint):
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        self._load_from_checkpoint(resume_from_checkpoint)
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        return prepared

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        weights = self._read_checkpoint(Path(resume_from_checkpoint))
        if self.is_deepspeed_enabled:  # its own files hold the weights too; the frozen ones are left out
            deepspeed_load_checkpoint(self.model_wrapped, resume_from_checkpoint, load_module_strict=False)
        elif isinstance(self.model, PeftModel):
            set_peft_model_state_dict(self.model, weights)
        else:
            self.vlm.tower.load_state_dict(weights, strict=False)

    def _read_checkpoint(self, folder: Path) -> dict[str, Tensor]:
        """The checkpoint's weights, once they are known to be exactly those that this trainer trains."""
        if not (folder / RECORD).is_file():
            raise ValueError(f"{folder} is not an AdPO checkpoint: it has no {RECORD}.")
        saved = HardenedTower.load(folder)
        if differing(saved.fingerprint or {}, self._fingerprint):
            raise ValueError(
                f"{folder} was trained from another tower. Resume with the original model, not a saved one."
            )
        weights, expected = saved.weights, set(tower_parameters(self.vlm.tower))
        if isinstance(self.model, PeftModel):
            weights = load_file(folder / ADAPTER_WEIGHTS) if (folder / ADAPTER_WEIGHTS).is_file() else {}
            expected = set(get_peft_model_state_dict(self.model, save_embedding_layers=False))
        if set(weights) != expected:
            raise ValueError(
                f"{folder} holds other weights than this run trains. Resume with the same model and LoRA settings."
            )
        return weights
