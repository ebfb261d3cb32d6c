"""The patch filter: before the first step, the tower's first layer stops reading patterns that are faint in photos.

Much of an attack's effect goes through such patterns. Photos hardly excite them, so gradients would take long to
remove them.
"""

import logging
from typing import TYPE_CHECKING

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ..models import AnsweringModel, TextMatcher
from .config import AdPOConfig
from .monitor import measuring, sampled_rows
from .rows import Row
from .sharding import master_weights, set_master_weights

if TYPE_CHECKING:
    from .trainer import AdPOTrainer

logger = logging.getLogger(__name__)

_LEVELS_TO_MATCH, _LEVELS_TO_WRITE = 16.0, 8.0  # a model that writes may have to read small print
_PHOTOS = 256
_PATCHES_A_VALUE = 4  # with fewer, a pattern can look faint only because these photos happen to lack it


def settle_filter(args: AdPOConfig, model: AnsweringModel, is_resumed: bool) -> None:
    """A new run gets the filter if its patch embedding is trained."""
    layer = _patch_embedding(model.tower)
    is_trained = layer is not None and layer.weight.requires_grad
    if args.filter_levels and not is_trained:
        raise ValueError(
            "`filter_levels` changes the tower's patch embedding, which this run does not train, as with LoRA."
        )
    if args.filter_levels is None and is_trained and not is_resumed:
        args.derive(filter_levels=_LEVELS_TO_MATCH if isinstance(model, TextMatcher) else _LEVELS_TO_WRITE)


def fit_filter(trainer: "AdPOTrainer") -> Tensor | None:
    """The passband of the training photos, or `None` if the run goes without one. Every rank must call this."""
    model, levels = trainer.vlm, trainer.args.filter_levels
    if not levels or trainer.history.steps or (layer := _patch_embedding(model.tower)) is None:
        return None
    with measuring(trainer):
        size, shape = layer.weight[0].numel(), tuple(layer.weight.shape[-2:])
        moments, count = torch.zeros(size, size, dtype=torch.float64), 0
        for row in sampled_rows(trainer, trainer.train_dataset, _PHOTOS):
            patches = _patches(model, shape, row)
            moments, count = moments + (patches.T @ patches).cpu(), count + len(patches)
    moments, count = torch.stack(gather_object([moments])).sum(0), sum(gather_object([count]))
    if count < _PATCHES_A_VALUE * size:
        if trainer.args.is_given("filter_levels"):
            raise ValueError(f"`filter_levels` needs {_PATCHES_A_VALUE * size} patches, and the photos give {count}.")
        if trainer.is_world_process_zero():
            logger.warning("There are too few photos to fit the patch filter, so the run goes without it.")
        trainer.args.derive(filter_levels=0.0)
        return None
    return passband(moments / count, levels * _one_level(model))


def filter_patches(tower: nn.Module, band: Tensor | None) -> None:
    """Change the patch embedding in place. Every rank must call this."""
    if band is not None and (layer := _patch_embedding(tower)) is not None:
        weight = master_weights(layer)["weight"]
        passed = weight.flatten(1).to(band) @ band
        set_master_weights(layer, {"weight": passed.to(weight).view_as(weight)})


def passband(moments: Tensor, cutoff: float) -> Tensor:
    """The matrix that keeps each principal pattern of these second moments by its strength, and half at `cutoff`."""
    powers, patterns = torch.linalg.eigh(moments)
    return patterns * (powers**2 / (powers**2 + cutoff**4)) @ patterns.T


def _patch_embedding(tower: nn.Module) -> nn.Conv2d | nn.Conv3d | None:
    layers = (part for part in tower.modules() if isinstance(part, nn.Conv2d | nn.Conv3d))
    return next((layer for layer in layers if layer.kernel_size == layer.stride), None)


def _patches(model: AnsweringModel, shape: tuple[int, ...], row: Row) -> Tensor:
    """What the first layer reads at each place, as rows. The model's own passes would cost a hundred times as much."""
    values = model.preprocess.inputs_of(row.pixels)["pixel_values"].to(model.device)
    if values.ndim == 2:  # Qwen's processor cuts the patches itself
        return values.float()
    tiles = values.float().flatten(0, -4)
    return nn.functional.unfold(tiles, shape, stride=shape).transpose(1, 2).flatten(0, 1)


def _one_level(model: AnsweringModel) -> float:
    """How far one 8-bit level moves the tower's input."""
    greys = [torch.full((3, 64, 64), level, dtype=torch.uint8) for level in (0, 255)]
    black, white = (model.preprocess.run([grey])["pixel_values"] for grey in greys)
    return (white - black).amax().item() / 255
