"""AdPO (Liu et al., 2025): prefer the clean image's answer to the attacked image's, and give it under attack too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...attacks.objectives import relative_distances
from ...data import Layout
from ...models.chat import text_of
from ..attack import TrainingAttack
from ..losses import adversarial_loss
from ..rows import STAND_IN, Row
from ..sharding import is_sharded
from .method import Method
from .pairs import Examples
from .preference import Baseline, preference_loss, reference_baseline, without_gradient


@dataclass
class PreferenceBatch:
    examples: Examples
    baseline: Baseline
    is_encoded: bool  # the policy's encodings are of the present weights, with any graph that is needed


class AdPO(Method[PreferenceBatch]):
    """Eq. 6 with a feature term. Each term is averaged over all rows, and only a pair adds terms on its clean image."""

    attack_steps = 1
    own_settings = (
        *("attack_objective", "chosen_from", "pair_every", "lm_weight", "lm_token_weighting", "feature_weight"),
        "feature_source",
        *("mask_ties", "simpo_gamma", "loss_type", "loss_weights", "beta", "ld_alpha", "use_weighting"),
        *("f_divergence_type", "f_alpha_divergence_coef", "label_smoothing", "discopop_tau"),
    )

    @classmethod
    def roles(cls, layout: Layout) -> set[str]:
        return layout.roles_of_a_preference()

    def prepare(self, rows: list[Row], attack: TrainingAttack) -> PreferenceBatch:
        # Under ZeRO-3, a graph that is to be trained on must be made through the engine.
        must_wait = is_sharded(self.vlm.model) and torch.is_grad_enabled()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not must_wait):
            examples = self.collator.pair(rows, attack, self.args.pair_every)
        return self.batch_of(examples, is_encoded=not must_wait, weight=rows[0] is not STAND_IN)

    def batch_of(self, examples: Examples, is_encoded: bool = False, weight: float = 1) -> PreferenceBatch:
        baseline = reference_baseline(self.args, self.collator.maker, examples.pairs, weight)
        return PreferenceBatch(examples, baseline, is_encoded)

    def loss(self, batch: PreferenceBatch) -> tuple[Tensor, dict[str, float]]:
        args, rows, pairs = self.args, batch.examples.rows, batch.examples.pairs
        if not batch.is_encoded:
            self.collator.maker.encode_with_policy(batch.examples)
        scored = [
            *((each, each.clean, each.chosen) for each in pairs),
            *((each, each.attacked, each.rejected) for each in pairs),
            *((each, each.attacked, each.chosen) for each in rows),
        ]
        scores = self.vlm.score([image.policy for _, image, _ in scored], [answer for *_, answer in scored])
        scores = without_gradient(scores, [each.is_refuted for each, *_ in scored])  # its feature term is left
        of_pairs, under_attack = scores.split([2 * len(pairs), len(rows)])

        # Eq. 5
        parts = {"loss/adversarial": adversarial_loss(under_attack.log_probs, args.lm_token_weighting)}
        loss = args.lm_weight * parts["loss/adversarial"]

        images = [*(each.clean.policy for each in pairs), *(each.attacked.policy for each in rows)]
        distances = relative_distances(images, [each.clean.reference for each in (*pairs, *rows)], args.feature_source)
        if args.feature_weight:
            parts["loss/feature"] = distances.sum() / len(rows)
            loss = loss + args.feature_weight * parts["loss/feature"]

        metrics: dict[str, float] = {}
        if pairs:  # Eq. 4
            parts["loss/preference"], metrics = preference_loss(args, self.vlm, pairs, of_pairs, batch.baseline)
            loss = loss + parts["loss/preference"] * len(pairs) / len(rows)
            parts["drift/clean"] = distances[: len(pairs)].sqrt().mean()
            metrics["attack/changed"] = sum(not each.is_tie for each in pairs) / len(pairs)
        if batch.baseline.kl is not None:
            parts["kl"] = batch.baseline.kl
        values = torch.stack([part.detach().to(loss) for part in parts.values()]).tolist()  # one wait for the device
        return loss, metrics | dict(zip(parts, values, strict=True))

    def samples(self, batch: PreferenceBatch) -> list[dict[str, str]]:
        decode = self.vlm.chat.decode
        return [
            {
                "prompt": text_of(each.prompt) if each.attacked.policy.prompt_length else "",
                "chosen": decode(each.chosen),
                "rejected": decode(each.rejected),
            }
            for each in batch.examples.pairs
        ]

    def tokens(self, batch: PreferenceBatch) -> int:
        return sum(
            (1 + each.is_pair) * each.attacked.policy.prompt_length + len(each.chosen) + len(each.rejected)
            for each in batch.examples.rows
        )
