"""The model card of a hardened model, adapter or tower."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Literal

from huggingface_hub import ModelCardData
from jinja2 import Environment, StrictUndefined

from ..attacks.budget import levels
from ..files import Json
from .artefact import HardenedTower

Artefact = Literal["model", "adapter", "tower"]
_METHODS = {
    "adpo": "[AdPO](https://arxiv.org/abs/2504.01735)",
    "fare": "[FARE](https://arxiv.org/abs/2402.12336)",
    "tecoa": "[TeCoA](https://arxiv.org/abs/2212.07016)",
}
_SEAL = "<!-- trl-adpo replaces this card only while it is unedited: {} -->\n"


@dataclass(frozen=True)
class CardDetails:
    """What a user adds to a card. `results` is what `load_results` returns, with the rows of the card's model."""

    model_name: str | None = None
    dataset_name: str | None = None
    tags: Sequence[str] = ()
    results: Json | None = None


def _cell(value: object) -> str:
    """Text that stays text in a Markdown table."""
    items = value if isinstance(value, list) else [value]
    text = ", ".join(f"{item:.6g}" if isinstance(item, float) else str(item) for item in items)
    return re.sub(r"[^\w .,/=+-]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def is_unedited_card(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == _sealed(text.rpartition(_SEAL.partition("{")[0])[0])


def check_notes(check: Json) -> list[str]:
    """What must be read beside the scores of a run's own check."""
    before, after = check["original"]["attacked"], check["trained"]["attacked"]
    notes = {
        f"This run collapsed: {check['collapse']}. Do not use its weights.": check["collapse"],
        "The check found no gain under attack.": after is not None and after <= before and not check["collapse"],
        "These are training photos, so the scores may be too high.": not check["held_out"],
        "The original's answers to these photos are too few or too alike for every collapse to show.": (
            not check["can_show_a_collapse"] and not check["collapse"]
        ),
        "The check is a short attack on a few photos. Report what `trl-adpo evaluate` finds on held-out ones.": True,
    }
    return [note for note, applies in notes.items() if applies]


def model_card(
    tower: HardenedTower,
    artefact: Artefact,
    location: str,
    details: CardDetails | None = None,
    *,
    has_chat_template: bool = True,
    matches_texts: bool = False,
) -> str:
    """`location` is the Hub name or folder that the snippet loads. `matches_texts` marks a CLIP or SigLIP."""
    method, details = str(tower.settings.get("method", "adpo")), details or CardDetails()
    pipeline = "zero-shot-image-classification" if matches_texts else "image-text-to-text"
    metadata = ModelCardData(
        base_model=tower.base_model,
        datasets=[details.dataset_name] if details.dataset_name else None,
        library_name={"model": "transformers", "adapter": "peft", "tower": "trl-adpo"}[artefact],
        pipeline_tag="image-feature-extraction" if artefact == "tower" else pipeline,
        tags=sorted({method, "collapsed" if tower.collapse else "adversarial-robustness", "trl", *details.tags}),
    )
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(cell=_cell, python=repr, levels=levels, notes=check_notes)
    template = environment.from_string(files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8"))
    text = template.render(
        metadata=metadata.to_yaml(),
        title=details.model_name or location.rstrip("/").split("/")[-1],
        method=_METHODS.get(method, _cell(method)),
        tower=tower,
        artefact=artefact,
        location=location,
        has_chat_template=has_chat_template,
        matches_texts=matches_texts,
        results=details.results,
    )
    return _sealed(text + "\n")
