"""Pushes to the Hub. Only files that a save has just written are uploaded."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from peft import PeftModel
from transformers.utils import PushInProgress

from ..shipping.artefact import FOLDER, RECORD
from ..shipping.card import Artefact
from .saving import ADAPTER_FOLDER, SavingTrainer


class PushingTrainer(SavingTrainer):
    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        if self.args.push_to_hub and not _internal_call:
            self._push(Path(output_dir or self.args.output_dir).expanduser(), "model", "Model save")
        else:
            super().save_model(output_dir)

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
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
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
