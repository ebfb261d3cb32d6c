"""`trl-adpo evaluate`: score several models on the same photos, under every condition."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from ..files import write_json
from ..models import VisionLanguageModel, load_processor, load_text_encoder
from ..models.loading import require_vlm
from .attacker import load_target
from .conditions import Condition, list_conditions
from .config import EvaluationConfig
from .report import write_report
from .runs import Run, describe, picture_batches, suitable_batch_size
from .samples import Sample, choose, digest, read_samples
from .subject import Outcome, Subject
from .summary import Plan, summarize
from .tasks import Task, make_task
from .token_maps import map_tokens


def evaluate(config: EvaluationConfig | None = None, **settings: Any) -> dict[str, Any]:
    """Write `results.json` and `report.html` to `output_dir`, and return the results. Run it again to resume."""
    config = config or EvaluationConfig(**settings)
    kind, everything = read_samples(config.data, config.task, config.image_dir, config.annotations)
    task, samples = _configured(make_task(kind, everything), config), choose(everything, config.limit, config.seed)
    conditions = list_conditions(config, samples)
    for name in config.model:
        require_vlm(name, trust_remote_code=config.trust_remote_code)
        load_processor(name, trust_remote_code=config.trust_remote_code)
    paired, judge = (load_text_encoder(name) if name else None for name in (config.text_encoder, config.clip_model))

    transfers = [condition.provenance() for condition in conditions if condition.folder]
    run = Run(
        config.output_dir, "settings.json", config.recorded() | {"data_sha256": digest(samples), "transfer": transfers}
    )
    plan = Plan(config, task, samples, conditions, run)
    for encoder in filter(None, (paired, judge)):
        encoder.model.to(run.state.device)

    mine = run.share(len(samples))
    keys = [
        plan.key(model, number, index)
        for model in range(len(config.model))
        for number in range(len(conditions))
        for index in mine
    ]
    done = sum(map(run.has, keys))
    with tqdm(total=len(keys), initial=done, unit="score", smoothing=0, disable=not run.state.is_main_process) as bar:
        for model, name in enumerate(config.model):
            bar.set_description(plan.labels[model])
            vlm = load_target(name, run.state.device, config)
            assert isinstance(vlm, VisionLanguageModel)
            run.pin(f"records/{model}/model.json", describe(vlm))
            _Scorer(plan, model, Subject(vlm, task, config, paired, judge), bar).score(mine)
            del vlm
            gc.collect()  # one model in memory at a time
    run.state.wait_for_everyone()

    results = summarize(plan)
    if run.state.is_main_process:
        write_json(run.folder / "results.json", results)
        write_report(results, plan)
    return results


def _configured(task: Task, config: EvaluationConfig) -> Task:
    if config.prompt and task.name in ("vqa", "pope") and "{question}" not in config.prompt:
        raise ValueError("This task asks questions, so `prompt` must hold {question}.")
    length = config.max_completion_length or task.max_completion_length
    return replace(task, prompt=config.prompt or task.prompt, max_completion_length=length)


@dataclass
class _Scorer:
    plan: Plan
    model: int
    subject: Subject
    bar: Any

    def score(self, indices: Sequence[int]) -> None:
        plan = self.plan
        waiting = (index for index in indices if not all(map(plan.run.has, self._keys(index))))
        size = plan.config.batch_size or suitable_batch_size(self.subject.vlm)
        for pictures in picture_batches(waiting, lambda index: plan.samples[index].picture(), size, self._skip):
            self._score_batch(pictures)

    def _score_batch(self, pictures: dict[int, Tensor]) -> None:
        plan, run = self.plan, self.plan.run
        samples = self._with_references(pictures)
        clean = dict(zip(pictures, self.subject.observe(list(samples.values()), list(pictures.values())), strict=True))
        for number, condition in enumerate(plan.conditions):
            missing = [index for index in pictures if not run.has(plan.key(self.model, number, index))]
            batch = [index for index in missing if condition.covers(samples[index])]
            for index in set(missing) - set(batch):
                run.write(plan.key(self.model, number, index), {"skipped": "it has no attacked copy"})
            if batch:
                self._score(
                    number, condition, batch, [samples[index] for index in batch], [clean[index] for index in batch]
                )
            self.bar.update(len(missing))

    def _keys(self, index: int) -> list[str]:
        return [self.plan.key(self.model, number, index) for number in range(len(self.plan.conditions))]

    def _skip(self, index: int, reason: str) -> None:
        for key in self._keys(index):
            self.plan.run.write(key, {"skipped": reason})
        self.bar.update(len(self.plan.conditions))

    def _with_references(self, pictures: dict[int, Tensor]) -> dict[int, Sample]:
        """Bare photos take the first model's clean answers as their references."""
        plan, subject = self.plan, self.subject
        samples = {index: plan.samples[index] for index in pictures}
        if plan.task.name != "photos":
            return samples
        known = {
            index: plan.run.read(key)["references"][0]
            for index in pictures
            if plan.run.has(key := plan.key(0, 0, index))
        }
        if new := [index for index in pictures if index not in known]:
            prompts = subject.prompts([samples[index] for index in new])
            answers = subject.vlm.answer([pictures[index] for index in new], prompts, plan.task.max_completion_length)
            known.update(zip(new, answers, strict=True))
        return {index: replace(sample, references=(known[index],)) for index, sample in samples.items()}

    def _score(
        self, number: int, condition: Condition, indices: list[int], samples: list[Sample], clean: list[Outcome]
    ) -> None:
        plan, run = self.plan, self.plan.run
        outcomes = condition.apply(self.subject, samples, clean)
        records = self.subject.records(samples, [seen.picture for seen in clean], outcomes)
        for index, before, seen, record in zip(indices, clean, outcomes, records, strict=True):
            key = plan.key(self.model, number, index)
            if number == plan.shown or condition.attack not in ("clean", "noise"):
                record["picture"] = f"pictures/{key}.png"
                run.save_picture(record["picture"], seen.picture)
            if number == plan.shown and index in plan.examples:
                record["tokens"] = map_tokens(self.subject.vlm, before.picture, seen.picture)
            run.write(key, record)
