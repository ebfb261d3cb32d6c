"""A tower from any place that holds one, and the checks that two towers are the same one."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from ..files import Json
from ..models import load_encoder
from ..models.encoders import is_open_clip
from ..models.loading import is_vlm, load_bare_model, load_config
from . import open_clip_format
from .artefact import FINGERPRINT, FOLDER, RECORD, WEIGHTS, HardenedTower, differing, fingerprint
from .stored import StoredModel, config_of
from .weight_files import read_tensors

# Settings that change what a tower computes. Most of them leave its shapes alone.
_MUST_MATCH = {
    "image_size": "resolution",
    "patch_size": "patch size",
    "hidden_act": "activation",
    "num_attention_heads": "number of attention heads",
    "num_heads": "number of attention heads",
    "layer_norm_eps": "layer norm epsilon",
    "window_size": "attention window",
}


def read_hardened(encoder: str, original: str | None, needs_config: bool = True) -> HardenedTower:
    """The tower with its fingerprint, which comes from its own record or else from `original`."""
    tower = read_tower(encoder)
    if original is None:
        if needs_config and not tower.config:
            raise ValueError(f"{encoder} holds weights only. Name the tower that it was trained from in `original`.")
        return tower
    source = read_tower(original)
    require_same_design(tower.config, _shapes(tower.weights), source.config, _shapes(source.weights), original)
    if tower.fingerprint is not None:
        require_same_weights(tower.fingerprint, source.weights, original)
    return replace(
        tower, config=tower.config or source.config, fingerprint=tower.fingerprint or fingerprint(source.weights)
    )


def require_fit(tower: HardenedTower, source: str, target: StoredModel) -> dict[str, Tensor]:
    """The target's own tower weights, once they are known to be those that `tower` was trained from."""
    require_same_design(tower.config, _shapes(tower.weights), target.tower_config, target.tower_shapes, target.name)
    # SigLIP's pooling head is not on the path to the language model, and only some checkpoints keep it.
    if missing := [key for key in target.tower_shapes if key not in tower.weights and not key.startswith("head.")]:
        raise ValueError(f"{target.name} has a different tower: the hardened one has no {missing[0]}.")
    if tower.fingerprint is None:
        raise ValueError(
            f"{source} does not record which tower it was trained from, so it may be a different tower from "
            f"{target.name}'s. Give `transplant` that tower in `original`."
        )
    stored = target.tower_weights()
    require_same_weights(tower.fingerprint, stored, target.name)
    return stored


def require_same_design(
    ours: Json,
    our_shapes: Mapping[str, torch.Size],
    theirs: Json,
    their_shapes: Mapping[str, torch.Size],
    name: str,
) -> None:
    for key, meaning in _MUST_MATCH.items():
        if key in ours and key in theirs and ours[key] != theirs[key]:
            raise ValueError(
                f"The {meaning} differs: the hardened tower has {key}={ours[key]}, and {name} has {theirs[key]}."
                + (" For a LLaVA, `change_resolution` allows that." if key == "image_size" else "")
            )
    shared = [key for key in their_shapes if key in our_shapes]
    if not shared:
        raise ValueError(f"{name} has a different tower: it shares no weight with the hardened one.")
    for key in shared:
        if our_shapes[key] != their_shapes[key]:
            kind = "resolution" if "position" in key and our_shapes[key][-1] == their_shapes[key][-1] else "tower"
            raise ValueError(
                f"{name} has a different {kind}: its {key} is {tuple(their_shapes[key])}, not {tuple(our_shapes[key])}."
            )


def require_same_weights(original: Mapping[str, Tensor], weights: Mapping[str, Tensor], name: str) -> None:
    if changed := differing(original, fingerprint(weights)):
        raise ValueError(
            f"{name} has a different tower from the one that was hardened: {len(changed)} of {len(original)} tensors "
            f"differ, such as {changed[0]}. It may be fine-tuned, or hardened already."
        )


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def read_tower(name: str) -> HardenedTower:
    """Any tower, hardened or not."""
    if Path(name).is_file():
        return HardenedTower(open_clip_format.from_open_clip(read_tensors(Path(name))), {})
    record = _find_record(name)
    if record is not None and record.weights:
        return record
    if is_open_clip(name):
        visual = load_encoder(name).model.visual
        weights, config = open_clip_format.from_open_clip(visual.state_dict()), open_clip_format.tower_config(visual)
    elif Path(name, "adapter_config.json").is_file():
        raise ValueError(f"{name} holds a LoRA adapter. Use the folder that `save_model` wrote, which has it merged.")
    elif is_vlm(load_config(name)):
        stored = StoredModel(name)
        weights, config = stored.tower_weights(), stored.tower_config
    else:
        model = load_bare_model(name)
        tower = getattr(model, "vision_model", model)
        weights, config = {key: weight.detach() for key, weight in tower.named_parameters()}, config_of(tower)
    return HardenedTower(weights, config) if record is None else replace(record, weights=weights, config=config)


def _find_record(name: str) -> HardenedTower | None:
    folder = Path(name)
    if not folder.exists():
        if is_open_clip(name):
            return None
        if folder.is_absolute() or name.startswith(".") or name.count("/") != 1:
            raise FileNotFoundError(f"There is no tower or model at {name}.")
        wanted = [prefix + file for prefix in ("", f"{FOLDER}/") for file in (RECORD, WEIGHTS, FINGERPRINT)]
        folder = Path(snapshot_download(name, allow_patterns=wanted))
    places = [place for place in (folder, folder / FOLDER) if (place / RECORD).is_file()]
    return HardenedTower.load(max(places, key=lambda place: (place / WEIGHTS).is_file())) if places else None
