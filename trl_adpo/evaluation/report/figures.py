"""The report's pictures and plots."""

import io
from itertools import cycle

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from ...files import Json
from ...images import to_image
from ..conditions import CLEAN, NOISE, WORST

_COLOURS = colormaps["tab10"]
_SIDE = 256


def curve(results: Json, data: Json) -> Image.Image | None:
    """Score against epsilon: a marker an attack, and a colour a model where there are several."""
    scores = [row for row in results["scores"] if row["data"] == data["label"] and not row["target"]]
    attacks = list(dict.fromkeys(row["attack"] for row in scores if row["epsilon"] is not None))
    if len(attacks) == 3:  # beside noise and the worst case, a lone attack would only repeat the latter's line
        attacks = [attack for attack in attacks if attack in (NOISE, WORST)]
    if not attacks:
        return None
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, model in enumerate(results["models"]):
        clean, *rows = (row for row in scores if row["model"] == model["label"])
        for attack, marker in zip(attacks, cycle(".os^vDPX*"), strict=False):
            line = [clean, *(row for row in rows if row["attack"] == attack)]
            levels = [round(255 * (row["epsilon"] or 0)) for row in line]
            colour = _COLOURS((number if len(results["models"]) > 1 else attacks.index(attack)) % 10)
            style = ":" if attack == NOISE else "-"
            label = f" {model['label']}, {attack}"  # matplotlib hides a label that starts with an underscore
            axes.plot(levels, [row["score"] for row in line], style, marker=marker, color=colour, label=label)
            if attack == WORST:
                lower, upper = np.array([row["interval"] for row in line]).T
                axes.fill_between(levels, lower, upper, color=colour, alpha=0.12, lw=0)
            axes.set_xticks(levels)
    axes.set(xlabel="Epsilon (levels of 255)", ylabel=data["metric"])
    axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)
    return _rendered(figure, 150)


def trade_off(results: Json, data: Json) -> Image.Image | None:
    """The worst case against the clean score, from the first model through its blends to the last."""
    models = results["models"]
    shares = {models[0]["label"]: 0, **{each["label"]: each["blend"] for each in models if each["blend"] < 1}}
    scores = [row for row in results["scores"] if row["data"] == data["label"]]
    epsilons = sorted({row["epsilon"] for row in scores if row["attack"] == WORST})
    if len(shares) < 2 or not epsilons:
        return None
    shares[models[-1]["label"]] = 1
    score = {(row["model"], row["epsilon"]): row["score"] for row in scores if row["attack"] in (CLEAN, WORST)}
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for epsilon in epsilons:
        points = [(score[model, None], score[model, epsilon]) for model in shares]
        axes.plot(*zip(*points, strict=True), "o-", label=f"{round(255 * epsilon)}/255")
        for share, point in zip(shares.values(), points, strict=True):
            axes.annotate(f"{share:g}", point, xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel=f"Clean {data['metric']}", ylabel="Worst case", title="Each point is marked with its blend")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    return _rendered(figure, 150)


def tsne(points: list[list[list[float]]]) -> Image.Image:
    figure = Figure(figsize=(2.4, 2.4), layout="constrained")
    axes = figure.subplots()
    for own, label, colour in zip(points, ("clean", "attacked"), ("tab:blue", "tab:red"), strict=True):
        x, y = np.array(own).T
        axes.scatter(x, y, s=14 if len(own) < 64 else 5, color=colour, label=label, alpha=0.7, lw=0)
    axes.set_axis_off()
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9, handletextpad=0)
    return _rendered(figure, 130)


def cluster_map(labels: list[list[int]]) -> Image.Image:
    return Image.fromarray(_COLOURS(np.array(labels), bytes=True)[..., :3])


def difference(clean: Tensor, attacked: Tensor) -> tuple[Image.Image, int]:
    """The change around mid-grey, magnified to fill the range, and by how much."""
    every = max(max(clean.shape) // _SIDE, 1)  # no more of a large photo than is shown
    change = attacked[:, ::every, ::every].int() - clean[:, ::every, ::every].int()
    gain = max(127 // max(int(change.abs().max()), 1), 1)
    return fitted(to_image((128 + gain * change).clamp(0, 255).byte()), Image.Resampling.NEAREST), gain


def fitted(image: Image.Image, resample: Image.Resampling = Image.Resampling.LANCZOS) -> Image.Image:
    image.thumbnail((_SIDE, _SIDE), resample, reducing_gap=None)
    return image


def _rendered(figure: Figure, dpi: int) -> Image.Image:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=dpi)
    return Image.open(buffer)
