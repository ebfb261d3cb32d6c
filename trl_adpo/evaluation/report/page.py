"""One self-contained HTML page. Every text in it is escaped, and it runs no script."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from PIL import Image

from ...files import Json, atomic_file
from ...models import AnsweringModel
from ..evaluation_sets import EvaluationSet
from ..results.store import RunStore
from . import figures, table
from .examples import find_examples


def _data_address(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), format="PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_report(
    store: RunStore, results: Json, sets: Sequence[EvaluationSet], last_model: AnsweringModel, examples: int
) -> None:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["embedded"] = _data_address
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))
    sections = [
        {
            "data": summary,
            "curve": figures.curve(results, summary),
            "trade_off": figures.trade_off(results, summary),
            "rows": [row for model in results["models"] for row in table.shown_rows(results, summary, model)],
            "examples": find_examples(store, results["models"], data, last_model, examples),
        }
        for summary, data in zip(results["data"], sets, strict=True)
    ]
    page = template.render(
        results=results,
        sections=sections,
        extras=table.shown_extras(results),
        notes=table.notes(results),
        with_interval=table.with_interval,
    )
    with atomic_file(store.folder / "report.html") as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
