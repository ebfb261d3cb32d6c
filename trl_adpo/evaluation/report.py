"""One self-contained HTML page. Every text in it is escaped, and it runs no script."""

import base64
import io
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from PIL import Image

from ..files import atomic_file
from ..images import read_picture, to_image
from . import figures
from .summary import Plan
from .table import with_interval


def _data_address(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), format="PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_report(results: dict[str, Any], plan: Plan) -> None:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["embedded"] = _data_address
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))
    page = template.render(
        results=results,
        curve=figures.curve(results),
        shown=plan.conditions[plan.shown].label,
        examples=[example for index in plan.examples if (example := _example(plan, index))],
        with_interval=with_interval,
    )
    with atomic_file(plan.run.folder / "report.html") as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _example(plan: Plan, index: int) -> dict[str, Any] | None:
    run, models = plan.run, []
    first = run.read(plan.key(0, 0, index))
    if "skipped" in first:
        return None
    clean = plan.samples[index].picture()
    for model, label in enumerate(plan.labels):
        before, after = (run.read(plan.key(model, number, index)) for number in (0, plan.shown))
        attacked = read_picture(run.folder / after["picture"])
        change, gain = figures.difference(clean, attacked)
        tokens = after.get("tokens")
        models.append(
            {
                "label": label,
                "before": before,
                "after": after,
                "attacked": figures.fitted(to_image(attacked)),
                "change": change,
                "gain": gain,
                "clusters": [figures.cluster_map(labels) for labels in tokens["clusters"]] if tokens else [],
                "tsne": figures.tsne(tokens["tsne"]) if tokens else None,
            }
        )
    return {"record": first, "clean": figures.fitted(to_image(clean)), "models": models}
