"""The results in plain words: the verdict, what was not covered, and the rules behind the scores."""

from collections.abc import Iterator, Sequence

from ...files import Json
from .. import robustvlm
from ..conditions import CLEAN, NOISE, TRANSFER, WORST, Condition
from ..config import PROTOCOLS, EvaluationConfig
from ..evaluation_sets import EvaluationSet
from ..tasks import Matching
from ..tasks.task import SETTLED_BELOW
from .intervals import RESAMPLES

# By the share of the clean score that is left.
_JUDGEMENTS = (
    (0.9, "held against these attacks"),
    (0.5, "is partly robust"),
    (0.1, "loses most of its score"),
    (0.0, "is not robust"),
)
_FEW_PHOTOS = 100


def verdict(results: Json, sets: Sequence[EvaluationSet]) -> Iterator[str]:
    """Sentences about the last model."""
    first, model = results["models"][0]["label"], results["models"][-1]["label"]
    if blocking := dict.fromkeys(
        flag["kind"] for flag in results["flags"] if flag["model"] == model and flag["blocking"]
    ):
        yield f"Do not rely on these scores for {model}. The warnings say why ({', '.join(blocking)})."
    for data in sets:
        scores = [row for row in results["scores"] if row["data"] == data.label and row["model"] == model]
        changes = {
            row["condition"]: row
            for row in results["differences"]
            if (row["data"], row["model"]) == (data.label, model)
        }
        clean, place = scores[0], f" on {data.label}" if len(sets) > 1 else ""
        compared = _compared(changes.get(CLEAN), first)
        yield f"Without an attack, {model}'s {clean['metric']}{place} is {clean['score']:.1f}{compared}."
        if not any(condition.is_white_box for condition in data.conditions):
            yield f"No attack was made against {model} itself, so this says nothing about its robustness."
        for condition in (condition for condition in data.conditions if condition.attack == WORST):
            attacks = [each for each in data.conditions if each.is_white_box and each.levels == condition.levels]
            if attacks:
                worst = next(row for row in scores if row["condition"] == condition.label())
                judgement = _judgement(worst["score"], clean["score"], any(_is_aimed(each, data) for each in attacks))
                yield (
                    f"At {condition.levels}/255 it {judgement}: the worst case is {worst['score']:.1f} "
                    f"(95% interval {worst['interval'][0]:.1f} to {worst['interval'][1]:.1f})"
                    f"{_compared(changes.get(condition.label()), first)}."
                )


def _is_aimed(condition: Condition, data: EvaluationSet) -> bool:
    return condition.attack in PROTOCOLS and not (
        condition.attack == "robustvlm" and data.task.name in robustvlm.RECIPES
    )


def _judgement(worst: float, clean: float, is_aimed: bool) -> str:
    if clean < SETTLED_BELOW:
        return "has no score to lose"
    if not is_aimed and worst >= 0.5 * clean:
        return "met no attack that is aimed at the score, so its robustness is unknown"
    return next(words for share, words in _JUDGEMENTS if worst >= share * clean)


def _compared(change: Json | None, baseline: str) -> str:
    if change is None:
        return ""
    if change["interval"][0] <= 0 <= change["interval"][1]:
        return f", which is not clearly different from {baseline} ({change['difference']:+.1f})"
    return f", which is {abs(change['difference']):.1f} {'above' if change['difference'] > 0 else 'below'} {baseline}"


def not_covered(results: Json, sets: Sequence[EvaluationSet]) -> Iterator[str]:
    conditions = [condition for data in sets for condition in data.conditions if condition.is_white_box]
    largest = max((condition.levels or 0 for condition in conditions), default=0)
    yield "These scores are upper bounds. A stronger attack can only lower them, and nothing here is a proof."
    yield (
        f"Changes of more than {largest}/255 to a pixel, patches, text drawn in the image, attacks through the prompt, "
        "other prompts and sampled answers were not tested."
    )
    yield f"Skills other than those in {', '.join(data.label for data in sets)} were not scored."
    if not any(condition.attack == "standard" for condition in conditions):
        yield "The standard protocol was not run, so masked gradients could go unnoticed. Run it before making a claim."
    for name, steps in {
        each.attack: each.steps for each in conditions if each.attack in PROTOCOLS and each.steps
    }.items():
        yield f"Each run of {name} took {steps} steps in place of its own number, so this is not the named protocol."
    for data in results["data"]:
        if data["photos"] < _FEW_PHOTOS:
            yield f"Only {data['photos']} photos of {data['label']} were scored, so its intervals are wide."


