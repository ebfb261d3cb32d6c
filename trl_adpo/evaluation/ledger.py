"""`settings.json`: what an output folder holds, so that a later run adds to it and computes only what is new."""

from dataclasses import asdict

from ..files import Json, read_json, require_empty, write_json
from .conditions import TRANSFER, WORST, Condition, list_conditions
from .config import EvaluationConfig
from .evaluation_sets import EvaluationSet
from .results.store import RunStore
from .results.versions import FORMAT_VERSION, require_readable, set_aside_version_1

SETTINGS = "settings.json"
# These bear on every record. The other settings belong to one condition or to one data source.
_SHARED = (
    *("prompt", "max_completion_length", "max_thinking_length", "seed", "dtype", "do_image_splitting", "limit"),
    *("gaussian_noise", "noise_draws", "clip_model"),
)


def enrol(store: RunStore, config: EvaluationConfig, models: list[str], sets: list[EvaluationSet]) -> list[int]:
    """Number the models and conditions, after those that the folder holds. Return the models' numbers.

    Each set gets its conditions, the earlier ones included: leaving an attack out would raise the worst case.
    """
    wanted = list_conditions(config)
    ledger = store.once(lambda: _updated(store, config, models, sets, wanted))
    for each in sets:
        entries = [(number, entry) for number, entry in enumerate(ledger["conditions"]) if entry["data"] == each.name]
        conditions = {Condition(**entry["condition"]): number for number, entry in entries}
        each.conditions = dict(sorted(conditions.items(), key=lambda item: _place(item[0])))
    return [ledger["models"].index(name) for name in models]


def _place(condition: Condition) -> tuple[bool, bool, int]:
    return condition.attack == WORST, condition.attack == TRANSFER, -1 if condition.levels is None else condition.levels


def _updated(
    store: RunStore, config: EvaluationConfig, models: list[str], sets: list[EvaluationSet], wanted: list[Condition]
) -> Json:
    shared = {name: getattr(config, name) for name in _SHARED}
    ledger = _earlier(store, shared, sets) or {"models": [], "data": {}, "conditions": []}
    for kind, names in (("models", models), ("data", [each.name for each in sets])):
        if left_out := [name for name in ledger[kind] if name not in names]:
            raise ValueError(f"{store.folder} also holds {left_out[0]}. Name it again, or choose another output_dir.")
    ledger["models"] = list(dict.fromkeys([*ledger["models"], *models]))
    for each in sets:
        pinned = each.pinned | ({"first model": models[0]} if each.task.uses_first_answers else {})
        store.require_same(ledger["data"].setdefault(each.name, pinned), pinned)
        ledger["conditions"] += _new_conditions(store, each, wanted, ledger["conditions"])
    write_json(store.folder / SETTINGS, ledger | {"format_version": FORMAT_VERSION, **shared})
    return ledger


def _earlier(store: RunStore, shared: Json, sets: list[EvaluationSet]) -> Json | None:
    if not (store.folder / SETTINGS).is_file():
        require_empty(store.folder)
        return None
    earlier = read_json(store.folder / SETTINGS)
    require_readable(earlier, store.folder / SETTINGS)
    if earlier["format_version"] == 1:
        now = shared | {"data_sha256": sets[0].pinned["data_sha256"]}
        store.require_same(earlier, {name: value for name, value in now.items() if name in earlier})
        set_aside_version_1(store.folder)
        return None
    store.require_same(earlier, shared)
    return earlier


def _new_conditions(store: RunStore, data: EvaluationSet, wanted: list[Condition], entries: list[Json]) -> list[Json]:
    held = {}
    for entry in (entry for entry in entries if entry["data"] == data.name):
        condition = Condition(**entry["condition"])
        store.require_same(entry, {"transfer": data.provenance(condition)})
        held[condition.identity] = entry["condition"]
    wanted = [condition for condition in wanted if condition.folder is None or data.copies(condition.folder)]
    wanted += [Condition(WORST, levels) for levels in sorted({each.levels for each in wanted if each.levels})]
    for condition in wanted:
        store.require_same(held.get(condition.identity, asdict(condition)), asdict(condition))
    return [
        {"data": data.name, "condition": asdict(condition), "transfer": data.provenance(condition)}
        for condition in wanted
        if condition.identity not in held
    ]
