"""A hardened tower or an adapter, put into a base model that is in memory."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from peft import PeftConfig, PeftModel
from transformers import PreTrainedModel
from transformers.utils import has_file

from ..files import read_json
from ..models.loading import is_matcher, is_vlm, load_config
from ..models.tower import find_tower, tower_parameters
from .artefact import RECORD, HardenedTower
from .reading import read_hardened, require_fit, require_same_weights
from .stored import StoredModel

_ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class TowerPart:
    """A checkpoint, a tower, an export or a LoRA adapter in a folder."""

    folder: Path

    @property
    def is_adapter(self) -> bool:
        return (self.folder / _ADAPTER).is_file()

    @property
    def base_model(self) -> str | None:
        """The model that it was trained from, if it says."""
        file, key = (_ADAPTER, "base_model_name_or_path") if self.is_adapter else (RECORD, "base_model")
        return read_json(self.folder / file).get(key)

    def check(self, base: str) -> None:
        """Refuse a base model with another tower, without building it."""
        if not self.is_adapter:
            require_fit(read_hardened(str(self.folder), None), str(self.folder), StoredModel(base))
        elif not (self.folder / "adapter_model.safetensors").is_file():
            raise ValueError(f"{self.folder} has no adapter_model.safetensors, and pickles are not loaded.")
        elif (self.folder / RECORD).is_file():
            original = HardenedTower.load(self.folder).fingerprint or {}
            require_same_weights(original, StoredModel(base).tower_weights(), base)

    def apply(self, model: PreTrainedModel, base: str) -> None:
        """Change `model` in place."""
        if not self.is_adapter:
            weights = read_hardened(str(self.folder), None).weights
            for name, parameter in tower_parameters(find_tower(model)).items():
                parameter.data.copy_(weights.get(name, parameter))
            return
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*missing adapter keys")  # PEFT would go on without them
                PeftModel.from_pretrained(
                    model, self.folder, config=read_adapter_config(self.folder)
                ).merge_and_unload()
        except (UserWarning, RuntimeError) as error:
            raise ValueError(f"The adapter in {self.folder} does not fit {base}: {str(error)[:300]}") from error


def read_adapter_config(folder: Path, trainable: bool = False) -> PeftConfig:
    settings = read_json(folder / _ADAPTER)
    if isinstance(settings.get("target_modules"), str):  # version 0.1.0 kept these, though it had not applied them
        settings |= {"layers_to_transform": None, "layers_pattern": None}
    return PeftConfig.from_peft_type(**settings | {"inference_mode": not trainable})


def find_part(name: str) -> TowerPart | None:
    """The part in a folder or a Hub repository, or `None` if the name may be a whole model's."""
    folder = Path(name)
    if not folder.exists():
        if not _is_part_on_hub(name):
            return None
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    return TowerPart(folder) if any((folder / file).is_file() for file in (RECORD, _ADAPTER)) else None


def _is_part_on_hub(name: str) -> bool:
    with suppress(OSError, ValueError):
        if is_vlm(config := load_config(name)) or is_matcher(config):
            return False
    with suppress(OSError, ValueError):  # loading it as a whole model will then say what is wrong
        return any(has_file(name, file) for file in (RECORD, _ADAPTER))
    return False
