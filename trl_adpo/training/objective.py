"""Eq. 6 for one batch of pairs: TRL's preference loss, Eq. 5 and the feature term."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..models import Scores, View
from . import losses
from .checkpoints import CheckpointingTrainer
from .collator import Pairs
from .config import TRL_LOSSES


@dataclass
class Baseline:
    """What the loss needs that takes no gradient."""

    reference_log_probs: Tensor | None  # None for SimPO alone, which has no reference
    kl: Tensor | None


class ObjectiveTrainer(CheckpointingTrainer):
    @property
    def _scores_the_reference(self) -> bool:
        return set(self.args.loss_type) != {"simpo"}

    @torch.no_grad()
    def _baseline(self, pairs: Pairs, weight: float) -> Baseline:
        log_probs = kl = None
        with self.data_collator.inference():
            if self._scores_the_reference:
                log_probs = self.vlm.score(pairs.reference, pairs.answers).log_probs
            if "kto" in self.args.loss_type:
                # As in KTOTrainer: each answer is moved on to the next row, and the estimate is shared by all ranks.
                rotated = pairs.answers[-1:] + pairs.answers[:-1]
                policy, reference = (
                    self.vlm.score(views, rotated).log_probs for views in (pairs.policy, pairs.reference)
                )
                estimate = (policy - reference).sum(1).mean()
                total, ranks = self.accelerator.reduce(weight * torch.stack([estimate, torch.ones_like(estimate)]))
                kl = (total / ranks.clamp(min=1)).clamp(min=0)
        return Baseline(log_probs, kl)

    def _objective(self, pairs: Pairs, baseline: Baseline, views: list[View]) -> tuple[Tensor, dict[str, float]]:
        """One forward pass scores (clean, chosen), (attacked, rejected) and (attacked, chosen)."""
        args, count = self.args, len(pairs)
        scores = self.vlm.score(views + views[count:], pairs.answers + pairs.answers[:count])
        preferred = Scores(*(part[: 2 * count] for part in vars(scores).values()))
        preference, metrics = self._preference_loss(pairs, preferred, baseline)
        adversarial = losses.adversarial_loss(scores.log_probs[2 * count :], args.lm_token_weighting)
        drift, attacked = losses.relative_distances(views, pairs.reference[:count] * 2).chunk(2)

        loss = preference + args.lm_weight * adversarial
        parts = {
            "loss/preference": preference,
            "loss/adversarial": adversarial,
            "drift/clean": drift.detach().sqrt().mean(),
        }
        if args.feature_weight:
            parts["loss/feature"] = (drift + attacked).mean()
            loss = loss + args.feature_weight * parts["loss/feature"]
        if baseline.kl is not None:
            parts["kl"] = baseline.kl
        metrics |= {name: value.item() for name, value in parts.items()}
        metrics |= {"attack/changed": sum(pairs.changed) / count, "attack/faulty": pairs.faulty / count}
        return loss, metrics

    def _preference_loss(self, pairs: Pairs, scores: Scores, baseline: Baseline) -> tuple[Tensor, dict[str, Any]]:
        args, log_probs = self.args, scores.log_probs
        if args.mask_ties:
            # In a tie the rejected answer is the right one, and Eq. 4 would push it down.
            changed = torch.tensor(pairs.changed * 2, device=log_probs.device)
            log_probs = torch.where(changed[:, None], log_probs, log_probs.detach())
            scores = replace(scores, log_probs=log_probs)
        reference = baseline.reference_log_probs
        if reference is None:
            reference = torch.zeros_like(log_probs)

        terms = list(zip(self.loss_types, self.loss_weights, strict=True))
        theirs = [(name, weight) for name, weight in terms if name in TRL_LOSSES]
        loss, metrics = self.trl_loss(scores, reference, [name for name, _ in theirs], [weight for _, weight in theirs])
        for name, weight in terms:
            if name == "kto" and baseline.kl is not None:
                loss = loss + weight * losses.kto_loss((log_probs - reference).sum(1), baseline.kl, args.beta)
            elif name == "simpo":
                loss = loss + weight * losses.simpo_loss(log_probs, scores.mask, args.beta, args.simpo_gamma)
            elif name == "step_dpo":
                mask = self._from_the_first_differing_sentence(pairs, scores.mask)
                later = replace(scores, log_probs=log_probs * mask, mask=mask)
                loss = loss + self.trl_loss(later, reference * mask, ["sigmoid"], [weight])[0]
        return loss, metrics

    def _from_the_first_differing_sentence(self, pairs: Pairs, mask: Tensor) -> Tensor:
        answers = zip(pairs.answers, pairs.answers[len(pairs) :], strict=False)
        starts = [losses.first_differing_sentence(*pair, self.processing_class.tokenizer.decode) for pair in answers]
        return mask * (torch.arange(mask.shape[1]) >= torch.tensor(starts * 2)[:, None]).to(mask.device)
