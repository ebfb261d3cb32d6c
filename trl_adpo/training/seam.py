"""Every use of TRL's private names. They change between releases, so the version is bounded and this file tested."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from trl import DPOTrainer
from trl.models.utils import _ForwardRedirection, add_hooks, remove_hooks

from ..models import Scores
from .sharding import gathered, is_sharded


class DPOSeam(DPOTrainer):
    _reference_tower: Any = None

    def __init__(self, model: Any, args: Any, **kwargs: Any) -> None:
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        loading, args.model_init_kwargs = args.model_init_kwargs, None  # used already; TRL would warn that they are not
        with _left_as_it_is(base):
            # Any `ref_model` stops TRL from loading a second model. The property below hides it from the rest.
            super().__init__(model=model, ref_model=nn.Module(), args=args, **kwargs)
        args.model_init_kwargs = loading
        self.aux_loss_enabled = False

    @property
    def ref_model(self) -> nn.Module | None:
        """The frozen tower, or `None` with LoRA. It is never sharded: each rank attacks and generates on its own."""
        return self._reference_tower

    @ref_model.setter
    def ref_model(self, _: nn.Module | None) -> None:
        pass

    def trl_loss(
        self, policy: Scores, reference_log_probs: Tensor, loss_types: list[str], loss_weights: list[float]
    ) -> tuple[Tensor, dict[str, float]]:
        """TRL's own loss and metrics, for scores that are already computed: chosen rows, then rejected rows."""
        with torch.no_grad():
            log_probs = policy.logits.log_softmax(-1)
            outputs = SimpleNamespace(
                log_probs=policy.log_probs,
                entropy=torch.special.entr(log_probs.exp()).sum(-1),
                mean_logits=policy.logits.mean(-1),
                is_top1=policy.logits.argmax(-1) == policy.ids,
                log_sum_sq_probs=(2 * log_probs).logsumexp(-1) if self.use_weighting else None,
            )
        local = copy.copy(self)
        local.loss_types, local.loss_weights = loss_types, loss_weights
        local._reference_tower = lambda **_: SimpleNamespace(log_probs=reference_log_probs)
        local.model = _NoModel().eval()
        # Ranks can hold different numbers of rows, so metrics are merged later, by the trainer.
        local.accelerator = SimpleNamespace(device=policy.ids.device, gather=_same, gather_for_metrics=_same)
        local._metrics = {"eval": defaultdict(list)}
        # TRL shifts its inputs by one: the added column stands for the prompt.
        ids, mask = (nn.functional.pad(tensor, (1, 0)) for tensor in (policy.ids, policy.mask))
        loss = DPOTrainer._compute_loss(local, lambda **_: outputs, {"input_ids": ids, "completion_mask": mask}, False)
        metrics = {name: values[0] for name, values in local._metrics["eval"].items() if name != "num_tokens"}
        return torch.as_tensor(loss, device=ids.device), metrics

    def record_metrics(self, metrics: dict[str, float]) -> None:
        """TRL averages these until its next training log."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    def through_wrapper(self, wrapper: nn.Module, function: Callable[[], Any]) -> Any:
        """Run `function` as the wrapped model's forward pass, which DDP and DeepSpeed need in order to sync."""
        if wrapper is self.model:
            return function()
        # DDP cannot scatter an empty list of arguments.
        return _ForwardRedirection()(wrapper, self.model, lambda _: function(), None)

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        """Under ZeRO-3, gather the weights and pause its hooks, so that ranks may do different amounts of work."""
        if not is_sharded(self.model):
            yield
            return
        with gathered(self.model):
            remove_hooks(self.model_wrapped)
            # TRL leaves the outermost hook, which talks to the other ranks at the start of each forward pass.
            outermost = self.model._forward_pre_hooks.copy()
            self.model._forward_pre_hooks.clear()
            try:
                yield
            finally:
                self.model._forward_pre_hooks.update(outermost)
                add_hooks(self.model_wrapped)


class _NoModel(nn.Module):
    """Keeps TRL from toggling the real model's checkpointing, which leaks a hook each time."""

    is_activation_checkpointing = False
    activation_checkpointing_enable = activation_checkpointing_disable = None


def _same(value: Tensor) -> Tensor:
    return value


@contextmanager
def _left_as_it_is(model: Any) -> Iterator[None]:
    """Undo, or head off, what building a DPOTrainer does to a model."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before = {name: vars(model).get(name) for name in ("forward", "_hf_peft_config_loaded")}
    model.requires_grad_(False)  # with a quantised model, TRL would cast the trained weights to bfloat16
    model._hf_peft_config_loaded = True  # Trainer refuses a quantised model without an adapter
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
        for name, value in before.items():  # TRL's fused head is not used, and would break `deepcopy`
            vars(model).pop(name, None)
            if value is not None:
                setattr(model, name, value)
