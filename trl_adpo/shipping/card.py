"""The model card of a hardened model, adapter or tower."""

import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, Literal

from huggingface_hub import ModelCardData
from jinja2 import Environment, StrictUndefined

from ..attacks.budget import levels
from .artefact import HardenedTower

Artefact = Literal["model", "adapter", "tower"]
_METHODS = {
    "adpo": "[AdPO](https://arxiv.org/abs/2504.01735)",
    "fare": "[FARE](https://arxiv.org/abs/2402.12336)",
    "tecoa": "[TeCoA](https://arxiv.org/abs/2212.07016)",
}


def _cell(value: Any) -> str:
    """Text that stays text in a Markdown table."""
    items = value if isinstance(value, list) else [value]
    text = ", ".join(f"{item:.6g}" if isinstance(item, float) else str(item) for item in items)
    return re.sub(r"[^\w .,/=+-]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def model_card(
    tower: HardenedTower,
    artefact: Artefact,
    location: str,
    *,
    has_chat_template: bool = True,
    monitored: Mapping[str, float] | None = None,
    results: Mapping[str, Any] | None = None,
    dataset_name: str | None = None,
    tags: list[str] | None = None,
) -> str:
    """`location` is the Hub name or folder that the snippet loads. `results` is what `load_results` returns."""
    method = str(tower.settings.get("method", "adpo"))
    metadata = ModelCardData(
        base_model=tower.base_model,
        datasets=[dataset_name] if dataset_name else None,
        library_name={"model": "transformers", "adapter": "peft", "tower": "trl-adpo"}[artefact],
        pipeline_tag="image-feature-extraction" if artefact == "tower" else "image-text-to-text",
        tags=sorted({method, "adversarial-robustness", "trl", *(tags or [])}),
    )
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(cell=_cell, python=repr, levels=levels)
    template = environment.from_string(files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8"))
    return template.render(
        metadata=metadata.to_yaml(),
        method=_METHODS.get(method, _cell(method)),
        tower=tower,
        artefact=artefact,
        location=location,
        has_chat_template=has_chat_template,
        monitored=monitored,
        results=results,
    )
