"""`trl-adpo transplant`: train small, deploy large."""

import os
from dataclasses import replace
from pathlib import Path

from ..files import expanded, new_folder, require_empty
from .artefact import FOLDER, not_finite
from .card import model_card
from .reading import read_hardened, require_fit
from .stored import StoredModel

Name = str | os.PathLike[str]


def transplant(encoder: Name, model: Name, output_dir: Name, original: Name | None = None) -> Path:
    """Write a copy of `model` whose tower is the hardened `encoder`. The model is never built in memory.

    `encoder` is a trained model, checkpoint or tower, an export, or a tower published for transformers or open_clip.
    A published one does not record which tower it was trained from, so `original` must name that.
    """
    folder, name = Path(expanded(output_dir)), expanded(model)
    require_empty(folder)
    tower = read_hardened(expanded(encoder), expanded(original) if original else None).for_shipping(expanded(encoder))
    target = StoredModel(name)
    stored = require_fit(tower, expanded(encoder), target)

    weights = {key: tower.weights[key].to(old.dtype) for key, old in stored.items() if key in tower.weights}
    if broken := not_finite(weights):
        raise ValueError(f"{name} stores its tower in {weights[broken[0]].dtype}, in which {broken[0]} is not finite.")

    with new_folder(folder) as scratch:
        target.copy_with(weights, scratch)
        record = replace(tower, base_model=None if Path(name).exists() else name)
        record.save_record(scratch / FOLDER)
        has_template = any(scratch.glob("chat_template.*"))
        # The run's check was of another language model.
        card = model_card(replace(record, run={}), "model", str(folder), has_chat_template=has_template)
        (scratch / "README.md").write_text(card, encoding="utf-8")
    return folder
