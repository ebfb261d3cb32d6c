"""The mean over seeds of several runs of pocket.py, as a table and as a plot of accuracy against training time.

python benchmarks/pocket_report.py pocket-0 pocket-1 pocket-2 --plot time.png
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from trl_adpo.files import read_json

SCORES = {"clean": "Clean", "2/255": "Attacked at 2/255", "4/255": "Attacked at 4/255"}
STYLES = {"default": "o-", "fare-fast": "s-", "fare": "D-", "plain": "^-"}


def collect(folders):
    """Each (run, time budget) with its results, one a seed."""
    groups = defaultdict(list)
    for folder in folders:
        seconds = read_json(folder / "setup.json")["seconds"]
        for name, result in read_json(folder / "summary.json").items():
            if "clean" in result:
                groups[name, {"original": 0, "default-quarter": seconds / 4}.get(name, seconds)].append(result)
    return groups


def print_table(groups):
    print("| Run | Seconds | Steps | " + " | ".join(SCORES) + " |\n" + "|---" * (3 + len(SCORES)) + "|")
    for (name, _), results in groups.items():
        cells = [f"`{name}`", *(f"{mean(result[key] for result in results):.0f}" for key in ("seconds", "steps"))]
        for score in SCORES:
            values = [result[score] for result in results]
            spread = f" ({min(values):.1f}-{max(values):.1f})" if len(set(values)) > 1 else ""
            cells.append(f"{mean(values):.1f}{spread}")
        print("| " + " | ".join(cells) + " |")


def plot(groups):
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (score, title) in zip(figure.subplots(1, len(SCORES)), SCORES.items(), strict=True):
        for recipe, style in STYLES.items():
            points = defaultdict(list)
            for (name, seconds), results in groups.items():
                if name.removesuffix("-quarter") == recipe:
                    points[seconds] += [result[score] for result in results]
            axes.plot(sorted(points), [mean(points[seconds]) for seconds in sorted(points)], style, label=recipe)
        for result in groups.get(("original", 0), [])[:1]:
            axes.axhline(result[score], color="grey", linestyle=":", label="original")
        axes.set(title=title, xlabel="Training seconds", xlim=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Accuracy, %")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path, help="The picture to write.")
    options = parser.parse_args()
    groups = collect(options.folders)
    print_table(groups)
    if options.plot:
        plot(groups).savefig(options.plot, dpi=130)


if __name__ == "__main__":
    main()
