"""The results on a terminal."""

from rich.console import Console
from rich.table import Table

from ...files import Json
from ...terminal import plain
from ..conditions import TRANSFER, WORST

_EXTRAS = {"success_rate": "Success %", "hit_rate": "Hit %", "perplexity": "Perplexity", "clip_score": "CLIP score"}


def with_interval(value: float, interval: list[float], sign: str = "") -> str:
    return f"{value:{sign}.1f} [{interval[0]:{sign}.1f}, {interval[1]:{sign}.1f}]"


def shown_rows(results: Json, data: Json, model: Json) -> list[Json]:
    """One model's scores on one set, each worst case after its epsilon's attacks, each with its `paired` difference."""
    own, differences = (
        {
            row["condition"]: row
            for row in results[kind]
            if (row["data"], row["model"]) == (data["label"], model["label"])
        }
        for kind in ("scores", "differences")
    )
    rows = [row | {"paired": differences.get(condition)} for condition, row in own.items()]
    return sorted(rows, key=lambda row: (row["attack"] == TRANSFER, row["epsilon"] or 0))


def shown_extras(results: Json) -> dict[str, str]:
    """The titles of the other measures that some row has."""
    return {name: title for name, title in _EXTRAS.items() if any(row[name] for row in results["scores"])}


def notes(results: Json) -> list[str]:
    """What must be read beside the scores."""
    hits = [
        f"{each['model']} wrote the target on {each['hit_rate']:.1f}% of the samples of {each['data']} at "
        f"{round(255 * each['epsilon'])}/255"
        + (f", averaged over {each['targets']} strings." if each["targets"] > 1 else ".")
        for each in results["hit_rates"]
    ]
    return [*hits, *(f"Unlike RobustVLM: {note}" for note in results["protocol_notes"])]


def print_results(results: Json) -> None:
    console = Console()
    for data in results["data"]:
        for model in results["models"]:
            table = _table(results, data, model)
            # Wider than the terminal if need be: a cut-off number is worse than a wrapped line.
            width = console.measure(table, options=console.options.update_width(400)).maximum
            Console(width=max(console.width, width)).print(table, "")
    lines = [f"Agreement: {data['rules']['metric']}" for data in results["data"] if data["task"] == "photos"][:1]
    if results["skipped"]:
        lines.append(f"Skipped {len(results['skipped'])} photos or rows that cannot be used; results.json names them.")
    lines += [*notes(results), *results["preprocessing_changes"]]
    lines += [*(f"Warning: {flag['message']}" for flag in results["flags"]), *results["verdict"]]
    if gate := results["gate"]:
        lines += ["The gate passed."] if gate["passed"] else [f"The gate failed: {why}" for why in gate["reasons"]]
    for line in lines:
        console.print(plain(line), soft_wrap=True)


def _table(results: Json, data: Json, model: Json) -> Table:
    rows, extras = shown_rows(results, data, model), shown_extras(results)
    title = model["label"] + (f" on {data['label']}" if len(results["data"]) > 1 else "")
    table = Table("Condition", f"{data['metric']} [95%]", "n", *extras.values(), title=plain(title), box=None)
    if rows[0]["paired"]:
        table.add_column(plain(f"Against {results['models'][0]['label']}"))
    for row in rows:
        cells = [row["condition"], with_interval(row["score"], row["interval"]), str(row["count"])]
        cells += [f"{row[name]['score']:.1f}" if row[name] else "-" for name in extras]
        if paired := row["paired"]:
            cells.append(with_interval(paired["difference"], paired["interval"], "+"))
        table.add_row(*map(plain, cells), style="bold" if row["attack"] == WORST else None)
    return table
