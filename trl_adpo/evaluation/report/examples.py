"""The photos that the report shows: those on which the last model failed."""

from collections.abc import Sequence

from ...files import Json
from ...images import read_picture, to_image
from ...models import AnsweringModel
from ..conditions import CLEAN, Condition
from ..evaluation_sets import EvaluationSet
from ..results.store import RunStore
from ..scoring import record_key
from . import figures
from .token_maps import map_tokens


def find_examples(
    store: RunStore, models: Sequence[Json], data: EvaluationSet, last_model: AnsweringModel, count: int
) -> Json | None:
    """The largest falls under the last condition, which is the worst case at the largest epsilon where there is one.

    If no score fell, the first photos are shown.
    """
    if count < 1:
        return None
    *_, shown = data.conditions
    numbers = data.conditions[Condition(CLEAN)], data.conditions[shown]
    falls = {}
    for index in range(len(data.samples)):
        before, after = (store.read(record_key(models[-1]["number"], number, index)) for number in numbers)
        others = (store.read(record_key(model["number"], numbers[1], index)) for model in models[:-1])
        if not any("skipped" in record for record in (after, *others)):
            falls[index] = before["score"] - after["score"]
    failures = sorted((index for index, fall in falls.items() if fall > 0), key=lambda index: -falls[index])
    chosen: dict[str, int] = {}
    for index in failures or falls:
        if len(chosen) < count:
            chosen.setdefault(data.samples[index].name, index)
    photos = [
        [_strip(store, model, data, numbers, index, last_model if model is models[-1] else None) for model in models]
        for index in chosen.values()
    ]
    return {"condition": shown.label(with_target=True), "failures": len(failures), "photos": photos}


def _strip(
    store: RunStore,
    model: Json,
    data: EvaluationSet,
    numbers: tuple[int, int],
    index: int,
    vlm: AnsweringModel | None,
) -> Json:
    before, after = (store.read(record_key(model["number"], number, index)) for number in numbers)
    clean, attacked = (
        read_picture(store.folder / record["picture"]) if "picture" in record else data.samples[index].picture()
        for record in (before, after)
    )
    change, gain = figures.difference(clean, attacked)
    tokens = map_tokens(vlm, clean, attacked) if vlm else None
    return {
        "label": model["label"],
        "before": before,
        "after": after,
        "clean": figures.fitted(to_image(clean)),
        "attacked": figures.fitted(to_image(attacked)),
        "change": change,
        "gain": gain,
        "clusters": [figures.cluster_map(labels) for labels in tokens["clusters"]] if tokens else [],
        "tsne": figures.tsne(tokens["tsne"]) if tokens else None,
    }
