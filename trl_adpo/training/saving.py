"""Saved models that stock transformers loads, with the tower, the adapter and their cards."""

import copy
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel

from ..evaluation import load_results
from ..files import move_files
from ..models.tower import swapped_tower, tower_parameters
from ..shipping.artefact import FOLDER, HardenedTower, fingerprint
from ..shipping.card import Artefact, model_card
from ..shipping.stored import config_of
from .policy import deployable_tower
from .seam import DPOSeam
from .sharding import gathered, master_weights

ADAPTER_FOLDER = "adapter"
STAGING = ".saving"


class SavingTrainer(DPOSeam):
    def __init__(self, model: Any, published_processor: Any, **kwargs: Any) -> None:
        collator = kwargs["data_collator"]
        self.vlm = collator.vlm
        # Training edits these, for example by turning the cache off. The saved model gets them as they were.
        self._published = copy.deepcopy((self.vlm.config, self.vlm.model.generation_config, published_processor))
        with gathered(self.vlm.tower):
            self._fingerprint = fingerprint(collator.reference.weights())
        self._saved_here = False
        super().__init__(model, **kwargs)
        self._protect_the_original(Path(self.args.output_dir))

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        self._save_everything(Path(output_dir or self.args.output_dir).expanduser())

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
            results=load_results(results) if results else None,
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

    def _save_everything(self, folder: Path, **card: Any) -> list[str]:
        """Return the names of the files written. They replace older ones only once all are complete."""
        self._protect_the_original(folder)
        tower, names = self._trained_tower(), []
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as name:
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

    def _protect_the_original(self, folder: Path) -> None:
        source = self.vlm.config.name_or_path
        if source and Path(source).resolve() == folder.resolve():
            raise ValueError(f"Saving to {folder} would overwrite the original model. Choose another `output_dir`.")
