"""Eq. 4 and its variants. Scores hold the pairs' chosen answers on the clean image, then the rejected ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from accelerate.utils import reduce
from torch import Tensor

from ...models import AnsweringModel, Scores
from ...models.devices import sent
from ..losses import TRL_LOSSES, first_differing_sentence, kto_loss, simpo_loss
from ..trl_compat import dpo_loss
from .pairs import Example, PairMaker

if TYPE_CHECKING:
    from ..config import AdPOConfig


@dataclass
class Baseline:
    """What the loss needs that takes no gradient."""

    reference_log_probs: Tensor | None  # None without pairs, and for SimPO alone, which has no reference
    kl: Tensor | None


@torch.no_grad()
def reference_baseline(args: "AdPOConfig", maker: PairMaker, pairs: Sequence[Example], weight: float) -> Baseline:
    vlm, log_probs, kl = maker.vlm, None, torch.zeros(2, device=maker.vlm.device)
    images = [*(each.clean for each in pairs), *(each.attacked for each in pairs)]
    answers = [*(each.chosen for each in pairs), *(each.rejected for each in pairs)]
    if pairs and set(args.loss_type) != {"simpo"}:
        with vlm.inference():
            maker.encode_with_reference(pairs, [each.attacked for each in pairs])
            log_probs = vlm.score([image.reference for image in images], answers).log_probs
            if "kto" in args.loss_type:  # as in KTOTrainer, each answer is moved on to the next row
                rotated = answers[-1:] + answers[:-1]
                policy = vlm.score([image.policy for image in images], rotated).log_probs
                reference = vlm.score([image.reference for image in images], rotated).log_probs
                kl[0], kl[1] = weight * (policy - reference).sum(1).mean(), weight
    if "kto" not in args.loss_type:
        return Baseline(log_probs, None)
    total, ranks = reduce(kl, "sum")
    return Baseline(log_probs, (total / ranks.clamp(min=1)).clamp(min=0))


def preference_loss(
    args: "AdPOConfig", vlm: AnsweringModel, pairs: Sequence[Example], scores: Scores, baseline: Baseline
) -> tuple[Tensor, dict[str, float]]:
    """The weighted sum of each `loss_type`, and TRL's metrics."""
    scores = scores.cut(max(len(answer) for each in pairs for answer in (each.chosen, each.rejected)))
    if args.mask_ties:  # in a tie the rejected answer is the right one, and Eq. 4 would push it down
        scores = without_gradient(scores, [each.is_tie for each in pairs] * 2)
    log_probs, reference = scores.log_probs, baseline.reference_log_probs
    if reference is None:
        reference = torch.zeros_like(log_probs)

    terms = list(zip(args.loss_type, args.loss_weights or [1.0] * len(args.loss_type), strict=True))
    loss, metrics = dpo_loss(args, scores, reference, [term for term in terms if term[0] in TRL_LOSSES])
    for name, weight in terms:
        if name == "kto" and baseline.kl is not None:
            loss = loss + weight * kto_loss((log_probs - reference).sum(1), baseline.kl, args.beta)
        elif name == "simpo":
            loss = loss + weight * simpo_loss(log_probs, scores.mask, args.beta, args.simpo_gamma)
        elif name == "step_dpo":
            starts = [first_differing_sentence(each.chosen, each.rejected, vlm.chat.spell_out) for each in pairs]
            is_later = torch.arange(log_probs.shape[1]) >= torch.tensor(starts * 2)[:, None]
            mask = scores.mask * is_later.to(log_probs.device)
            later = replace(scores, log_probs=log_probs * mask, mask=mask)
            loss = loss + dpo_loss(args, later, reference * mask, [("sigmoid", weight)])[0]
    return loss, metrics


def without_gradient(scores: Scores, rows: list[bool]) -> Scores:
    """These rows still count in the loss's value, but teach nothing."""
    if not any(rows):
        return scores
    chosen = sent(torch.tensor(rows), scores.log_probs.device)[:, None]
    return replace(scores, log_probs=torch.where(chosen, scores.log_probs.detach(), scores.log_probs))
