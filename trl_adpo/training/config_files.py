"""A saved model's config and processor. The original's own files are kept where nothing has changed.

Written anew, they would be in the newest format, which transformers 4 misreads without a word.
"""

import copy
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoConfig, AutoProcessor, GenerationConfig, PreTrainedModel, ProcessorMixin
from transformers.utils import cached_file

from ..files import Json, read_json, write_json
from ..models.loading import hub_arguments, key_mapping
from ..shipping.stored import copy_companions

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_NOT_SETTINGS = ("transformers_version", "_name_or_path", "architectures", "dtype")


class ConfigFiles:
    """Make it before training, which edits the model's config, for example by turning the cache off."""

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin, loading: Json) -> None:
        self._config, self._generation, self.processor = copy.deepcopy(
            (model.config, model.generation_config if model.can_generate() else None, processor)
        )
        self._config.architectures = [type(model).__name__]
        self._loading = hub_arguments(loading)
        self._source = _folder_of(model.config.name_or_path, self._loading)

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        """`dtype` is the frozen part's, so that a bfloat16 model does not load at twice its size."""
        for part in (self._config, *(getattr(self._config, name) for name in self._config.sub_configs)):
            part.dtype = dtype
        source = self._source if self._source and (self._source / _CONFIG).is_file() else None
        if source and self._has_the_processor_of(source):
            copy_companions(source, folder)
        else:
            self.processor.save_pretrained(folder)
        if source:
            original = AutoConfig.from_pretrained(source, trust_remote_code=self._loading["trust_remote_code"])
            stored, name = read_json(source / _CONFIG), str(dtype).removeprefix("torch.")
            changed = _with_changes(stored, original.to_dict(), self._config.to_dict(), name)
            if dtype != torch.float32 and not {"dtype", "torch_dtype"} & set(changed):
                changed["dtype"] = name
            if changed == stored:
                (folder / _CONFIG).write_bytes((source / _CONFIG).read_bytes())
            else:
                write_json(folder / _CONFIG, changed)
        else:
            self._config.save_pretrained(folder)
        if self._generation is None:
            return
        if source and (source / _GENERATION).is_file() and GenerationConfig.from_pretrained(source) == self._generation:
            (folder / _GENERATION).write_bytes((source / _GENERATION).read_bytes())
        else:
            self._generation.to_json_file(folder / _GENERATION)

    def _has_the_processor_of(self, source: Path) -> bool:
        try:
            original = AutoProcessor.from_pretrained(source, trust_remote_code=self._loading["trust_remote_code"])
        except (OSError, ValueError):  # the user gave one, since the model has none
            return False
        return _description(original) == _description(self.processor)


def _description(processor: ProcessorMixin) -> tuple[object, ...]:
    tokenizer = getattr(processor, "tokenizer", None)
    if tokenizer is None:
        return ()
    words = tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.padding_side
    return type(processor), processor.to_json_string(), processor.chat_template, *words


def _folder_of(name: str, hub: Json) -> Path | None:
    """A checkpoint in another project's format has no files to keep."""
    with suppress(OSError, ValueError):
        if name and not key_mapping(name, **hub):
            where = {key: value for key, value in hub.items() if key != "trust_remote_code"}
            return Path(cached_file(name, _CONFIG, **where)).parent
    return None


def _with_changes(stored: Json, before: Json, after: Json, dtype: str) -> Json:
    """`stored` is a file's content, `before` the config that it gives, and `after` the config that is wanted."""
    changed = stored | {key: dtype for key in ("dtype", "torch_dtype") if key in stored}
    for key, value in after.items():
        if isinstance(value, dict) and "model_type" in value and isinstance(stored.get(key), dict):
            changed[key] = _with_changes(stored[key], before[key], value, dtype)
        elif (
            key not in _NOT_SETTINGS and value != before.get(key) and not _is_same_but_for_type(value, before.get(key))
        ):
            changed[key] = value
    return changed


def _is_same_but_for_type(first: object, second: object) -> bool:
    """For a part of the config that the file leaves to its defaults."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return False
    return all(value == second.get(key) for key, value in first.items() if key not in _NOT_SETTINGS)
