"""Several answers to one prompt in one row, so that the prompt's keys and values are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# Plainly causal, with one position a token. Qwen-VL's positions and Gemma's masks are built inside the model.
_FAMILIES = ("llava", "llava_next", "llava_onevision", "idefics3", "smolvlm", "internvl")
_LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3")


def can_pack(config: Any) -> bool:
    text = config.get_text_config()
    return (
        config.model_type in _FAMILIES
        and text.model_type in _LANGUAGE_MODELS
        and text._attn_implementation in ("sdpa", "eager")
        and getattr(text, "sliding_window", None) is None
    )


@dataclass(frozen=True)
class Packing:
    positions: Tensor  # (rows, tokens). Each answer's positions follow on from the prompt's.
    visible: Tensor  # (rows, 1, tokens, tokens). An answer sees the prompt and itself.
    predicting: Tensor  # (rows, answers, width): the token that predicts each token of each answer


def pack(prompt_lengths: Sequence[int], answer_lengths: Sequence[list[int]], device: torch.device) -> Packing:
    """The layout of rows that each hold a prompt and then its answers, padded on the right."""
    positions, branches = [], []
    most, width = max(map(len, answer_lengths)), max(map(max, answer_lengths))
    predicting = torch.tensor(prompt_lengths)[:, None, None].repeat(1, most, width) - 1
    for row, (prompt, answers) in enumerate(zip(prompt_lengths, answer_lengths, strict=True)):
        positions.append(torch.cat([torch.arange(prompt), *(prompt + torch.arange(length) for length in answers)]))
        branches.append(torch.repeat_interleave(torch.tensor([prompt, *answers])))
        for index, length in enumerate(answers):
            predicting[row, index, 1:length] += sum(answers[:index]) + torch.arange(length)[1:]
    branch = pad_sequence(branches, batch_first=True, padding_value=-1).to(device)
    visible = ((branch[:, None] == 0) | (branch[:, None] == branch[:, :, None])).tril()
    return Packing(pad_sequence(positions, batch_first=True).to(device), visible[:, None], predicting.to(device))
