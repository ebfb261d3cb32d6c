"""The settings of `DPOConfig` that cannot work with pairs of images that are made at each step."""

ONLINE = "the pairs are made anew at each step"
_UNCUT = "prompts are never cut or packed; `max_completion_length` limits the answers"
_REFERENCE = "the reference stays the original tower"
_NO_LABELS = "evaluation scores answers, not logits and labels"

REFUSED = {
    "max_length": _UNCUT,
    "truncation_mode": _UNCUT,
    "padding_free": _UNCUT,
    "pad_to_multiple_of": _UNCUT,
    "pad_token": "the processor's own pad token is used",
    "precompute_ref_log_probs": ONLINE,
    "precompute_ref_batch_size": ONLINE,
    "dataset_num_proc": f"{ONLINE}; use `dataloader_num_workers`",
    "include_num_input_tokens_seen": f"{ONLINE}; `num_tokens` is logged instead",
    "sync_ref_model": _REFERENCE,
    "ref_model_mixup_alpha": _REFERENCE,
    "ref_model_sync_steps": _REFERENCE,
    "router_aux_loss_coef": "the language model's router is frozen",
    "neftune_noise_alpha": "noise on the embeddings would reach the reference too",
    "label_smoothing_factor": "there are no labels; see `label_smoothing`",
    "label_names": _NO_LABELS,
    "include_for_metrics": _NO_LABELS,
    "batch_eval_metrics": _NO_LABELS,
    "bf16_full_eval": "it would round the trained weights",
    "fp16_full_eval": "it would round the trained weights",
    "use_liger_kernel": "it replaces the model's forward pass",
    "activation_offloading": "it expects one backward pass a step, and the attack makes several",
    "fsdp": "the attack needs whole weights; use DeepSpeed ZeRO-3 to shard them",
    "parallelism_config": "only data parallelism and DeepSpeed ZeRO are supported",
}
