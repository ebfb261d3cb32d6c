"""One model's records on one set, added up condition by condition."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ...files import Json
from ..conditions import CLEAN, NOISE, TRANSFER, WORST, Condition
from ..evaluation_sets import EvaluationSet
from ..samples import Sample
from ..scoring import keys_to_score, record_key
from ..tasks import Task
from .intervals import estimate, estimate_share
from .store import RunStore

_SHARES = ("success_rate", "hit_rate")
MEASURES = (*_SHARES, "perplexity", "clip_score")


@dataclass
class Tally:
    """One condition. It keeps a few numbers a photo, never a picture."""

    task: Task
    ratios: dict[str, dict[str, tuple[float, float]]] = field(default_factory=lambda: defaultdict(dict))
    counts: Counter[str] = field(default_factory=Counter)
    skipped: dict[str, str] = field(default_factory=dict)
    levels_moved: int = 0

    def add(self, sample: Sample, record: Json, clean: Json | None) -> None:
        if "skipped" in record:
            self.skipped[sample.name] = record["skipped"]
            return
        self._add("score", sample, *self.task.ratio(sample, record["score"]))
        for name in ("perplexity", "clip_score"):
            if record[name] is not None:
                self._add(name, sample, record[name], 1)
        if record["hit"] is not None:  # a targeted attack succeeds by its hits
            for name in _SHARES:
                self._add(name, sample, 100 * record["hit"], 1)
        elif clean and not self.task.is_broken(clean["score"]):
            self._add("success_rate", sample, 100 * self.task.is_broken(record["score"]), 1)
        self.counts.update({name: record[name] for name in ("faulty", "missed_by_gradients", "unfinished_thoughts")})
        self.counts["unchanged"] += not record["levels_moved"]
        self.levels_moved = max(self.levels_moved, record["levels_moved"])

    def measure(self, name: str, seed: int, baseline: "Tally | None" = None) -> Json | None:
        if not self.counts[name]:
            return None
        ratios, other = self.ratios[name], baseline.ratios[name] if baseline else None
        is_share = name in _SHARES or (name == "score" and self.task.is_share)
        value, interval = estimate_share(ratios, other) if is_share else estimate(ratios, seed, other)
        return {"score": value, "interval": interval, "count": self.counts[name]}

    def _add(self, name: str, sample: Sample, numerator: float, denominator: float) -> None:
        above, below = self.ratios[name].get(sample.name, (0, 0))
        self.ratios[name][sample.name] = above + numerator, below + denominator
        self.counts[name] += 1


def add_up(
    store: RunStore, model: int, data: EvaluationSet
) -> tuple[dict[Condition, Tally], list[tuple[Sample, Json]]]:
    """Each condition's tally, and the clean records. The worst cases' records are written on the way."""
    tallies = {condition: Tally(data.task) for condition in data.conditions}
    answered = []
    for index, sample in enumerate(data.samples):
        records = {condition: store.read(key) for condition, key in keys_to_score(model, data, index).items()}
        clean = records[Condition(CLEAN)]
        for condition, number in data.conditions.items():
            if condition.attack == WORST:
                records[condition] = clean if "skipped" in clean else _worst(records, condition.levels or 0)
                store.write(record_key(model, number, index), records[condition])
            tallies[condition].add(sample, records[condition], None if condition.attack == CLEAN else clean)
        if "skipped" not in clean:
            answered.append((sample, {name: clean[name] for name in ("answer", "score")}))
    for tally in tallies.values():
        if not tally.counts["score"]:
            raise ValueError(f"None of the images can be read: {next(iter(tally.skipped.values()))}.")
    return tallies, answered


def _worst(records: dict[Condition, Json], levels: int) -> Json:
    """The lowest score among the pictures that this epsilon allows. On a tie, that of a real attack."""
    allowed = {
        condition: record
        for condition, record in records.items()
        if "skipped" not in record
        and (condition.levels == levels or (condition.attack in (CLEAN, TRANSFER) and record["levels_moved"] <= levels))
    }
    chosen = min(allowed, key=lambda each: (allowed[each]["score"], each.attack == CLEAN, each.attack == NOISE))
    faulty = any(record["faulty"] for record in allowed.values())
    return allowed[chosen] | {"condition": chosen.label(with_target=True), "faulty": faulty, "hit": None}
