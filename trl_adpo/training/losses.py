"""The parts of AdPO's objective that TRL's DPO does not have."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from ..models.chat import shared_length

TRL_LOSSES = (
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
    *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
)
OWN_LOSSES = ("kto", "simpo", "step_dpo")


def adversarial_loss(log_probs: Tensor, weighted: bool) -> Tensor:
    """Eq. 5: summed over each row's tokens and averaged over rows."""
    weights = log_probs.detach().exp() if weighted else 1
    return -(weights * log_probs).sum(1).mean()


def kto_loss(log_ratios: Tensor, kl: Tensor, beta: float) -> Tensor:
    """Chosen rows are desirable and rejected rows undesirable, with equal weights."""
    chosen, rejected = log_ratios.chunk(2)
    return (1 - torch.sigmoid(beta * torch.cat([chosen - kl, kl - rejected]))).mean()


def simpo_loss(log_probs: Tensor, mask: Tensor, beta: float, gamma: float) -> Tensor:
    chosen, rejected = (log_probs.sum(1) / mask.sum(1)).chunk(2)
    return -torch.nn.functional.logsigmoid(beta * (chosen - rejected) - gamma).mean()


def first_differing_sentence(chosen: list[int], rejected: list[int], decode: Callable[[list[int]], str]) -> int:
    """The token at which the first sentence that differs begins. Zero for equal answers."""
    if chosen == rejected:
        return 0
    for start in range(min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1), 0, -1):
        before = decode(chosen[:start])
        # A digit straight after the point continues a number, as in 3.5.
        continues = any(decode(answer[: start + 1])[len(before) :][:1].isdigit() for answer in (chosen, rejected))
        if re.search(r"[.!?\n\u3002\uff01\uff1f][\"')\u201d]*$", before) and not continues:
            return start
    return 0
