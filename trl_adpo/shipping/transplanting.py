"""`trl-adpo transplant`: train small, deploy large."""

import os
from dataclasses import replace
from pathlib import Path

from ..files import expanded, new_folder, require_empty
from ..models.loading import is_matcher
from .artefact import FOLDER, not_finite
from .blending import blended, check_blend
from .card import model_card
from .reading import read_hardened, require_fit
from .resolution import require_fit_at_its_resolution, write_resolution
from .stored import StoredModel

Name = str | os.PathLike[str]


def transplant(
    encoder: Name,
    model: Name,
    output_dir: Name,
    original: Name | None = None,
    change_resolution: bool = False,
    blend: float = 1,
) -> Path:
    """Write a copy of a model with a hardened tower, and return its folder. The model is never built in memory.

    Args:
        encoder: A trained model, a checkpoint, a tower, an export, or a tower published for transformers or open_clip.
            One that is not finite, or that collapsed, is refused.
        model: The model to receive it, whose own tower must be the one that was hardened. It is not changed.
        output_dir: A new folder.
        original: The tower before hardening, for a published one that does not record it.
        change_resolution: Put a CLIP tower of another resolution into a LLaVA, and change its processor to match.
        blend: Go only this share of the way from the model's own tower to the hardened one.

    Example:
        >>> transplant("tiny-llava-adpo", "llava-hf/llava-1.5-7b-hf", "llava-hardened")
    """
    folder, name, source = Path(expanded(output_dir)), expanded(model), expanded(encoder)
    require_empty(folder)
    if check_blend(blend) < 1 and change_resolution:
        raise ValueError(
            "`blend` needs the tower that was hardened, and with `change_resolution` the model has another."
        )
    tower = read_hardened(source, expanded(original) if original else None, not change_resolution).for_shipping(source)
    target = StoredModel(name)
    stored = require_fit_at_its_resolution(tower, target) if change_resolution else require_fit(tower, source, target)
    tower = blended(tower, stored, blend)
    weights = {key: tower.weights[key].to(old.dtype) for key, old in stored.items() if key in tower.weights}
    if broken := not_finite(weights):
        raise ValueError(f"{name} stores its tower in {weights[broken[0]].dtype}, in which {broken[0]} is not finite.")

    with new_folder(folder) as scratch:
        target.copy_with(weights, scratch)
        if change_resolution:
            side = write_resolution(weights, target, scratch)
            tower = replace(tower, config=target.tower_config | {"image_size": side})
        record = replace(tower, base_model=None if Path(name).exists() else name)
        record.save_record(scratch / FOLDER)
        has_template = any(scratch.glob("chat_template.*"))
        # The run's check was of another language model.
        unchecked, matches_texts = replace(record, run={"blend": record.blend}), is_matcher(target.config)
        card = model_card(unchecked, "model", str(folder), has_chat_template=has_template, matches_texts=matches_texts)
        (scratch / "README.md").write_text(card, encoding="utf-8")
    return folder
