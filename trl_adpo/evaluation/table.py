"""The results on a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table

from ..terminal import plain


def with_interval(value: float, interval: list[float], sign: str = "") -> str:
    return f"{value:{sign}.1f} [{interval[0]:{sign}.1f}, {interval[1]:{sign}.1f}]"


def print_results(results: dict[str, Any]) -> None:
    differences = {(row["model"], row["condition"]): row for row in results["differences"]}
    extras = {"success_rate": "Success %", "perplexity": "Perplexity", "clip_score": "CLIP score"}
    extras = {name: title for name, title in extras.items() if any(row[name] for row in results["scores"])}
    console = Console()
    for model in results["models"]:
        rows = [row for row in results["scores"] if row["model"] == model["label"]]
        compared = (model["label"], "clean") in differences
        table = Table(
            "Condition", f"{results['metric']} [95%]", "n", *extras.values(), title=plain(model["label"]), box=None
        )
        if compared:
            table.add_column(plain(f"Against {results['models'][0]['label']}"))
        for row in rows:
            cells = [row["condition"], with_interval(row["score"], row["interval"]), str(row["count"])]
            cells += [f"{row[name]['score']:.1f}" if row[name] else "-" for name in extras]
            if compared:
                paired = differences[row["model"], row["condition"]]
                cells.append(with_interval(paired["difference"], paired["interval"], "+"))
            table.add_row(*map(plain, cells))
        # Wider than the terminal if need be: a cut-off number is worse than a wrapped line.
        Console(
            width=max(console.width, console.measure(table, options=console.options.update_width(400)).maximum)
        ).print(table, "")
    notes = (
        [f"Skipped {len(results['skipped'])} unreadable photos; results.json names them."] if results["skipped"] else []
    )
    notes += [f"Warning: {flag['message']}" for flag in results["flags"]]
    if gate := results["gate"]:
        notes += (
            ["The gate passed."] if gate["passed"] else [f"The gate failed: {reason}" for reason in gate["reasons"]]
        )
    for note in notes:
        console.print(plain(note), soft_wrap=True)
