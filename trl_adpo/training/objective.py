"""Eq. 6 for one batch of pairs: TRL's preference loss, Eq. 5 and the feature term."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..attacks.objectives import relative_distances
from ..models import Scores
from . import losses
from .checkpoints import CheckpointingTrainer
from .collator import Pairs
from .config import TRL_LOSSES


@dataclass
class Baseline:
    """What the loss needs that takes no gradient."""

    reference_log_probs: Tensor | None  # None without pairs, and for SimPO alone, which has no reference
    kl: Tensor | None


class ObjectiveTrainer(CheckpointingTrainer):
    @property
    def _scores_the_reference(self) -> bool:
        return set(self.args.loss_type) != {"simpo"}

    @torch.no_grad()
    def _baseline(self, pairs: Pairs, weight: float) -> Baseline:
        log_probs = kl = None
        with self.data_collator.inference():
            if self._scores_the_reference and pairs.rejected:
                log_probs = self.vlm.score(pairs.paired_reference, pairs.answers).log_probs
            if "kto" in self.args.loss_type:
                kl = self._kto_kl(pairs, weight)
        return Baseline(log_probs, kl)

    def _kto_kl(self, pairs: Pairs, weight: float) -> Tensor:
        """As in KTOTrainer: each answer is moved on to the next row, and the estimate is shared by all ranks."""
        own = torch.zeros(2, device=self.vlm.device)
        if pairs.rejected:
            rotated = pairs.answers[-1:] + pairs.answers[:-1]
            policy, reference = (
                self.vlm.score(encodings, rotated).log_probs
                for encodings in (pairs.paired_policy, pairs.paired_reference)
            )
            own[0], own[1] = weight * (policy - reference).sum(1).mean(), weight
        total, ranks = self.accelerator.reduce(own)
        return (total / ranks.clamp(min=1)).clamp(min=0)

    def _objective(self, pairs: Pairs, baseline: Baseline) -> tuple[Tensor, dict[str, float]]:
        """One forward pass scores the pairs' (clean, chosen) and (attacked, rejected), and every (attacked, chosen).

        Each term is averaged over all rows, to which a row that is no pair adds nothing from its clean picture.
        """
        args, count = self.args, len(pairs.rejected)
        scores = self.vlm.score(pairs.paired_policy + pairs.policy[count:], pairs.answers + pairs.chosen)
        if any(pairs.refuted):  # only the feature term is left to learn from such a row
            refuted = torch.tensor(pairs.refuted[:count] * 2 + pairs.refuted, device=scores.log_probs.device)
            scores = replace(
                scores, log_probs=torch.where(refuted[:, None], scores.log_probs.detach(), scores.log_probs)
            )
        distances = relative_distances(pairs.policy, pairs.reference[:count] + pairs.reference[: len(pairs)])
        parts = {"loss/adversarial": losses.adversarial_loss(scores.log_probs[2 * count :], args.lm_token_weighting)}
        loss = args.lm_weight * parts["loss/adversarial"]
        metrics = {"attack/faulty": pairs.faulty / len(pairs)}
        if args.feature_weight:
            parts["loss/feature"] = distances.sum() / len(pairs)
            loss = loss + args.feature_weight * parts["loss/feature"]
        if count:
            width = max(map(len, pairs.answers))
            preferred = Scores(*(part[: 2 * count, :width] for part in vars(scores).values()))
            preference, from_trl = self._preference_loss(pairs, preferred, baseline)
            loss = loss + preference * count / len(pairs)
            parts |= {"loss/preference": preference, "drift/clean": distances[:count].sqrt().mean()}
            metrics |= from_trl | {"attack/changed": sum(pairs.changed) / count}
        if baseline.kl is not None:
            parts["kl"] = baseline.kl
        values = torch.stack([part.detach().to(loss) for part in parts.values()]).tolist()  # one wait for the device
        return loss, metrics | dict(zip(parts, values, strict=True))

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
        answers = zip(pairs.chosen, pairs.rejected, strict=False)
        starts = [losses.first_differing_sentence(*pair, self.processing_class.tokenizer.decode) for pair in answers]
        return mask * (torch.arange(mask.shape[1]) >= torch.tensor(starts * 2)[:, None]).to(mask.device)
