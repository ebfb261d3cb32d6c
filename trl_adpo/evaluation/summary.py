"""From each photo's records to the results: scores, intervals, paired differences, flags and the release gate."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..agreement import words
from ..files import read_json
from ..models.loading import half_precision
from .conditions import Condition
from .config import EvaluationConfig
from .flags import BLOCKING, find_flags
from .intervals import RESAMPLES, estimate
from .protocols import PROTOCOLS
from .runs import FORMAT_VERSION, Run, versions
from .samples import Sample
from .tasks import Task

_NEARLY_ALL_RIGHT = 99


@dataclass(frozen=True)
class Plan:
    """What is scored, and where each score is kept."""

    config: EvaluationConfig
    task: Task
    samples: list[Sample]
    conditions: list[Condition]
    run: Run

    @staticmethod
    def key(model: int, condition: int, sample: int) -> str:
        return f"{model}/{condition}/{sample:06d}"

    @cached_property
    def labels(self) -> list[str]:
        """Each model's last name where that tells them apart, and its whole name where it does not."""
        names = self.config.model
        for labels in ([Path(name).name or name for name in names], names):
            if len(set(labels)) == len(labels):
                return list(labels)
        return [f"{name} ({number})" for number, name in enumerate(names, start=1)]

    @property
    def shown(self) -> int:
        """The condition whose pictures the report shows: the last attack at the largest epsilon."""
        return len(self.conditions) - 1

    @cached_property
    def examples(self) -> list[int]:
        """The first photos in the data, so that nobody picked them."""
        first: dict[str, int] = {}
        for index, sample in enumerate(self.samples):
            if len(first) < self.config.examples and self.conditions[self.shown].covers(sample):
                first.setdefault(sample.name, index)
        return list(first.values())


class _Tally:
    """One model under one condition. It keeps a few numbers a photo, never a picture or an answer."""

    def __init__(self, plan: Plan, model: int, number: int) -> None:
        self.ratios: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
        self.counts: Counter[str] = Counter()
        self.answers: Counter[int] = Counter()
        self.skipped: dict[str, str] = {}
        self.levels_moved = 0
        for index, sample in enumerate(plan.samples):
            record = plan.run.read(plan.key(model, number, index))
            if "skipped" in record:
                self.skipped[sample.name] = record["skipped"]
                continue
            self._add("score", sample, *plan.task.ratio(sample, record["score"]))
            for name in ("perplexity", "clip_score"):
                if record[name] is not None:
                    self._add(name, sample, record[name], 1)
            if number and not plan.task.is_broken(plan.run.read(plan.key(model, 0, index))["score"]):
                self._add("success_rate", sample, 100 * plan.task.is_broken(record["score"]), 1)
            self.counts["faulty"] += record["faulty"]
            self.answers[hash(tuple(words(record["answer"])))] += 1
            self.levels_moved = max(self.levels_moved, record["levels_moved"])
        if not self.counts["score"]:
            raise ValueError(f"None of the images can be read: {next(iter(self.skipped.values()))}.")

    def _add(self, name: str, sample: Sample, numerator: float, denominator: float) -> None:
        above, below = self.ratios[name].get(sample.name, (0, 0))
        self.ratios[name][sample.name] = above + numerator, below + denominator
        self.counts[name] += 1

    def measure(self, name: str, seed: int) -> dict[str, Any] | None:
        if not self.counts[name]:
            return None
        value, interval = estimate(self.ratios[name], seed)
        return {"score": value, "interval": interval, "count": self.counts[name]}


