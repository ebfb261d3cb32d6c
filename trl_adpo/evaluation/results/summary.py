"""The content of `results.json`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import mean

from ...files import Json
from ...models.devices import half_precision
from ..conditions import CLEAN, Condition
from ..config import PROTOCOLS, EvaluationConfig
from ..evaluation_sets import EvaluationSet
from . import statements
from .flags import Flag, answer_flags, attack_flags, count_readings, model_flags
from .gate import judge
from .store import RunStore, versions
from .tally import MEASURES, Tally, add_up
from .versions import FORMAT_VERSION

_COUNTS = ("faulty", "missed_by_gradients", "unchanged", "unfinished_thoughts")


def summarize(store: RunStore, config: EvaluationConfig, models: list[Json], sets: list[EvaluationSet]) -> Json:
    device = store.state.device
    conditions = dict.fromkeys(condition for data in sets for condition in data.conditions)
    single = [each.single_attack for each in conditions if each.is_white_box and each.attack not in PROTOCOLS]
    results: Json = {
        "format_version": FORMAT_VERSION,
        **{name: [] for name in ("data", "scores", "differences")},
        "flags": [_flag(flag, model, None) for model, flag in model_flags(models)],
        "models": models,
        "attacks": [asdict(attack) for attack in dict.fromkeys(single)],
        "settings": _settings(config, models, sets),
        "device": {"type": device.type, "half_precision": str(half_precision(device))},
        "versions": versions(),
    }
    for data in sets:
        _add_set(results, store, config, data, len(sets) > 1)
    results |= {name: results["data"][0][name] for name in ("task", "metric", "photos", "rules")}
    return results | {
        "skipped": {name: reason for data in results["data"] for name, reason in data["skipped"].items()},
        "hit_rates": list(_mean_hit_rates(results["scores"])),
        "gate": judge(config, results),
        "verdict": list(statements.verdict(results, sets)),
        "preprocessing_changes": list(statements.preprocessing_changes(config, models)),
        "not_covered": list(statements.not_covered(results, sets)),
        "protocol_notes": list(statements.robustvlm_notes(config, results, sets)),
    }


def _add_set(
    results: Json, store: RunStore, config: EvaluationConfig, data: EvaluationSet, is_one_of_many: bool
) -> None:
    baseline, distinct_answers = results["models"][0], {}
    first: dict[Condition, Tally] = {}
    with_target = len({condition.target for condition in data.conditions} - {None}) > 1
    for model in results["models"]:
        tallies, clean = add_up(store, model["number"], data)
        first, rows = first or tallies, []
        for condition, tally in tallies.items():
            where = {
                "model": model["label"],
                "data": data.label,
                "condition": condition.label(with_target),
                "attack": condition.attack,
                "epsilon": condition.epsilon,
            }
            records = f"records/{model['number']}/{data.conditions[condition]}"
            rows.append(where | _scores(tally, config.seed) | {"target": condition.target, "records": records})
            if model is not baseline:
                results["differences"].append(
                    where | _difference(tally, first[condition], model, baseline, config.seed)
                )
        results["scores"] += rows
        found = (*attack_flags(rows), *answer_flags(data.task, clean))
        results["flags"] += [_flag(flag, model["label"], data.label, is_one_of_many) for flag in found]
        distinct_answers[model["label"]] = len(count_readings(data.task, clean))
    unattacked = first[Condition(CLEAN)]
    results["data"].append(
        {
            "label": data.label,
            "name": data.name,
            "task": data.task.name,
            "metric": data.task.metric,
            "samples": len(data.samples),
            "photos": len(unattacked.ratios["score"]),
            "skipped": unattacked.skipped,
            "distinct_answers": distinct_answers,
            "sha256": data.pinned["data_sha256"],
            "rules": statements.rules(config, data),
        }
    )


def _scores(tally: Tally, seed: int) -> Json:
    return {
        "metric": tally.task.metric,
        **(tally.measure("score", seed) or {}),
        **{name: tally.measure(name, seed) for name in MEASURES},
        **{name: tally.counts[name] for name in _COUNTS},
        "levels_moved": tally.levels_moved,
    }


def _difference(tally: Tally, first: Tally, model: Json, baseline: Json, seed: int) -> Json:
    paired = tally.measure("score", seed, first) or {}
    # One model given twice differs from itself on no photo, seen or unseen.
    is_same = model["weights_sha256"] == baseline["weights_sha256"] and tally.ratios["score"] == first.ratios["score"]
    interval = [0.0, 0.0] if is_same else paired["interval"]
    return {"baseline": baseline["label"], "difference": paired["score"], "interval": interval}


def _flag(flag: Flag, model: str, data: str | None, names_data: bool = False) -> Json:
    message = f"{model}{f' on {data}' if names_data else ''}: {flag.message}"
    return {"kind": flag.kind, "model": model, "data": data, "message": message, "blocking": flag.blocking}


def _mean_hit_rates(scores: Sequence[Json]) -> Iterator[Json]:
    groups = defaultdict(list)
    for row in scores:
        if row["hit_rate"]:
            groups[row["model"], row["data"], row["epsilon"]].append(row["hit_rate"]["score"])
    for (model, data, epsilon), rates in groups.items():
        yield {"model": model, "data": data, "epsilon": epsilon, "targets": len(rates), "hit_rate": mean(rates)}


def _settings(config: EvaluationConfig, models: list[Json], sets: list[EvaluationSet]) -> Json:
    settings = config.recorded(leaving_out=("fail_under", "max_clean_drop", "examples"))
    settings["data"] = [data.name for data in sets]
    for name in ("data", "task", "image_dir", "target"):
        settings[name] = settings[name][0] if len(settings[name]) == 1 else settings[name] or None
    conditions = [(data, condition) for data in sets for condition in data.conditions]
    return settings | {
        "model": [model["name"] for model in models],
        "epsilon": sorted({each.epsilon for _, each in conditions if each.epsilon is not None}),
        "protocol": next((each.attack for _, each in conditions if each.attack in config.protocols), None),
        "data_sha256": sets[0].pinned["data_sha256"],
        "transfer": [data.provenance(each) for data, each in conditions if each.folder],
    }
