"""Results as this and earlier releases stored them."""

import logging
import os
import shutil
from pathlib import Path

from ...attacks.budget import levels
from ...files import Json, read_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_SET_ASIDE = "version-1"
_TOO_HIGH = "version 0.1.0 made these scores with attacks that were not aimed at the score, so they may be too high."


def require_readable(content: Json, path: Path) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        advice = "It was not written by trl-adpo." if version is None else "Upgrade trl-adpo."
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. {advice}"
        )


def load_results(path: str | os.PathLike[str]) -> Json:
    """An evaluation's results in today's format, from its folder or its `results.json`. The file is not changed."""
    file = Path(path).expanduser()
    file = file / "results.json" if file.is_dir() else file
    results = read_json(file)
    require_readable(results, file)
    if "scores" not in results:
        raise ValueError(f"{file} holds no scores. Name the results.json that `trl-adpo evaluate` wrote.")
    return _from_version_1(results) if results["format_version"] == 1 else results


def _from_version_1(results: Json) -> Json:
    label = Path(results["settings"]["data"]).name
    each_model = len(results["scores"]) // len(results["models"])
    for number, row in enumerate(results["scores"]):
        row |= {"metric": results["metric"], "hit_rate": None, "target": None, "missed_by_gradients": 0}
        row["records"] = f"records/{number // each_model}/{number % each_model}"
    for row in (*results["scores"], *results["differences"]):
        row |= {"data": label, "epsilon": row["epsilon"] and levels(row["epsilon"]) / 255}
    for model in results["models"]:
        flag = {"kind": "earlier_attacks", "model": model["label"], "message": f"{model['label']}: {_TOO_HIGH}"}
        results["flags"].append(flag | {"data": label, "blocking": False})
    data = {name: results[name] for name in ("task", "metric", "photos", "skipped", "rules")}
    added: Json = {"hit_rates": [], "verdict": [], "preprocessing_changes": [], "not_covered": [], "protocol_notes": []}
    return results | added | {"format_version": FORMAT_VERSION, "data": [data | {"label": label}]}


def set_aside_version_1(folder: Path) -> None:
    """Its records came from weaker attacks and other scoring rules, so they are kept whole and not built upon."""
    (folder / _SET_ASIDE).mkdir(exist_ok=True)
    for name in ("records", "pictures", "results.json", "report.html"):
        if (folder / name).exists():
            (folder / name).rename(folder / _SET_ASIDE / name)
    shutil.copyfile(folder / "settings.json", folder / _SET_ASIDE / "settings.json")  # last, so a kill can be resumed
    logger.warning("In %s, %s They were moved to %s/, and the models are scored anew.", folder, _TOO_HIGH, _SET_ASIDE)
