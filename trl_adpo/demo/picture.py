"""The demo's before-and-after picture."""

from pathlib import Path

from matplotlib.figure import Figure

from ..files import Json, read_json
from ..images import read_image

_SHOWN = 4


def draw_before_and_after(folder: Path, results: Json, summary: dict[str, dict[str, float]], condition: str) -> Figure:
    """A row for each model: its accuracy, and its answers on the first held-out pictures as attacked against it."""
    records = {row["model"]: row["records"] for row in results["scores"] if row["condition"] == condition}
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    figure.suptitle(f"{results['photos']} held-out pictures, attacked at {condition.split()[-1]} against each model")
    grid = figure.subplots(2, 1 + _SHOWN, width_ratios=[2.2] + [1] * _SHOWN)
    for (name, accuracy), (chart, *frames) in zip(summary.items(), grid, strict=True):
        bars = chart.barh(list(accuracy), list(accuracy.values()), color=["#9aa5b4", "#2f6fb7"])
        chart.bar_label(bars, fmt="{:.0%}", padding=3)
        chart.set(xlim=(0, 1.2), xticks=[], ylim=(1.7, -0.7))
        chart.set_title(f"{name.capitalize()} model's accuracy", loc="left", fontweight="bold")
        chart.spines[["top", "right", "bottom"]].set_visible(False)
        for index, frame in enumerate(frames):
            record = read_json(folder / "evaluation" / records[name] / f"{index:06d}.json")
            frame.imshow(read_image(folder / "evaluation" / record["picture"]), interpolation="nearest")
            frame.set(xticks=[], yticks=[])
            frame.set_xlabel(
                record["answer"], color="#1e7b34" if record["score"] else "#b3261e", fontsize=9, parse_math=False
            )
    return figure
