"""Prompts and answers laid out as the language model's batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from .chat import TOKEN_INPUTS
from .devices import sent
from .families import PLAINLY_CAUSAL_LANGUAGE_MODELS, family_of


def token_batch(
    prompts: Sequence[dict[str, Tensor]], answers: Sequence[Tensor] | None, config: PreTrainedConfig, pad_id: int
) -> dict[str, Tensor]:
    """Prompts padded on the left to generate from, or followed by answers and padded on the right to score."""
    rows = []
    for index, prompt in enumerate(prompts):
        row = {name: prompt[name] for name in TOKEN_INPUTS if name in prompt}
        if answers is not None:
            kinds = torch.full_like(answers[index], family_of(config).answer_token_type)
            row = {
                name: torch.cat([ids, answers[index] if name == "input_ids" else kinds]) for name, ids in row.items()
            }
        rows.append({**row, "attention_mask": torch.ones_like(row["input_ids"])})
    batch = {
        name: pad_sequence(
            [row[name] for row in rows],
            batch_first=True,
            padding_value=pad_id if name == "input_ids" else 0,
            padding_side="left" if answers is None else "right",
        )
        for name in rows[0]
    }
    if "image_grid_thw" in prompts[0]:  # Qwen's positions depend on it
        batch["image_grid_thw"] = torch.stack([prompt["image_grid_thw"] for prompt in prompts])
    return batch


def can_pack(config: PreTrainedConfig) -> bool:
    text = config.get_text_config()
    return (
        family_of(config).shares_prompts
        and text.model_type in PLAINLY_CAUSAL_LANGUAGE_MODELS
        and text._attn_implementation in ("sdpa", "eager")
        and getattr(text, "sliding_window", None) is None
    )


@dataclass(frozen=True)
class Packing:
    """Several answers to one prompt in one row, so that the prompt's keys and values are computed once."""

    positions: Tensor  # (rows, tokens). Each answer's positions follow on from the prompt's.
    visible: Tensor  # (rows, 1, tokens, tokens). An answer sees the prompt and itself.
    predicting: Tensor  # (rows, answers, width): the token that predicts each token of each answer


def pack(
    prompt_lengths: Sequence[int], answer_lengths: Sequence[list[int]], width: int, device: torch.device
) -> Packing:
    """The layout of rows that each hold a prompt and then its answers, padded on the right."""
    positions, branches = [], []
    most = max(map(len, answer_lengths))
    predicting = torch.tensor(prompt_lengths)[:, None, None].repeat(1, most, width) - 1
    for row, (prompt, answers) in enumerate(zip(prompt_lengths, answer_lengths, strict=True)):
        positions.append(torch.cat([torch.arange(prompt), *(prompt + torch.arange(length) for length in answers)]))
        branches.append(torch.repeat_interleave(torch.tensor([prompt, *answers])))
        for index, length in enumerate(answers):
            predicting[row, index, 1:length] += sum(answers[:index]) + torch.arange(length)[1:]
    branch = sent(pad_sequence(branches, batch_first=True, padding_value=-1), device)
    visible = ((branch[:, None] == 0) | (branch[:, None] == branch[:, :, None])).tril()
    return Packing(sent(pad_sequence(positions, batch_first=True), device), visible[:, None], sent(predicting, device))
