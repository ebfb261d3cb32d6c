"""Each data source of an evaluation with its task, its chosen samples and its conditions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..files import Json
from . import robustvlm
from .conditions import Condition
from .config import EvaluationConfig
from .model_sources import distinct, short_labels
from .samples import Sample, choose, digest, read_samples
from .tasks import TASKS, Task
from .transfer import match_copies, provenance


@dataclass
class EvaluationSet:
    name: str
    label: str
    task: Task
    samples: list[Sample]
    tidy: Callable[[str], str]  # applied to an answer before it is scored
    pinned: Json  # what must not change while a run's records are reused
    conditions: dict[Condition, int] = field(default_factory=dict)  # each with the number of its records' folder
    _copies: dict[str, dict[str, Path]] = field(default_factory=dict)

    def copies(self, folder: str) -> dict[str, Path]:
        """Each photo's attacked copy in a folder, for those that have one."""
        if folder not in self._copies:
            self._copies[folder] = match_copies(Path(folder), self.samples)
        return self._copies[folder]

    def provenance(self, condition: Condition) -> Json | None:
        return provenance(condition.folder, self.copies(condition.folder)) if condition.folder else None


def read_sets(config: EvaluationConfig) -> list[EvaluationSet]:
    names = distinct([source if isinstance(source, str) else "dataset" for source in config.data])
    sets = [_read(config, number, *pair) for number, pair in enumerate(zip(names, short_labels(names), strict=True))]
    for folder in config.attacked_dir:
        if not any(each.copies(folder) for each in sets):
            raise ValueError(f"{folder} holds no attacked copy of these photos, such as {sets[0].samples[0].name}.")
    if config.prompt and all(sample.prompt for each in sets for sample in each.samples):
        raise ValueError("Every row of the data brings its own `prompt`, so the `prompt` setting would not be used.")
    return sets


def _read(config: EvaluationConfig, number: int, name: str, label: str) -> EvaluationSet:
    task_name, image_dir = config.for_data(config.task, number), config.for_data(config.image_dir, number)
    kind, everything = read_samples(config.data[number], task_name, image_dir, config.annotations)
    task, samples = TASKS[kind](), choose(everything, config.limit, config.seed)
    is_robustvlm = config.protocol == "robustvlm"
    tidy = robustvlm.adapt(task, name) if is_robustvlm else str
    # The whole file, so that a photo's score does not depend on which others were chosen. RobustVLM's does.
    task.fit(samples if is_robustvlm and kind == "captions" else everything)
    if config.prompt and samples[0].question and "{question}" not in config.prompt:
        raise ValueError("This task asks questions, so `prompt` must hold {question}.")
    task.prompt = config.prompt or task.prompt
    task.max_completion_length = config.max_completion_length or task.max_completion_length
    task.prepare(samples)
    pinned = {"task": kind, "data_sha256": digest(samples), "robustvlm's prompts and preprocessing": is_robustvlm}
    return EvaluationSet(name, label, task, samples, tidy, pinned)
