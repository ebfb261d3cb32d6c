"""`trl-adpo transplant`: train small, deploy large."""

import os
from dataclasses import replace
from pathlib import Path

from ..files import expanded, new_folder, require_empty
from .artefact import FOLDER, not_finite
from .card import model_card
from .reading import read_hardened, require_fit
from .resolution import require_fit_at_its_resolution, write_resolution
from .stored import StoredModel

Name = str | os.PathLike[str]


def transplant(
    encoder: Name, model: Name, output_dir: Name, original: Name | None = None, change_resolution: bool = False
) -> Path:
    """Write a copy of a model with a hardened tower, and return its folder. The model is never built in memory.

    Args:
        encoder: A trained model, a checkpoint, a tower, an export, or a tower published for transformers or open_clip.
            One that is not finite, or that collapsed, is refused.
        model: The model to receive it, whose own tower must be the one that was hardened. It is not changed.
        output_dir: A new folder.
        original: The tower before hardening, for a published one that does not record it.
        change_resolution: Put a CLIP tower of another resolution into a LLaVA, and change its processor to match.

    Example:
        >>> transplant("tiny-llava-adpo", "llava-hf/llava-1.5-7b-hf", "llava-hardened")
    """
    folder, name, source = Path(expanded(output_dir)), expanded(model), expanded(encoder)
    require_empty(folder)
    tower = read_hardened(source, expanded(original) if original else None, not change_resolution).for_shipping(source)
    target = StoredModel(name)
    stored = require_fit_at_its_resolution(tower, target) if change_resolution else require_fit(tower, source, target)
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
        card = model_card(replace(record, run={}), "model", str(folder), has_chat_template=has_template)
        (scratch / "README.md").write_text(card, encoding="utf-8")
    return folder
