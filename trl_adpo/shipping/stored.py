"""A saved model's tower, read and replaced in its files without building the model."""

import json
import re
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ..files import Json, read_json, write_json
from ..models.loading import auto_class, has_safetensors, key_mapping, require_whole_model
from ..models.tower import find_tower, tower_parameters, tower_prefix
from .weight_files import read_tensors, write_tensors

_WEIGHTS, _PICKLE, _INDEX = "model.safetensors", "pytorch_model.bin", "{}.index.json"
# What a model needs to load. Other files could be private, or hold the undefended tower in another format.
COMPANIONS = (
    *(
        "config.json",
        "generation_config.json",
        "*processor_config.json",
        "quantize_config.json",
        "hf_quant_config.json",
    ),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.j*"),
    *("additional_chat_templates/*.jinja", "qformer_tokenizer/*", "LICENSE*"),
)


def config_of(tower: PreTrainedModel) -> Json:
    return json.loads(tower.config.to_json_string(use_diff=False)) | {"_name_or_path": ""}


def copy_companions(source: Path, folder: Path) -> None:
    for path in {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


class StoredModel:
    def __init__(self, name: str) -> None:
        self.name, self.config = name, require_whole_model(name)
        with torch.device("meta"):
            self._skeleton = auto_class(self.config).from_config(self.config)
        tower = find_tower(self._skeleton)
        self.tower_config = config_of(tower)
        self.tower_shapes = {key: weight.shape for key, weight in tower_parameters(tower).items()}

    @cached_property
    def folder(self) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        weights = "model*.safetensors*" if has_safetensors(self.name) else "pytorch_model*.bin*"
        return Path(snapshot_download(self.name, allow_patterns=[*COMPANIONS, weights]))

    @cached_property
    def _shards(self) -> dict[str, dict[str, Tensor]]:
        """Each file is mapped into memory once, and a tensor is read only when it is used."""
        for single in (_WEIGHTS, _PICKLE):
            if (self.folder / single).is_file():
                return {single: read_tensors(self.folder / single)}
            if (index := self.folder / _INDEX.format(single)).is_file():
                shards = sorted(set(read_json(index)["weight_map"].values()))
                if any(Path(shard).name != shard for shard in shards):
                    raise ValueError(f"{self.name}'s index names files outside its folder.")
                return {shard: read_tensors(self.folder / shard) for shard in shards}
        raise ValueError(f"{self.name} has neither {_WEIGHTS} nor {_PICKLE}.")

    @cached_property
    def _places(self) -> dict[str, tuple[str, str]]:
        """Each tower weight's shard and its key there, found through the renaming that `from_pretrained` applies."""
        model, prefix = self._skeleton, tower_prefix(self._skeleton)
        renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        known, mapping, places = model.state_dict(), key_mapping(self.name), {}
        for shard, tensors in self._shards.items():
            for key in tensors:
                name = key
                for pattern, replacement in mapping.items():
                    name = re.sub(pattern, replacement, name)
                if name not in known:
                    name = rename_source_key(name, renamings, [], model.base_model_prefix, known)[0]
                if name.startswith(prefix) and name.removeprefix(prefix) in self.tower_shapes:
                    places[name.removeprefix(prefix)] = shard, key
        if missing := sorted(set(self.tower_shapes) - set(places)):
            raise ValueError(f"{self.name} does not store its tower's {missing[0]} as one tensor.")
        return places

    def tower_weights(self) -> dict[str, Tensor]:
        weights = {name: self._shards[shard][key] for name, (shard, key) in self._places.items()}
        for name, weight in weights.items():
            if not weight.is_floating_point() or weight.element_size() < 2:
                raise ValueError(
                    f"{self.name}'s tower is quantised. Use the unquantised model, and quantise the result."
                )
            if weight.shape != self.tower_shapes[name]:
                raise ValueError(f"{self.name} stores {name} in another size than its config gives.")
        return weights

    def copy_with(self, replacements: Mapping[str, Tensor], folder: Path) -> None:
        """The copy has the same keys and shards, as safetensors."""
        copy_companions(self.folder, folder)
        shards = {shard: dict(tensors) for shard, tensors in self._shards.items()}
        for name, weight in replacements.items():
            shard, key = self._places[name]
            shards[shard][key] = weight
        files = {re.sub(r"^pytorch_(.*)\.bin$", r"\1.safetensors", shard): tensors for shard, tensors in shards.items()}
        for file, tensors in files.items():
            write_tensors(tensors, folder / file)
        if list(files) != [_WEIGHTS]:
            size = sum(weight.nbytes for tensors in files.values() for weight in tensors.values())
            places = {key: file for file, tensors in files.items() for key in tensors}
            write_json(folder / _INDEX.format(_WEIGHTS), {"metadata": {"total_size": size}, "weight_map": places})