def summarize(plan: Plan) -> dict[str, Any]:
    config, seed = plan.config, plan.config.seed
    tallies = [
        [_Tally(plan, model, number) for number in range(len(plan.conditions))] for model in range(len(plan.labels))
    ]
    photos = len(tallies[0][0].ratios["score"])
    scores, differences, flags = [], [], []
    for model, label in enumerate(plan.labels):
        rows: list[dict[str, Any]] = []
        for condition, tally, first in zip(plan.conditions, tallies[model], tallies[0], strict=True):
            where = {
                "model": label,
                "condition": condition.label,
                "attack": condition.attack,
                "epsilon": condition.epsilon,
            }
            others = {name: tally.measure(name, seed) for name in ("success_rate", "perplexity", "clip_score")}
            checks = {"faulty": tally.counts["faulty"], "levels_moved": tally.levels_moved}
            rows.append(where | (tally.measure("score", seed) or {}) | others | checks)
            if model:
                difference, interval = estimate(tally.ratios["score"], seed, first.ratios["score"])
                differences.append(where | {"baseline": plan.labels[0], "difference": difference, "interval": interval})
        scores += rows
        # One answer is no fault where it is the right one, as in a small sample of yes/no questions.
        is_right = plan.task.name in ("vqa", "pope", "classes") and rows[0]["score"] >= _NEARLY_ALL_RIGHT
        flags += find_flags(label, rows, Counter() if is_right else tallies[model][0].answers, photos)

    return {
        "format_version": FORMAT_VERSION,
        "task": plan.task.name,
        "metric": plan.task.metric,
        "photos": photos,
        "scores": scores,
        "differences": differences,
        "flags": flags,
        "gate": _gate(config.fail_under, plan.labels[-1], scores, flags),
        "skipped": tallies[0][0].skipped,
        "rules": _rules(plan),
        "models": [
            {"label": label, "name": name, "dtype": config.dtype, **plan.run.read(f"{model}/model")}
            for model, (label, name) in enumerate(zip(plan.labels, config.model, strict=True))
        ],
        "attacks": [
            asdict(config.named(name).resolve(True, config.text_encoder is not None)) for name in config.attack
        ],
        "settings": read_json(plan.run.folder / "settings.json"),
        "device": {"type": plan.run.state.device.type, "half_precision": str(half_precision(plan.run.state.device))},
        "versions": versions(),
    }


def _gate(
    threshold: float | None, model: str, scores: list[dict[str, Any]], flags: list[dict[str, str]]
) -> dict[str, Any] | None:
    if threshold is None:
        return None
    lowest = min((row for row in scores if row["model"] == model), key=lambda row: row["score"])
    reasons = [flag["message"] for flag in flags if flag["model"] == model and flag["kind"] in BLOCKING]
    if lowest["score"] < threshold:
        reasons.insert(0, f"{model} scores {lowest['score']:.1f} at {lowest['condition']}, under {threshold:g}.")
    return {"model": model, "fail_under": threshold, "passed": not reasons, "reasons": reasons}


def _rules(plan: Plan) -> dict[str, str]:
    config, task = plan.config, plan.task
    rules = {
        "threat_model": "The attacker knows each model's weights and the prompt, and attacks each model separately. "
        "Every 8-bit value of the photo, at its own size, may move by at most epsilon (L-infinity).",
        "scoring": "Answers are greedy, and come from the rounded 8-bit picture through the model's own processor.",
        "prompt": task.prompt,
        "metric": task.rule,
        "success_rate": task.success_rule,
        "perplexity": "Of each answer under the model that wrote it, given the same picture; averaged over samples.",
        "intervals": f"95% percentile intervals from {RESAMPLES} resamples of whole photos, seed {config.seed}. "
        "Differences are paired.",
    }
    if config.protocol:
        protocol = PROTOCOLS[config.protocol]
        summary = protocol.summary.format(steps=config.steps or protocol.steps)
        rules["protocol"] = (
            f"{config.protocol}: {summary}. The first step is epsilon. "
            "Each sample's worst result counts, the clean one included."
        )
    if config.attacked_dir:
        rules["transfer"] = (
            "These pictures were attacked earlier, perhaps against another model. They bound no white-box attack."
        )
    if config.clip_model:
        rules["clip_score"] = (
            f"100 times the cosine of the clean photo and the answer under {config.clip_model}, at least 0."
        )
    if config.gaussian_noise:
        rules["defence"] = (
            f"Gaussian noise of deviation {255 * config.gaussian_noise:g}/255 is added to every input. "
            "Attacks meet a fresh draw at each step."
        )
    return rules
