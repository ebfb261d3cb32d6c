"""The settings whose default, or whose use, depends on the kind of model."""

from transformers import ProcessorMixin

from ..data import Source
from ..models.loading import splits_images
from .config import AdPOConfig
from .methods import METHODS

_OF_MATCHERS = ("texts", "templates", "crop_side")
_OF_WRITERS = ("prompt", "max_completion_length", "do_image_splitting", "text_encoder")
_MATCHER_DEFAULTS = {"epsilon": 1 / 255, "crop_side": 0.7}
_CLEAN_FLOOR, _TILE_SHARE = 0.95, 0.25


def settle_kind(args: AdPOConfig, data: Source, matches_texts: bool, is_resumed: bool) -> None:
    """Refuse the settings of the other kind of model. A new run then gets the defaults of its own kind."""
    defaults = {"clean_floor": _CLEAN_FLOOR}
    if matches_texts:
        if name := next(filter(args.is_set, _OF_WRITERS), None):
            raise ValueError(f"`{name}` does not apply to a CLIP or SigLIP, which takes `texts` and `templates`.")
        brings_attacks = "adversarial_image" in data.layout
        if brings_attacks and args.crop_side:
            raise ValueError("`crop_side` would resize the data's attacked images, and so alter them. Set it to 0.")
        defaults |= _MATCHER_DEFAULTS | ({"crop_side": 0.0} if brings_attacks else {})
    elif name := next((name for name in _OF_MATCHERS if getattr(args, name)), None):
        raise ValueError(f"`{name}` is for a CLIP or SigLIP, and this model writes its answers.")
    elif "text_encoder" in METHODS[args.method].own_settings and args.text_encoder is None:
        raise ValueError(f"`method={args.method!r}` needs `text_encoder`, the CLIP or SigLIP of the model's tower.")
    if not is_resumed:
        args.derive(**{name: value for name, value in defaults.items() if not args.is_given(name)})


def settle_tiles(args: AdPOConfig, saved: ProcessorMixin, used: ProcessorMixin, is_resumed: bool) -> None:
    """A model that will be used on tiles is trained on some."""
    misses_tiles = splits_images(saved) and not splits_images(used)
    if args.tile_share and not misses_tiles:
        raise ValueError("`tile_share` is for a model that is saved with tiling on, and trained with it off.")
    if args.tile_share is None and misses_tiles and not is_resumed:
        args.derive(tile_share=_TILE_SHARE)
