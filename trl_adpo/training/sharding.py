"""Whole weights under DeepSpeed ZeRO. Without it, each helper does the plain thing."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def join_cpu_ranks() -> None:
    """DeepSpeed would otherwise look for a GPU backend."""
    import deepspeed

    deepspeed.init_distributed("gloo")


def is_sharded(module: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in module.parameters())


def count_weights(module: nn.Module) -> int:
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in module.parameters())


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Every rank must enter this together."""
    if not is_sharded(module):
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        yield


def master_weights(module: nn.Module) -> dict[str, Tensor]:
    """The trained weights. DeepSpeed keeps the float32 ones in its optimizer; every rank must ask together."""
    weights = {}
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        if hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping"):
            from deepspeed.utils import safe_get_full_fp32_param

            weights[name] = safe_get_full_fp32_param(parameter).cpu()
        else:
            weights[name] = parameter.detach().cpu()
    return weights


@torch.no_grad()
def set_master_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    """The reverse of `master_weights`. Every rank must give the same."""
    for name, weight in weights.items():
        parameter = module.get_parameter(name)
        if not (hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping")):
            parameter.copy_(weight)
            continue
        import deepspeed

        deepspeed.utils.safe_set_full_fp32_param(parameter, weight.to(parameter.device))
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.copy_(weight)


def frozen_copy(module: PreTrainedModel, device: torch.device | str | None = None) -> PreTrainedModel:
    """An unsharded copy without hooks. Call it where the weights are `gathered`."""
    replacements: dict[int, nn.Parameter | nn.Module] = {
        id(parameter): nn.Parameter(parameter.detach().to(device, copy=True), requires_grad=False)
        for parameter in module.parameters()
    }
    shells = {part: object.__new__(type(part)) for part in module.modules()}
    replacements.update({id(part): shell for part, shell in shells.items()})
    # Copied attribute by attribute: deepcopy would follow hooks and DeepSpeed's bookkeeping into the whole engine.
    for part, shell in shells.items():
        nn.Module.__init__(shell)
        for name, value in vars(part).items():
            if name in ("_parameters", "_buffers", "_modules"):
                vars(shell)[name] = copy.deepcopy(dict(value), replacements)
            elif name == "_non_persistent_buffers_set" or not (name in vars(shell) or _is_instrumentation(name)):
                vars(shell)[name] = value
            elif isinstance(value, MethodType) and value.__self__ is part:  # a kernel that the user asked for
                vars(shell)[name] = MethodType(value.__func__, shell)
    return shells[module].eval()


def _is_instrumentation(name: str) -> bool:
    return name in ("forward", "_old_forward", "_compiled_call_impl") or "hook" in name or name.startswith("ds_")
