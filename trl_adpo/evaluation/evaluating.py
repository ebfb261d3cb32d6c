"""`trl-adpo evaluate`: score several models on the same photos, under every condition."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..files import Json, write_json
from ..models import AnsweringModel, TextMatcher, load_text_encoder
from ..models.gradient_check import cut_gradient
from ..terminal import printable
from .attacker import require_whole_gradients
from .batching import Batcher, suitable_dtype
from .conditions import Condition
from .config import EvaluationConfig
from .evaluation_sets import EvaluationSet, read_sets
from .examiner import Examiner
from .ledger import enrol
from .model_sources import ModelSource, distinct, find_models, short_labels
from .report.page import write_report
from .results.store import RunStore, describe
from .results.summary import summarize
from .scoring import Scorer, keys_to_score
from .tasks import Matching


def evaluate(config: EvaluationConfig | None = None, **settings: object) -> Json:
    """Attack and score models, write `results.json` and `report.html` to `output_dir`, and return the results.

    Run it again to resume, or to add a model, a data source, an epsilon or an attack. Only what is new is computed.

    Args:
        config: The settings. Without it, the keywords must give `model`, `data` and `output_dir`.
        **settings: Fields of `EvaluationConfig`, which replace those of `config`.

    Example:
        >>> results = evaluate(model=["original", "hardened"], data="captions.jsonl", output_dir="report")
        >>> print(*results["verdict"])
    """
    config = replace(config, **settings) if config else EvaluationConfig(**settings)  # type: ignore[arg-type]
    models = find_models(config)
    sets, store = read_sets(config, models[0].matches_texts), RunStore(config.output_dir)
    named = [str(model.base) for model in models if model.vlm is None]
    config = replace(config, dtype=config.dtype or suitable_dtype(named, store.state.device, config.trust_remote_code))
    text_encoder = cache(partial(load_text_encoder, device=store.state.device))
    if config.text_encoder:
        text_encoder(config.text_encoder)  # a wrong name fails before the folder is made
    judge = text_encoder(config.clip_model) if config.clip_model else None

    names = [model.name for model in models]
    numbers = enrol(store, config, distinct(names), sets)
    described: list[Json] = []
    embedded: dict[str, Tensor] = {}
    with _progress(store, numbers, sets) as bar:
        for model, number, label in zip(models, numbers, short_labels(names), strict=True):
            bar.set_description(printable(label))
            with model.loaded(store.state.device, config) as vlm:
                resize = _resizing(vlm, model) if config.protocol == "robustvlm" else None
                cut = _checked_gradient(vlm, [condition for data in sets for condition in data.conditions])
                identity = describe(vlm)
                store.pin(f"{number}/model", identity)
                described.append(
                    _description(model, vlm, label, number)
                    | identity
                    | {"resized": resize is not None, "cut_gradient": cut}
                )
                batcher = Batcher(vlm, config.batch_size)
                for data in sets:
                    if isinstance(vlm, TextMatcher) and isinstance(data.task, Matching):
                        vlm.offer(data.task.candidates, embedded)
                    reading = config.seed, config.gaussian_noise, config.max_thinking_length, judge, data.tidy
                    examiner = Examiner(vlm, data.task, *reading)
                    scorer = Scorer(config, store, number, data, examiner, text_encoder, resize, batcher, bar)
                    scorer.require_mostly_usable()
                    if data.task.uses_first_answers and model is models[0]:
                        scorer.take_answers_as_references()
                    scorer.score()
                if model is models[-1]:  # the report's token maps need it
                    store.state.wait_for_everyone()
                    results = store.once(partial(_finish, store, config, described, sets, vlm))
            del vlm, examiner, scorer, resize, batcher
            gc.collect()  # one model in memory at a time
    return results


def _progress(store: RunStore, models: list[int], sets: list[EvaluationSet]) -> tqdm:
    done = [
        store.has(key)
        for model in models
        for data in sets
        for index in store.share(len(data.samples))
        for key in keys_to_score(model, data, index).values()
    ]
    return tqdm(total=len(done), initial=sum(done), unit="score", smoothing=0, disable=not store.state.is_main_process)


def _checked_gradient(vlm: AnsweringModel, conditions: list[Condition]) -> str | None:
    """A cut gradient is refused, unless a gradient-free attack runs too. Then it is returned, to be flagged."""
    attacks = [each for each in conditions if each.is_white_box]
    if all(each.search == "square" for each in attacks):
        return None
    if any(each.attack == "standard" or each.search == "square" for each in attacks):
        return cut_gradient(vlm)
    require_whole_gradients(vlm, through_language_model=True)
    return None


def _resizing(vlm: AnsweringModel, model: ModelSource) -> Callable[[Tensor], Tensor] | None:
    """RobustVLM perturbs the tower's input. A model that tiles or keeps each photo's shape has no one such picture."""
    probe = torch.randint(256, (3, 480, 640), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    if (resized := vlm.preprocess.resized(probe)) is None:
        return None
    model.changes.append(f"each photo was resized to {resized.shape[2]}x{resized.shape[1]} before it was attacked")
    return lambda picture: picture if (small := vlm.preprocess.resized(picture)) is None else small


def _description(model: ModelSource, vlm: AnsweringModel, label: str, number: int) -> Json:
    return {
        "label": label,
        "name": model.name,
        "base_model": model.base if model.part else None,
        "blend": model.blend,
        "number": number,
        "dtype": str(next(vlm.model.parameters()).dtype).removeprefix("torch."),
        "preprocessing_changes": model.changes,
    }


def _finish(
    store: RunStore, config: EvaluationConfig, models: list[Json], sets: list[EvaluationSet], last: AnsweringModel
) -> Json:
    results = summarize(store, config, models, sets)
    write_json(store.folder / "results.json", results)
    write_report(store, results, sets, last, config.examples)
    return results
