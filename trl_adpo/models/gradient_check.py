"""Whether a model's input gradient is whole. One that is partly cut weakens every attack, and nothing else shows it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import torch
from torch import Tensor

from .answering import AnsweringModel
from .devices import memory
from .encoders import ContrastiveEncoder
from .vlm import VisionLanguageModel

# Steps as shares of the input's size. Rounding hides a small one from half precision.
_STEPS = {True: (1e-4, 3e-4, 1e-3, 1e-2), False: (1e-2, 3e-2, 1e-1, 3e-1)}
_TOLERANCE = {True: 0.02, False: 0.15}
_TOKENS, _PROJECTIONS = 8, 2


def cut_gradient(
    model: AnsweringModel | ContrastiveEncoder, through_language_model: bool = True, is_dead_cut: bool = False
) -> str | None:
    """Say where the gradient differs from the change that a small step really makes, if it does.

    An attack notices by itself a gradient that is all zero or not finite, so that counts only with `is_dead_cut`.
    """
    errors = {
        name: _error(function, point, is_exact)
        for name, function, point, is_exact in _parts(model, through_language_model)
    }
    for name, error in errors.items():
        if error is not None and (error < math.inf or is_dead_cut):
            amount = f"is off by about {error:.0%} from" if error < math.inf else "gives nothing of"
            return (
                f"the gradient through the model's {name} {amount} the change that a small step really makes. "
                "A custom kernel, a `detach` or a `no_grad` inside it may be the cause"
            )
    return None


def _parts(
    model: AnsweringModel | ContrastiveEncoder, through_language_model: bool
) -> Iterator[tuple[str, Callable[[Tensor], Tensor], Tensor, bool]]:
    """Each is tried on its own, since a step that is small for one may be large for the next."""
    draws = torch.Generator().manual_seed(0)
    coarse = torch.rand((1, 3, 8, 8), generator=draws) * 255
    picture = torch.nn.functional.interpolate(coarse, (96, 96), mode="bilinear")[0].byte()
    one_tile = {"do_image_splitting": False} if hasattr(model.preprocess.image_processor, "do_image_splitting") else {}
    inputs = model.preprocess.run([picture], model.preprocess.kwargs | one_tile)
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    wrapped = model if isinstance(model, AnsweringModel) else None
    vlm = model if isinstance(model, VisionLanguageModel) else None
    parts = [vlm.model.get_decoder(), vlm.model.get_output_embeddings()] if vlm else []
    of_language = {weight for part in parts if part is not None for weight in part.parameters()}
    needs_half = wrapped is not None and wrapped.uses_flash_attention
    with wrapped.inference() if wrapped else nullcontext():
        with _in_float32(
            [each for each in model.model.parameters() if each not in of_language], model.device
        ) as is_exact:
            is_exact = is_exact and not needs_half

            def features(values: Tensor) -> Tensor:
                with nullcontext() if is_exact or not wrapped else wrapped.autocast():
                    return model.features(inputs | {"pixel_values": values})

            yield "tower", features, inputs["pixel_values"], is_exact
        if vlm and through_language_model and not vlm.config.is_encoder_decoder:
            table = vlm.model.get_input_embeddings()
            ids = torch.randint(len(vlm.chat.tokenizer), (1, _TOKENS), generator=draws) % table.weight.shape[0]
            is_float32 = all(weight.dtype == torch.float32 for weight in of_language) and not needs_half

            def states(embeddings: Tensor) -> Tensor:
                with nullcontext() if is_float32 else vlm.autocast():
                    return parts[0](inputs_embeds=embeddings.to(table.weight.dtype), use_cache=False)[0]

            yield "language model", states, table(ids.to(table.weight.device)).detach().float(), is_float32


@contextmanager
def _in_float32(weights: list[Tensor], device: torch.device) -> Iterator[bool]:
    """A trained tower's rounding in half precision is as large as any small step's effect. Yield whether it is off."""
    halves = [(weight, weight.data) for weight in weights if weight.dtype != torch.float32]
    fits = 8 * sum(data.numel() for _, data in halves) < memory(device)[0]
    if not fits or not all(data.is_floating_point() and data.element_size() > 1 for _, data in halves):
        yield False
        return
    try:
        for weight, data in halves:
            weight.data = data.float()
        yield True
    finally:
        for weight, data in halves:
            weight.data = data


def _error(function: Callable[[Tensor], Tensor], point: Tensor, is_exact: bool) -> float | None:
    """The gradient's error as a share of the change, or infinity for a dead one.

    It is `None` if the gradient fits at some step, or if no step is both large enough to measure and small enough.
    """
    draws = torch.Generator().manual_seed(1)
    noise = torch.randn(point.shape, generator=draws).to(point.device)
    direction = noise * point.square().mean().sqrt() * (point != 0)  # some families know padding by its zeros
    with torch.enable_grad():
        output = function(start := point.clone().requires_grad_()).float()

    def slope(weights: Tensor) -> Tensor:
        if not output.requires_grad:
            return output.new_zeros(())
        (gradient,) = torch.autograd.grad(output, start, weights, retain_graph=True, materialize_grads=True)
        return (gradient * direction).sum()

    # Random projections show a small error. In half precision they would only show rounding.
    projections = [torch.randn(output.shape, generator=draws).to(output) for _ in range(_PROJECTIONS * is_exact)]
    slopes, changes, errors = list(map(slope, projections)), [], []
    for step in _STEPS[is_exact]:
        with torch.no_grad():
            ahead, behind = (function(point + sign * step * direction).float() for sign in (1, -1))
        changes.append(change := (ahead - behind) / (2 * step))
        if not is_exact:
            projections = [change / change.norm()]
            slopes = [slope(projections[0])]
        predicted = torch.stack(slopes)
        if change.norm() > 0 and not (predicted.isfinite().all() and predicted.any()):
            return math.inf
        measured = torch.stack([(each * change).sum() for each in projections])
        errors.append(((predicted - measured).square().mean().sqrt() / change.norm()).item())
        if not errors[-1] > _TOLERANCE[is_exact]:
            return None
    # Where two steps give the same change, neither rounding nor curvature can explain the difference.
    doubts = [((small - large).norm() / large.norm()).item() for small, large in pairwise(changes)]
    doubt, at = min(zip(doubts, range(len(doubts)), strict=True))
    error = min(errors[at : at + 2])
    return error if error > _TOLERANCE[is_exact] + (3 if is_exact else 1) * doubt else None
