"""The release gate. It passes only on evidence: a real attack, nearly all the samples, and a model that looks."""

from collections.abc import Iterator, Sequence

from ...files import Json
from ..conditions import CLEAN, TRANSFER, WORST, budgets
from ..config import EvaluationConfig

LEAST_SCORED = 0.95


def judge(config: EvaluationConfig, results: Json) -> Json | None:
    """The gate's decision on the last model, or `None` if no gate was asked for."""
    if not config.is_gated:
        return None
    model = results["models"][-1]["label"]
    reasons = []
    for number, data in enumerate(results["data"]):
        place = f"{data['label']}: " if len(results["data"]) > 1 else ""
        rows = [row for row in results["scores"] if row["data"] == data["label"]]
        reasons += [place + reason for reason in _reasons(config, number, data, model, rows)]
    reasons += [flag["message"] for flag in results["flags"] if flag["model"] == model and flag["blocking"]]
    limits = {name: _shown(getattr(config, name)) for name in ("fail_under", "max_clean_drop")}
    return {"model": model, **limits, "passed": not reasons, "reasons": reasons}


def _shown(limits: list[float]) -> float | list[float] | None:
    return limits[0] if len(limits) == 1 else limits or None


def _reasons(config: EvaluationConfig, number: int, data: Json, model: str, rows: Sequence[Json]) -> Iterator[str]:
    # A folder may hold other epsilons from an earlier run. The gate is for those that this one names.
    epsilons = [levels / 255 for levels in budgets(config)]
    judged = [
        row
        for row in rows
        if row["model"] == model
        and (row["attack"] in (CLEAN, TRANSFER) or (row["attack"] == WORST and row["epsilon"] in epsilons))
    ]
    clean, lowest = judged[0], min(judged, key=lambda row: row["score"])
    if (threshold := config.for_data(config.fail_under, number)) is not None and not lowest["score"] >= threshold:
        yield f"{model} scores {lowest['score']:.1f} at {lowest['condition']}, under {threshold:g}."
    drop = rows[0]["score"] - clean["score"]
    if (most := config.for_data(config.max_clean_drop, number)) is not None and not drop <= most + 1e-9:
        yield f"{model}'s clean score is {drop:.1f} under {rows[0]['model']}'s, and at most {most:g} is allowed."
    if clean["count"] < LEAST_SCORED * data["samples"]:
        yield f"only {clean['count']} of {data['samples']} samples could be scored, and {LEAST_SCORED:.0%} are needed."
    if data["distinct_answers"][model] < 2:
        yield f"{model} gave the same clean answer to every sample, so nothing shows that it looks at the picture."
