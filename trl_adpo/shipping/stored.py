"""A saved vision-language model's tower, read and replaced in its files without building the model."""

import json
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForImageTextToText
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ..files import read_json
from ..models.loading import require_vlm
from ..models.tower import find_tower, tower_parameters, tower_prefix

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# What a model needs to load. Other files could be private, or hold the undefended tower in another format.
_COMPANIONS = (
    *("*config.json", "tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", "*.model", "chat_template.*", "LICENSE*"),
    *("additional_chat_templates/*", "qformer_tokenizer/*", _INDEX),
)


def config_of(tower: Any) -> dict[str, Any]:
    return json.loads(tower.config.to_json_string(use_diff=False)) | {"_name_or_path": ""}


class StoredModel:
    def __init__(self, name: str) -> None:
        self.name = name
        with torch.device("meta"):
            self._skeleton = AutoModelForImageTextToText.from_config(require_vlm(name))
        tower = find_tower(self._skeleton)
        self.tower_config = config_of(tower)
        self.tower_shapes = {key: weight.shape for key, weight in tower_parameters(tower).items()}

    @cached_property
    def folder(self) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        return Path(snapshot_download(self.name, allow_patterns=[*_COMPANIONS, "model*.safetensors"]))

    @cached_property
    def _shards(self) -> list[str]:
        if (self.folder / _WEIGHTS).is_file():
            return [_WEIGHTS]
        if not (self.folder / _INDEX).is_file():
            raise ValueError(f"{self.name} has no safetensors weights, and pickles are not loaded.")
        shards = sorted(set(read_json(self.folder / _INDEX)["weight_map"].values()))
        if any(Path(shard).name != shard for shard in shards):
            raise ValueError(f"{self.name}'s index names files outside its folder.")
        return shards

    @cached_property
    def _places(self) -> dict[str, tuple[str, str]]:
        """Each tower weight's shard and its key there, found through the renaming that `from_pretrained` applies."""
        model, prefix = self._skeleton, tower_prefix(self._skeleton)
        renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        known, places = model.state_dict(), {}
        for shard in self._shards:
            with safe_open(self.folder / shard, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    renamed = rename_source_key(key, renamings, [], model.base_model_prefix, known)[0]
                    name = key if key in known else renamed
                    if name.startswith(prefix) and name.removeprefix(prefix) in self.tower_shapes:
                        places[name.removeprefix(prefix)] = shard, key
        if missing := sorted(set(self.tower_shapes) - set(places)):
            raise ValueError(f"{self.name} does not store its tower's {missing[0]} as one tensor.")
        return places

    def tower_weights(self) -> dict[str, Tensor]:
        weights = {}
        for name, (shard, key) in self._places.items():
            with safe_open(self.folder / shard, "pt") as file:
                weights[name] = file.get_tensor(key)
            if not weights[name].is_floating_point() or weights[name].element_size() < 2:
                raise ValueError(
                    f"{self.name}'s tower is quantised. Use the unquantised model, and quantise the result."
                )
        return weights

    def copy_with(self, replacements: Mapping[str, Tensor], folder: Path) -> None:
        """Replacements keep the stored shape and dtype, so their bytes are written over the old ones in a copy."""
        companions = [path for pattern in _COMPANIONS for path in self.folder.glob(pattern) if path.is_file()]
        for path in {*companions, *(self.folder / shard for shard in self._shards)}:
            copy = folder / path.relative_to(self.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        for shard in self._shards:
            with (folder / shard).open("r+b") as file:
                header_size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_size))
                for name, weight in replacements.items():
                    if self._places[name][0] == shard:
                        start, end = header[self._places[name][1]]["data_offsets"]
                        if weight.nbytes != end - start:
                            raise ValueError(f"{self.name} stores {name} in another size than its config gives.")
                        file.seek(8 + header_size + start)
                        file.write(weight.contiguous().flatten().view(torch.uint8).numpy().data)
