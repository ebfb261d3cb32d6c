"""Checkpoints that hold only what changes, appear whole or not at all, and resume exactly."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS
from safetensors.torch import load_file
from torch import Tensor
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

from ..models.tower import tower_parameters
from ..shipping.artefact import RECORD, HardenedTower, differing, not_finite
from ..shipping.parts import read_adapter_config

if TYPE_CHECKING:
    from .trainer import AdPOTrainer

_LORA_RECIPE = ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def find_checkpoint(wanted: str | Path | bool | None, output_dir: str) -> Path | None:
    """The folder that `resume_from_checkpoint` stands for. A flag or a YAML file may give `true` as text."""
    wanted = {"true": True, "false": False}.get(str(wanted).lower(), wanted)
    if not wanted:
        return None
    if wanted is True:
        output = Path(output_dir).expanduser()
        if not output.is_dir() or (wanted := get_last_checkpoint(output)) is None:
            raise ValueError(f"There is no checkpoint in {output} to resume from.")
    folder = Path(str(wanted)).expanduser()
    if missing := [name for name in (RECORD, TRAINER_STATE_NAME) if not (folder / name).is_file()]:
        raise ValueError(f"{folder} is not an AdPO checkpoint: it has no {missing[0]}.")
    return folder


class Checkpoints:
    def __init__(self, trainer: "AdPOTrainer") -> None:
        self.trainer = trainer

    def save(self, record: HardenedTower) -> Path:
        """Write under another name, then rename: a kill never leaves half a checkpoint. Every rank must call this."""
        trainer, state, is_saver = self.trainer, self.trainer.state, self.trainer.args.should_save
        output = trainer.saver.folder(trainer.args.output_dir)
        checkpoint = output.path / f"checkpoint-{state.global_step}"
        best = output.path / f"checkpoint-{state.best_global_step}"
        with output.staging(is_saver) as scratch:
            (staged := scratch / checkpoint.name).mkdir(exist_ok=True)
            trainer.saver.save_what_changes(staged, record)
            trainer.write_training_state(staged)
            if best == checkpoint or best.is_dir():
                state.best_model_checkpoint = str(best)
            if is_saver:
                state.save_to_json(staged / TRAINER_STATE_NAME)
            trainer.accelerator.wait_for_everyone()
            if is_saver:
                with suppress(FileNotFoundError):
                    checkpoint.rename(scratch / "replaced")
                staged.rename(checkpoint)
                limit = trainer.args.save_total_limit
                rotate_checkpoints(str(output.path), limit, state.best_model_checkpoint, use_mtime=True)
        trainer.accelerator.wait_for_everyone()
        return checkpoint

    def load(self, folder: Path) -> None:
        trainer, weights = self.trainer, self.read(folder)
        if trainer.is_deepspeed_enabled:  # its own files hold the weights too
            trainer.load_deepspeed_state(folder)
        elif isinstance(trainer.model, PeftModel):
            set_peft_model_state_dict(trainer.model, weights)
        else:
            trainer.vlm.tower.load_state_dict(weights, strict=False)

    def read(self, folder: Path) -> dict[str, Tensor]:
        """The checkpoint's weights, once they are known to be exactly those that this trainer trains."""
        model, saved = self.trainer.model, HardenedTower.load(folder)
        if differing(saved.fingerprint or {}, self.trainer.saver.fingerprint):
            raise ValueError(
                f"{folder} was trained from another tower. Resume with the original model, not a saved one."
            )
        weights, expected = saved.weights, set(tower_parameters(self.trainer.vlm.tower))
        if isinstance(model, PeftModel):
            weights = load_file(folder / ADAPTER_WEIGHTS) if (folder / ADAPTER_WEIGHTS).is_file() else {}
            expected = set(get_peft_model_state_dict(model, save_embedding_layers=False))
        if set(weights) != expected:
            raise ValueError(
                f"{folder} holds other weights than this run trains. Resume with the same model and LoRA settings."
            )
        if broken := not_finite(weights):
            raise ValueError(f"{folder} is of a run that diverged: {broken[0]} is not finite. Resume an earlier one.")
        if isinstance(model, PeftModel):
            recorded = read_adapter_config(folder)
            for name in _LORA_RECIPE:
                if (then := getattr(recorded, name)) != (now := getattr(model.active_peft_config, name)):
                    raise ValueError(f"{folder} was trained with LoRA's `{name}={then}`, and this run has {now}.")
        return weights
