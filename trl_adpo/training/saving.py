"""Saved models that stock transformers loads, with the tower, the adapter and their cards."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from accelerate import PartialState
from peft import PeftModel
from transformers import PreTrainedModel, ProcessorMixin

from ..errors import TrainingFailedError
from ..evaluation import load_results
from ..evaluation.results.store import weights_digest
from ..files import Json
from ..models import TextMatcher
from ..models.tower import swapped_tower, tower_parameters
from ..processes import on_first_rank
from ..shipping.artefact import ADAPTER_FOLDER, FOLDER, HardenedTower, fingerprint, not_finite
from ..shipping.card import Artefact, CardDetails, model_card
from ..shipping.stored import config_of
from .collator import DataCollatorForAdPO
from .config import AdPOConfig
from .config_files import ConfigFiles
from .lora import deployable_tower
from .output_folder import OutputFolder, write_card
from .sharding import gathered, master_weights

logger = logging.getLogger(__name__)


class Saver:
    """Writes a model in training. Under ZeRO every rank must call its methods, and the saving rank writes."""

    def __init__(
        self,
        args: AdPOConfig,
        model: PreTrainedModel | PeftModel,
        collator: DataCollatorForAdPO,
        processor: ProcessorMixin,
    ) -> None:
        self.args, self.model, self.vlm = args, model, collator.vlm
        self._files = ConfigFiles(
            self.vlm.model, processor, {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
        )
        with gathered(self.vlm.tower):
            self.fingerprint = fingerprint(collator.reference.weights())
        self._folders: dict[Path, OutputFolder] = {}
        self.folder(args.output_dir)

    def folder(self, path: str | Path) -> OutputFolder:
        path, source = Path(path).expanduser(), self.vlm.model.config.name_or_path
        if source and Path(source).resolve() == path.resolve():
            raise ValueError(f"Saving to {path} would overwrite the original model. Choose another `output_dir`.")
        return self._folders.setdefault(path.resolve(), OutputFolder(path))

    @contextmanager
    def claimed(self, path: str | Path, run_id: str | None = None) -> Iterator[None]:
        """Keep other runs out of a folder, and refuse one that is not `run_id`'s. Every rank must enter this."""
        output = self.folder(path)
        with ExitStack() as stack:

            def claim() -> None:
                stack.enter_context(output.lock.held())
                if run_id:
                    output.require_own(run_id)
                    output.clear_staging()

            on_first_rank(PartialState(), claim)
            yield

    def record(self, settings: Json, run: Json) -> HardenedTower:
        source = self.vlm.model.config.name_or_path
        return HardenedTower(
            weights={},
            config=config_of(self.vlm.tower),
            fingerprint=self.fingerprint,
            base_model=source if source and not Path(source).exists() else None,
            settings=settings,
            preprocessing=json.loads(self._files.processor.image_processor.to_json_string()),
            run=run,
        )

    def save_what_changes(self, folder: Path, record: HardenedTower) -> None:
        """The adapter, or else the tower."""
        if isinstance(self.model, PeftModel):
            self._save_adapter(folder, record)
        elif tower := self._trained_tower():
            replace(record, weights=dict(tower_parameters(tower))).save(folder)

    def save_everything(
        self, path: str | Path, record: HardenedTower, details: CardDetails, hub_name: str | None
    ) -> list[str]:
        """Return the names of the files written, but for the cards. They replace older ones only once all are whole."""
        output, tower = self.folder(path), self._trained_tower()
        if tower is None:  # this rank only lends its shards
            if isinstance(self.model, PeftModel):
                self._save_adapter(output.path, record)
            with gathered(self.model):
                return []
        with output.lock.held():
            output.require_own(record.run_id)
            output.clear_staging()
            with output.staging() as scratch:
                if isinstance(self.model, PeftModel):
                    self._save_adapter(scratch / ADAPTER_FOLDER, record)
                with gathered(self.model):
                    self._save_whole_model(tower, scratch)
                replace(record, weights=dict(tower_parameters(tower))).save(scratch / FOLDER)
                names = output.take(scratch)
            write_card(output.path, self.card(record, "model", hub_name or str(output.path), details))
            for part in self.parts:
                write_card(output.path / part, self.card(record, part, str(output.path / part), details))
        if record.collapse:
            logger.warning("The weights in %s are of a collapsed run, and their card says so.", output.path)
        return names

    @property
    def parts(self) -> list[Artefact]:
        return ["tower", "adapter"] if isinstance(self.model, PeftModel) else ["tower"]

    def card(self, record: HardenedTower, artefact: Artefact, location: str, details: CardDetails) -> str:
        has_template, matches = self._files.processor.chat_template is not None, isinstance(self.vlm, TextMatcher)
        return model_card(record, artefact, location, details, has_chat_template=has_template, matches_texts=matches)

    def card_details(
        self,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        results: str | Path | None = None,
    ) -> CardDetails:
        listed = [tags] if isinstance(tags, str) else tags or []
        return CardDetails(model_name, dataset_name, listed, self._own_results(results) if results else None)

    def _own_results(self, path: str | Path) -> Json:
        """An evaluation's results, cut down to the model that has exactly these weights."""
        results, tower = load_results(path), self._trained_tower()
        with gathered(self.model):
            if tower is None:
                return results
            digests = {weights_digest(self.vlm.model)}  # as `evaluate` meets a loaded model
            with swapped_tower(self.vlm.model, tower):
                dtypes = {each.get("dtype", results["settings"]["dtype"]) for each in results["models"]}
                digests |= {weights_digest(self.vlm.model, getattr(torch, dtype)) for dtype in dtypes}
        own = next((each["label"] for each in reversed(results["models"]) if each["weights_sha256"] in digests), None)
        if own is None:
            raise ValueError(
                f"{path} holds no results of these weights, so they cannot go on their card. "
                "Save the model, and evaluate what was saved."
            )
        return results | {name: [row for row in results[name] if row["model"] == own] for name in ("scores", "flags")}

    def _trained_weights(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        weights = master_weights(module)
        if broken := not_finite(weights):
            raise TrainingFailedError(
                f"The run diverged: {len(broken)} of {len(weights)} trained tensors are not finite, such as "
                f"{broken[0]}. They were not saved, and any checkpoints are kept. Lower `learning_rate`."
            )
        return weights

    def _trained_tower(self) -> PreTrainedModel | None:
        with gathered(self.vlm.tower):
            trained = self._trained_weights(self.vlm.tower)
            return deployable_tower(self.vlm.tower, trained) if self.args.should_save else None

    def _save_adapter(self, folder: Path, record: HardenedTower) -> None:
        with gathered(self.vlm.tower):
            trained = self._trained_weights(self.model)
            if self.args.should_save:
                self.model.save_pretrained(folder, state_dict=trained, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)  # PEFT's card is a blank form
                record.save_record(folder)

    def _save_whole_model(self, tower: PreTrainedModel, folder: Path) -> None:
        model = self.vlm.model
        with swapped_tower(model, tower):
            model.save_pretrained(folder, is_main_process=True)
        self._files.save(folder, self.vlm.frozen_dtype)
