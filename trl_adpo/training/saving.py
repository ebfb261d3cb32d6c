"""Checkpoints that hold only what changes, saved models that stock transformers loads, and pushes to the Hub."""

import copy
import json
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_WEIGHTS
from safetensors.torch import load_file
from torch import Tensor
from transformers import Trainer
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints
from transformers.utils import PushInProgress

from ..files import move_files, read_json
from ..models.tower import swapped_tower, tower_parameters
from ..shipping.artefact import FOLDER, RECORD, HardenedTower, differing, fingerprint
from ..shipping.card import Artefact, model_card
from ..shipping.stored import config_of
from .policy import deployable_tower
from .seam import DPOSeam
from .sharding import gathered, master_weights

ADAPTER_FOLDER = "adapter"
_STAGING = ".saving"


class SavingTrainer(DPOSeam):
    def __init__(self, model: Any, published_processor: Any, **kwargs: Any) -> None:
        collator = kwargs["data_collator"]
        self.vlm = collator.vlm
        # Training edits these, for example by turning the cache off. The saved model gets them as they were.
        self._published = copy.deepcopy((self.vlm.config, self.vlm.model.generation_config, published_processor))
        with gathered(self.vlm.tower):
            self._fingerprint = fingerprint(collator.reference.weights())
        self._staging: Path | None = None
        self._saved_here = False
        super().__init__(model, **kwargs)
        source = self.vlm.config.name_or_path
        if source and Path(source).resolve() == Path(self.args.output_dir).resolve():
            raise ValueError(f"`output_dir` is the folder of the original model, {source}. Choose another.")

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> Any:
        output = Path(self.args.output_dir)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = get_last_checkpoint(output) if output.is_dir() else None
            if resume_from_checkpoint is None:
                raise ValueError(f"There is no checkpoint in {output} to resume from.")
        if resume_from_checkpoint:
            self._read_checkpoint(Path(resume_from_checkpoint))
        elif not self._saved_here and (any(output.glob("checkpoint-*/*")) or (output / "config.json").exists()):
            raise FileExistsError(
                f"{output} holds an earlier run's checkpoints or model. Continue it with `resume_from_checkpoint`, "
                "or choose another `output_dir`."
            )
        self._saved_here = True
        return super().train(str(resume_from_checkpoint) if resume_from_checkpoint else None, **kwargs)

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the whole model with any adapter merged, the tower alone in `tower/`, and the adapter in `adapter/`."""
        folder = Path(output_dir or self.args.output_dir)
        if self._staging is not None:
            self._save_what_changes(folder)
        elif self.args.push_to_hub and not _internal_call:
            self._push(folder, "model", "Model save")
        else:
            self._save_everything(folder)

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        artefact: Artefact = "model",
        **card: Any,
    ) -> Any:
        """Save, then upload the `model`, the `adapter` or the `tower`. No other file in `output_dir` is uploaded.

        `card` takes `create_model_card`'s arguments.
        """
        if artefact not in ("model", "adapter", "tower"):
            raise ValueError(f"`artefact` must be 'model', 'adapter' or 'tower', not {artefact!r}.")
        if artefact == "adapter" and not isinstance(self.model, PeftModel):
            raise ValueError("There is no adapter to push: this trainer was built without `peft_config`.")
        return self._push(
            Path(self.args.output_dir), artefact, commit_message, blocking, token, revision, private, **card
        )

    def create_model_card(self, **card: Any) -> None:
        """Write `output_dir/README.md`. Takes `dataset_name`, `tags`, and `results`: an evaluation's `results.json`."""
        if self.is_world_process_zero():
            self._write_card(Path(self.args.output_dir), "model", self.hub_model_id or self.args.output_dir, **card)

    def _write_card(
        self,
        folder: Path,
        artefact: Artefact,
        location: str,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        results: str | Path | None = None,
    ) -> None:
        logs = [log for log in self.state.log_history if "eval_agreement" in log]
        # With the best checkpoint loaded, the last evaluation is of other weights.
        step = self.state.best_global_step if self.args.load_best_model_at_end else self.state.global_step
        latest: dict[str, float] = next((log for log in reversed(logs) if log["step"] == step), {})
        text = model_card(
            self._record(),
            artefact,
            location,
            has_chat_template=self.processing_class.chat_template is not None,
            monitored={name: value for name, value in latest.items() if name.endswith(("_agreement", "_overlap"))},
            results=read_json(Path(results)) if results else None,
            dataset_name=dataset_name,
            tags=[tags] if isinstance(tags, str) else tags,
        )
        (folder / "README.md").write_text(text, encoding="utf-8")

    def _record(self) -> HardenedTower:
        source = self.vlm.config.name_or_path
        return HardenedTower(
            weights={},
            config=config_of(self.vlm.tower),
            fingerprint=self._fingerprint,
            base_model=source if source and not Path(source).exists() else None,
            settings=self.args.recipe() | {"processes": self.args.world_size, "steps": self.state.global_step},
            preprocessing=json.loads(self._published[2].image_processor.to_json_string()),
        )

    def _trained_tower(self) -> Any:
        """Every rank must call this. Those that save get the tower."""
        with gathered(self.vlm.tower):
            trained = master_weights(self.vlm.tower)
            return deployable_tower(self.vlm.tower, trained) if self.args.should_save else None

    def _save_tower(self, tower: Any, folder: Path) -> None:
        replace(self._record(), weights=dict(tower_parameters(tower))).save(folder)

    def _save_adapter(self, folder: Path) -> None:
        with gathered(self.vlm.tower):
            trained = master_weights(self.model)
            if self.args.should_save:
                self.model.save_pretrained(folder, state_dict=trained, save_embedding_layers=False)
                self._record().save_record(folder)

    def _save_what_changes(self, folder: Path) -> None:
        if isinstance(self.model, PeftModel):
            self._save_adapter(folder)
        elif tower := self._trained_tower():
            self._save_tower(tower, folder)

    def _save_everything(self, folder: Path, **card: Any) -> list[str]:
        """Return the names of the files written. They replace older ones only once all are complete."""
        source = self.vlm.config.name_or_path
        if source and Path(source).resolve() == folder.resolve():
            raise ValueError(f"Saving to {folder} would overwrite the original model. Choose another folder.")
        tower, names = self._trained_tower(), []
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as name:
            scratch = Path(name)
            if isinstance(self.model, PeftModel):
                self._save_adapter(scratch / ADAPTER_FOLDER)
            with gathered(self.model):
                if tower:
                    self._save_whole_model(tower, scratch)
            if tower:
                self._save_tower(tower, scratch / FOLDER)
                location = self.hub_model_id or str(folder)
                self._write_card(scratch, "model", location, **card)
                for part in (FOLDER, ADAPTER_FOLDER):
                    if (scratch / part).is_dir():
                        self._write_card(scratch / part, part, str(folder / part), **card)  # type: ignore[arg-type]
                names = move_files(scratch, folder)
        self._saved_here |= folder.resolve() == Path(self.args.output_dir).resolve()
        return names

    def _save_whole_model(self, tower: Any, folder: Path) -> None:
        model = self.vlm.model
        config, generation_config, processor = self._published
        with swapped_tower(model, tower):
            model.save_pretrained(folder, is_main_process=True)
        # The frozen part's dtype, so that a bfloat16 model does not load at twice its size.
        config.dtype, config.architectures = model.get_input_embeddings().weight.dtype, model.config.architectures
        for name in config.sub_configs:
            getattr(config, name).dtype = config.dtype
        config.save_pretrained(folder)
        generation_config.to_json_file(folder / "generation_config.json")
        processor.save_pretrained(folder)

    def _push(
        self,
        folder: Path,
        artefact: Artefact,
        commit_message: str,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        names = self._save_everything(folder, **card)
        if not self.is_world_process_zero():
            return None
        self._finish_current_push()
        if artefact != "model":
            folder = folder / artefact
            names = [name.removeprefix(f"{artefact}/") for name in names if name.startswith(f"{artefact}/")]
            self._write_card(folder, artefact, self.hub_model_id, **card)
        else:
            names = [name for name in names if not name.endswith("/README.md")]  # their snippets name local folders
        hub: Any = HfApi(token=token or self.args.hub_token)
        return hub.upload_folder(
            repo_id=self.hub_model_id,
            folder_path=folder,
            allow_patterns=names,
            commit_message=commit_message,
            revision=revision or self.args.hub_revision,
            run_as_future=not blocking,
        )

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is not None or not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if busy and not self.args.hub_always_push:
            return
        self._finish_current_push()
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        checkpoint = Path(checkpoint_folder)
        places = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}
        weights_place = ADAPTER_FOLDER if isinstance(self.model, PeftModel) else FOLDER
        resumable = self.args.hub_strategy.value in places
        job = HfApi(token=self.args.hub_token).upload_folder(
            repo_id=self.hub_model_id,
            folder_path=checkpoint,
            path_in_repo=places.get(self.args.hub_strategy.value, weights_place),
            allow_patterns=None if resumable else ["*.safetensors", RECORD, "adapter_config.json"],
            ignore_patterns=["README.md"],
            commit_message=f"Training in progress, step {self.state.global_step}",
            revision=self.args.hub_revision,
            run_as_future=True,
        )
        self.push_in_progress: Any = PushInProgress([job])

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Write under another name, then rename: a kill never leaves half a checkpoint to resume from."""
        run = Path(self._get_output_dir(trial))
        checkpoint = run / f"checkpoint-{self.state.global_step}"
        staged = run / _STAGING / checkpoint.name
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
