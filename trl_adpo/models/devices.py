"""What a device can do: its half precision, its free memory, and the attention that is quickest on it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

logger = logging.getLogger(__name__)

_MOST_TOKENS_FOR_EAGER = 700


def half_precision(device: torch.device) -> torch.dtype | None:
    """The half precision that the device computes natively, if any."""
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else None
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def memory(device: torch.device) -> tuple[int, int]:
    """The bytes that are free for this process, and all that the device has."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total
    host = psutil.virtual_memory()
    return host.available, host.total


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from the host to a GPU can join its queue, so that the host does not wait for the work before it."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def switch_off_hub_kernels(model: PreTrainedModel) -> None:
    """They are downloaded code, and those for inference may have no backward pass."""
    if getattr(model, "use_kernels", False):
        logger.warning("The model's Hub kernels are switched off, since they can cut an attack's gradient.")
        model.use_kernels = False


def attention_configs(model: nn.Module) -> list[PreTrainedConfig]:
    configs = (getattr(part, "config", None) for part in model.modules())
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


@contextmanager
def quickest_attention(
    model: nn.Module, device: torch.device, dtype: torch.dtype | None, tokens: int
) -> Iterator[None]:
    """On a CPU in bfloat16, plain attention on short rows takes half the time of the fused one, with its backward pass.

    It must enclose both passes. `tokens` is the length of the longest row.
    """
    suits = device.type == "cpu" and dtype == torch.bfloat16 and tokens <= _MOST_TOKENS_FOR_EAGER
    configs = [each for each in attention_configs(model) if each._attn_implementation == "sdpa"] if suits else []
    for config in configs:
        config._attn_implementation_internal = "eager"
    try:
        yield
    finally:
        for config in configs:
            config._attn_implementation_internal = "sdpa"
