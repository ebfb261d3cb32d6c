"""The models to evaluate, however they were given: by name, as a tower or an adapter for a base model, or loaded."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from transformers import ProcessorMixin

from ..models import AnsweringModel, TextMatcher, load_processor, wrap
from ..models.encoders import is_open_clip
from ..models.loading import is_matcher, require_whole_model, splits_images
from ..models.tower import tower_parameters
from ..shipping.blending import blend_in_place
from ..shipping.parts import TowerPart, find_part
from ..shipping.reading import read_hardened, read_tower
from .attacker import load_target
from .config import EvaluationConfig, ModelArgument


@dataclass
class ModelSource:
    """One model of an evaluation. Only a model that the caller loaded is in memory before `loaded` is entered."""

    name: str
    base: str | None = None  # the whole model to load
    part: TowerPart | None = None
    vlm: AnsweringModel | None = None
    matches_texts: bool = False  # it is a CLIP or SigLIP
    blend: float = 1  # the share of the way from the tower of `original`
    original: str | None = None
    changes: list[str] = field(default_factory=list)  # how its preprocessing differs from its own

    @contextmanager
    def loaded(self, device: torch.device, config: EvaluationConfig) -> Iterator[AnsweringModel]:
        if self.vlm is None:
            target = load_target(str(self.base), device, config)
            vlm = target if isinstance(target, AnsweringModel) else TextMatcher(target)
            if self.part:
                self.part.apply(vlm.model, str(self.base))
            if self.original:
                blend_in_place(tower_parameters(vlm.tower), read_tower(self.original).weights, self.blend)
            yield vlm
            return
        # The caller may be in the middle of training it.
        model = self.vlm.model
        modes = [(module, module.training) for module in model.modules()]
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        model.eval().requires_grad_(False)
        try:
            yield self.vlm
        finally:
            for module, mode in modes:
                module.training = mode
            for weight in trained:
                weight.requires_grad_()


def find_models(config: EvaluationConfig) -> list[ModelSource]:
    """Check every model before any weights are loaded."""
    sources: list[ModelSource] = []
    for given in config.model:
        sources.append(_named(given, sources, config) if isinstance(given, str) else _in_memory(given, config))
    if config.base_model and not any(source.part for source in sources):
        raise ValueError("`base_model` is for a checkpoint, a tower or an adapter, and `model` names none.")
    if len({source.matches_texts for source in sources}) > 1:
        raise ValueError("A CLIP or SigLIP cannot be compared with a model that writes. Evaluate each kind on its own.")
    return [*sources[:-1], *_blends(sources, config.blend), sources[-1]]


def distinct(names: Sequence[str]) -> list[str]:
    """Names that repeat are numbered from their second use."""
    return [f"{name} ({seen + 1})" if (seen := names[:at].count(name)) else name for at, name in enumerate(names)]


def short_labels(names: Sequence[str]) -> list[str]:
    """Each path's last name where that tells them apart, and the whole where it does not."""
    for labels in ([Path(name).name or name for name in names], names):
        if len(set(labels)) == len(labels):
            return list(labels)
    return [f"{name} ({number})" for number, name in enumerate(names, start=1)]


def _blends(sources: list[ModelSource], shares: list[float]) -> list[ModelSource]:
    if not shares:
        return []
    first, last = sources[0], sources[-1]
    if first is last or first.part or not (first.base and last.base) or any(map(is_open_clip, (first.base, last.base))):
        raise ValueError(
            "`blend` needs the original first in `model` and its hardened copy last, both saved and in transformers' "
            "format."
        )
    if not last.part:
        read_hardened(last.name, first.base)
    elif last.base != first.base:
        last.part.check(first.base)
    name = last.name.rstrip("/")
    return [
        replace(last, name=f"{name} (blend {share:g})", blend=share, original=first.base, changes=[*last.changes])
        for share in shares
    ]


def _named(name: str, earlier: list[ModelSource], config: EvaluationConfig) -> ModelSource:
    if is_open_clip(name):
        return ModelSource(name, name, matches_texts=True)
    base, part = name, find_part(name)
    if part:
        first = next((source.base for source in earlier if source.base), None)
        if not (base := config.base_model or first or part.base_model or ""):
            raise ValueError(f"{name} is not a whole model. Give its base model before it, or in `base_model`.")
        part.check(base)
    matches_texts = is_matcher(require_whole_model(base, trust_remote_code=config.trust_remote_code))
    processor = load_processor(base, trust_remote_code=config.trust_remote_code)
    return ModelSource(name, base, part, matches_texts=matches_texts, changes=_tiling_change(processor, config))


def _in_memory(given: ModelArgument, config: EvaluationConfig) -> ModelSource:
    if isinstance(given, AnsweringModel):
        model, processor = given.model, given.processor
    elif isinstance(given, list | tuple):
        model, processor = given
    elif not isinstance(given, torch.nn.Module):
        raise ValueError(f"`model` takes names, paths and loaded models, not {type(given).__name__}.")
    elif source := getattr(given, "name_or_path", None):
        model, processor = given, load_processor(source, trust_remote_code=config.trust_remote_code)
    else:
        raise ValueError("This model does not say where it came from. Give it with its processor: (model, processor).")
    if config.dtype not in (None, "float32") and model.dtype != getattr(torch, str(config.dtype)):
        raise ValueError(f"`dtype` is {config.dtype}, but a loaded model is used as it is, in {model.dtype}.")
    if changes := _tiling_change(processor, config):
        processor = copy.deepcopy(processor)
        processor.image_processor.do_image_splitting = config.do_image_splitting
    vlm = wrap(model, processor)
    return ModelSource(
        model.name_or_path or "model", vlm=vlm, matches_texts=isinstance(vlm, TextMatcher), changes=changes
    )


def _tiling_change(processor: ProcessorMixin, config: EvaluationConfig) -> list[str]:
    own = splits_images(processor)
    if own is None or config.do_image_splitting in (None, own):
        return []
    return [
        f"image splitting was turned {'off' if own else 'on'}, where the model's own processor has it the other way"
    ]
