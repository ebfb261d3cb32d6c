"""Putting a tower of another resolution into a LLaVA, as RobustVLM does with its 224 px towers and LLaVA-1.5."""

import math
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ..files import read_json, write_json
from ..models import load_processor
from .artefact import HardenedTower
from .reading import require_same_design
from .stored import StoredModel

_POSITIONS = "embeddings.position_embedding.weight"


def require_fit_at_its_resolution(tower: HardenedTower, target: StoredModel) -> dict[str, Tensor]:
    """The target's own tower weights, once all but their resolution is known to match. They are of another original."""
    if (target.config.model_type, target.tower_config["model_type"]) != ("llava", "clip_vision_model"):
        raise ValueError(f"`change_resolution` is for a LLaVA on a CLIP tower, which {target.name} is not.")
    if missing := [key for key in target.tower_shapes if key not in tower.weights]:
        raise ValueError(f"{target.name} has a different tower: the hardened one has no {missing[0]}.")
    if tower.weights[_POSITIONS].shape == target.tower_shapes[_POSITIONS]:
        raise ValueError(f"The tower has {target.name}'s resolution already. Leave out `change_resolution`.")
    config = {key: value for key, value in tower.config.items() if key != "image_size"}
    shapes = {key: weight.shape for key, weight in tower.weights.items() if key != _POSITIONS}
    require_same_design(config, shapes, target.tower_config, target.tower_shapes, target.name)
    return target.tower_weights()


def write_resolution(weights: Mapping[str, Tensor], target: StoredModel, folder: Path) -> int:
    """Change the copied config and processor to the tower's side in pixels, and return that."""
    patches = len(weights[_POSITIONS]) - 1
    side = math.isqrt(patches) * target.tower_config["patch_size"]
    config = read_json(folder / "config.json")
    config["vision_config"] = target.tower_config | config.get("vision_config", {}) | {"image_size": side}
    config["image_seq_length"] = patches + (target.config.vision_feature_select_strategy == "full")
    write_json(folder / "config.json", config)

    pixels = load_processor(target.name).image_processor
    size = {"shortest_edge": side} if pixels.size.get("shortest_edge") else {"height": side, "width": side}
    sizes = {"size": size, "crop_size": {"height": side, "width": side}}
    if (path := folder / "preprocessor_config.json").is_file():
        write_json(path, read_json(path) | sizes)
    if (path := folder / "processor_config.json").is_file() and "image_processor" in (processor := read_json(path)):
        write_json(path, processor | {"image_processor": processor["image_processor"] | sizes})
    return side
