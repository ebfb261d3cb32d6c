"""Finding a model's vision tower, and telling it from the projector that some families keep inside it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import PreTrainedModel

from .families import PROJECTORS_IN_A_TOWER


def find_tower(model: PreTrainedModel) -> PreTrainedModel:
    tower = model.get_encoder(modality="image") if hasattr(model, "get_encoder") else model
    if tower is model:
        raise ValueError(
            f"{type(model).__name__} has no vision tower. A vision-language model is needed, not a text-only one."
        )
    return tower


def tower_prefix(model: PreTrainedModel) -> str:
    """The tower's path in the model, such as `model.vision_tower.`."""
    tower = find_tower(model)
    return next(name for name, module in model.named_modules() if module is tower) + "."


def is_projector(name: str) -> bool:
    return name.startswith(PROJECTORS_IN_A_TOWER)


def tower_parameters(tower: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in tower.named_parameters() if not is_projector(name)}


@contextmanager
def swapped_tower(model: PreTrainedModel, tower: nn.Module) -> Iterator[None]:
    own = find_tower(model)
    model.set_encoder(tower, modality="image")
    try:
        yield
    finally:
        model.set_encoder(own, modality="image")


@contextmanager
def unread_layers_skipped(tower: PreTrainedModel, read: list[int]) -> Iterator[None]:
    """Layers after the last hidden state that is `read` pass their input on. LLaVA reads the last but one."""
    layers = getattr(getattr(tower, "encoder", None), "layers", [])
    unread = layers[max(index % (len(layers) + 1) for index in read) :] if read and layers else []
    own = [vars(layer).get("forward") for layer in unread]  # accelerate's hooks live there
    for layer in unread:
        layer.forward = lambda hidden_states, *_, **__: hidden_states
    try:
        yield
    finally:
        for layer, forward in zip(unread, own, strict=True):
            del layer.forward
            if forward is not None:
                layer.forward = forward
