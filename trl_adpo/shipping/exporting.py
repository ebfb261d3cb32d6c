"""`trl-adpo export`: a hardened tower for programs that load an image encoder."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from ..files import Json, expanded, new_folder, require_empty, write_json
from ..models.encoders import OPEN_CLIP_CONFIG, is_open_clip
from ..models.loading import load_bare_model, load_config
from . import open_clip_format
from .artefact import FOLDER, HardenedTower
from .blending import blended, check_blend
from .reading import read_hardened, read_tower, require_same_weights
from .transplanting import Name
from .weight_files import write_tensors

FORMATS = ("transformers", "open_clip")
_CLASSES = {
    "clip_vision_model": "CLIPVisionModel",
    "siglip_vision_model": "SiglipVisionModel",
    "idefics3_vision": "SiglipVisionModel",
    "smolvlm_vision": "SiglipVisionModel",
    "dinov2": "Dinov2Model",
}


def export(
    encoder: Name, output_dir: Name, format: str = "transformers", original: Name | None = None, blend: float = 1
) -> Path:
    """Write a hardened tower for programs that load an image encoder, and return its folder.

    Args:
        encoder: A trained model, a checkpoint or a tower. One that is not finite, or that collapsed, is refused.
        output_dir: A new folder.
        format: `transformers` gives a `CLIPVisionModel`, `SiglipVisionModel` or `Dinov2Model`, and `open_clip` a
            whole model.
        original: For open_clip, the transformers `CLIPModel` that the tower came from. For `blend`, the model
            before hardening, unless the tower records its Hub name.
        blend: Go only this share of the way from the original tower to the hardened one.

    Example:
        >>> export("hardened", "tower")
    """
    if format not in FORMATS:
        raise ValueError(f"`format` must be one of {FORMATS}, not {format!r}.")
    folder, source = Path(expanded(output_dir)), expanded(original) if original else None
    require_empty(folder)
    check_blend(blend)
    tower = read_hardened(expanded(encoder), source).for_shipping(expanded(encoder))
    if blend < 1:
        if not (before := source or tower.base_model):
            raise ValueError("`blend` needs the model before hardening. Name it in `original`.")
        weights = read_tower(before).weights
        require_same_weights(tower.fingerprint or {}, weights, before)
        tower = blended(tower, weights, blend)
    with new_folder(folder) as scratch:
        if format == "transformers":
            _write_transformers(tower, scratch)
        else:
            _write_open_clip(tower, source, scratch)
        tower.save_record(scratch / FOLDER)
    return folder


def _normalisation(tower: HardenedTower) -> Json:
    return {
        key: value
        for key, value in (tower.preprocessing or {}).items()
        if key in ("image_mean", "image_std", "resample")
    }


def _write_transformers(tower: HardenedTower, folder: Path) -> None:
    kind = tower.config["model_type"]
    if kind not in _CLASSES:
        raise ValueError(f"A {kind} tower has no class of its own to be exported for. `transplant` can still move it.")
    model_class, is_siglip = getattr(transformers, _CLASSES[kind]), "Siglip" in _CLASSES[kind]
    settings = {
        key: value for key, value in tower.config.items() if key not in ("model_type", "dtype", "architectures")
    }
    if is_siglip:
        settings["vision_use_head"] = "head.probe" in tower.weights
    with torch.device("meta"):
        model = model_class(model_class.config_class(**settings, architectures=[_CLASSES[kind]], dtype="float32"))
    model.load_state_dict({name: weight.float() for name, weight in tower.weights.items()}, assign=True)
    model.save_pretrained(folder)
    if kind != "dinov2":  # transformers 4 needs this prefix, and without it loads random weights
        prefixed = {f"vision_model.{name}": weight for name, weight in model.state_dict().items()}
        write_tensors(prefixed, folder / "model.safetensors")

    side = tower.config["image_size"]
    square = (tower.preprocessing or {}).get("crop_size") or {"height": side, "width": side}
    if is_siglip:
        pixels = transformers.SiglipImageProcessor(size=square, **_normalisation(tower))
    else:
        pixels = transformers.CLIPImageProcessor(
            size={"shortest_edge": square["height"]}, crop_size=square, **_normalisation(tower)
        )
    pixels.save_pretrained(folder)


def _write_open_clip(tower: HardenedTower, original: str | None, folder: Path) -> None:
    if tower.config["model_type"] != "clip_vision_model":
        raise ValueError(f"Only CLIP towers can be exported for open_clip, and this is a {tower.config['model_type']}.")
    if (
        original is None
        or Path(original).is_file()
        or is_open_clip(original)
        or load_config(original).model_type != "clip"
    ):
        raise ValueError(
            "open_clip also needs CLIP's projection and text encoder. In `original`, name the whole CLIP that the "
            "tower came from, in transformers' format, such as openai/clip-vit-large-patch14-336."
        )
    clip = load_bare_model(original)
    weights, settings = open_clip_format.whole_model(clip, dict(clip.vision_model.named_parameters()) | tower.weights)
    save_file(weights, folder / "open_clip_model.safetensors")
    pixels = transformers.CLIPImageProcessor(**_normalisation(tower))
    preprocessing = {"mean": list(pixels.image_mean), "std": list(pixels.image_std)}
    write_json(folder / OPEN_CLIP_CONFIG, {"model_cfg": settings, "preprocess_cfg": preprocessing})
