"""Each data source of an evaluation with its task, its chosen samples and its conditions."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..data.columns import parse_mapping
from ..files import Json
from . import robustvlm
from .conditions import Condition
from .config import EvaluationConfig
from .matchers import check_settings, matching_task
from .model_sources import distinct, short_labels
from .samples import Sample, choose, digest
from .sampling import UNUSED_PROMPT, read_samples, with_prompts
from .tasks import TASKS, Matching, Retrieval, Task
from .transfer import match_copies, provenance


@dataclass
class EvaluationSet:
    name: str
    label: str
    task: Task
    samples: list[Sample]
    tidy: Callable[[str], str]  # applied to an answer before it is scored
    pinned: Json  # what must not change while a run's records are reused
    columns: set[str]
    uses_the_prompt_setting: bool
    conditions: dict[Condition, int] = field(default_factory=dict)  # each with the number of its records' folder
    _copies: dict[str, dict[str, Path]] = field(default_factory=dict)

    def copies(self, folder: str) -> dict[str, Path]:
        """Each photo's attacked copy in a folder, for those that have one."""
        if folder not in self._copies:
            self._copies[folder] = match_copies(Path(folder), self.samples)
        return self._copies[folder]

    def provenance(self, condition: Condition) -> Json | None:
        return provenance(condition.folder, self.copies(condition.folder)) if condition.folder else None


def read_sets(config: EvaluationConfig, matches_texts: bool = False) -> list[EvaluationSet]:
    """`matches_texts` says that the models are CLIPs or SigLIPs."""
    check_settings(config, matches_texts)
    names = distinct([source if isinstance(source, str) else "dataset" for source in config.data])
    labelled = enumerate(zip(names, short_labels(names), strict=True))
    sets = [_read(config, number, *pair, matches_texts) for number, pair in labelled]
    for folder in config.attacked_dir:
        if not any(each.copies(folder) for each in sets):
            raise ValueError(f"{folder} holds no attacked copy of these photos, such as {sets[0].samples[0].name}.")
    if config.prompt and not any(each.uses_the_prompt_setting for each in sets):
        raise ValueError(UNUSED_PROMPT)
    if config.templates and not config.texts and all(isinstance(each.task, Retrieval) for each in sets):
        raise ValueError("`templates` are for class names, and captions are matched as they are.")
    if absent := [name for _, name in parse_mapping(config.columns) if not any(name in each.columns for each in sets)]:
        raise ValueError(f"`columns` names `{absent[0]}`, which none of the data has.")
    return sets


def _read(config: EvaluationConfig, number: int, name: str, label: str, matches_texts: bool) -> EvaluationSet:
    task_name = config.for_data(config.task, number)
    options = config.data_options(
        image_dir=config.for_data(config.image_dir, number),
        needs_answers=task_name != "photos",
        folders_are_classes=task_name == "classes",
        is_one_of_several=len(config.data) > 1,
    )
    kind, everything, source = read_samples(
        config.data[number], task_name, options, limit=config.limit, seed=config.seed
    )
    task = matching_task(config, kind, everything, source) if matches_texts else TASKS[kind]()
    chosen = choose(everything, config.limit, config.seed)
    is_robustvlm = config.protocol == "robustvlm"
    tidy = robustvlm.adapt(task, name) if is_robustvlm else str
    # Not the chosen alone, so that a photo's score does not depend on the limit. RobustVLM's does.
    corpus = chosen if is_robustvlm and kind == "captions" else everything
    task.fit([sample for sample in corpus if not sample.problem])
    task.prompt = " | ".join(config.prompt) if isinstance(config.prompt, list) else config.prompt or task.prompt
    task.max_completion_length = config.max_completion_length or task.max_completion_length
    samples = with_prompts(chosen, config.prompt, config.seed)
    task.prepare([sample for sample in samples if not sample.problem])
    pinned = {"task": kind, "data_sha256": digest(chosen), "robustvlm's prompts and preprocessing": is_robustvlm}
    if isinstance(task, Matching):
        pinned["texts_sha256"] = hashlib.sha256(repr(task.candidates).encode()).hexdigest()
    return EvaluationSet(name, label, task, samples, tidy, pinned, source.stored_columns, samples != chosen)