def robustvlm_notes(config: EvaluationConfig, results: Json, sets: Sequence[EvaluationSet]) -> Iterator[str]:
    """Whatever differs from RobustVLM's own code in this run."""
    if config.protocol != "robustvlm":
        return
    yield "Pictures are rounded to 8 bits and scored at the weights' precision. RobustVLM scores its float tensor."
    for model in results["models"]:
        if not model["resized"]:
            yield f"{model['label']} has no single input picture, so photos were attacked at their own size."
        if model["dtype"] != "float32":
            yield f"{model['label']}'s weights are in {model['dtype']}, where RobustVLM's last runs are in float32."
    if results["device"]["type"] == "cpu":
        used = "bfloat16" if "bfloat16" in results["device"]["half_precision"] else "the weights' precision"
        yield f"On this CPU, the float16 searches ran in {used}."
    for name in ("prompt", "max_completion_length", "steps", "gaussian_noise"):
        if getattr(config, name):
            yield f"`{name}` was set to {getattr(config, name)!r}."
    for data in sets:
        if data.task.name == "zero-shot":
            yield "The targeted runs raise a margin, where RobustVLM's raise DLR. The templates are those given here."
        elif data.task.name not in robustvlm.RECIPES:
            yield f"RobustVLM has no attack for the task `{data.task.name}`, so the runs of quick took 100 steps each."
        elif not config.prompt and any(sample.prompt for sample in data.samples):
            yield f"Rows of {data.label} were asked their own prompts."
        if data.task.name == "captions":
            yield (
                f"A photo of {data.label} stops at a CIDEr of {data.task.broken_below:g}. RobustVLM stops at 2 on "
                "Flickr30k, which is told here by `flickr` in the data's path, and at 10 on COCO."
            )
    if config.target:
        yield "The `target` attack starts from a random point and stops at a hit, where RobustVLM's runs to its end."
    yield "The photos are not RobustVLM's 500, and the chat template is the model's own."


def rules(config: EvaluationConfig, data: EvaluationSet) -> dict[str, str]:
    task = data.task
    found = {
        "threat_model": "The attacker knows each model's weights and the prompt, and attacks each model separately. "
        "Every 8-bit value of the photo may move by at most epsilon (L-infinity).",
        "scoring": "Answers are greedy, and come from the rounded 8-bit picture through the model's processor. "
        "A model that thinks first is scored on its answer alone.",
        "prompt": task.prompt,
        "metric": task.rule,
        "worst": "Each sample's lowest score over the clean photo and every attack that was run at that epsilon.",
        "success_rate": f"The share of samples whose own score is under {task.broken_below:g} under attack, of those "
        "where it is not when clean. For a targeted attack, the share of answers that hold the target, in any case.",
        "perplexity": "Of each answer under the model that wrote it, given the same picture; averaged over samples.",
        "intervals": "95%, with whole photos as the unit. Shares have Wilson's interval, and other scores the "
        f"percentiles of {RESAMPLES} resamples with seed {config.seed}. Differences are paired.",
    }
    if isinstance(task, Matching):
        first = next(iter(task.candidates.values()))
        found["threat_model"] = found["threat_model"].replace("the prompt", "the texts")
        found["scoring"] = "Each choice comes from the rounded 8-bit picture through the model's processor."
        found["prompt"] = (
            f"The model chooses among {len(task.candidates):,} texts. The first has the mean embedding of "
            f"{len(first)} sentence{'s' * (len(first) > 1)}, starting with: {first[0]}"
        )
    protocols = {each.attack: (each.steps, protocol) for each in data.conditions if (protocol := each.protocol(task))}
    if protocols:
        found["protocol"] = " ".join(
            f"{name}: {protocol.summary}." + (f" Here each run took {steps} steps." if steps else "")
            for name, (steps, protocol) in protocols.items()
        )
    if any(condition.attack == NOISE for condition in data.conditions):
        found["noise"] = "A control, in which every value moves by epsilon in a random direction."
    if any(condition.attack == TRANSFER for condition in data.conditions):
        found["transfer"] = "These pictures were attacked earlier, perhaps against another model."
    if config.clip_model:
        found["clip_score"] = (
            f"100 times the cosine of the clean photo and the answer under {config.clip_model}, at least 0."
        )
    if config.gaussian_noise:
        found["defence"] = (
            f"Gaussian noise of deviation {255 * config.gaussian_noise:g}/255 is added to every input. "
            f"Each gradient is averaged over {config.draws} fresh draws of it."
        )
    return found


def preprocessing_changes(config: EvaluationConfig, models: Sequence[Json]) -> Iterator[str]:
    for model in models:
        yield from (f"For {model['label']}, {change}." for change in model["preprocessing_changes"])
    if config.gaussian_noise:
        yield f"Gaussian noise of deviation {255 * config.gaussian_noise:g}/255 was added to every input, as a defence."
