from pathlib import Path

import pytest
from trl import TrlParser

from trl_adpo import AdPOConfig

CONFIGS = Path(__file__).parents[2] / "examples" / "configs"


@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 512},
        {"padding_free": True},
        {"precompute_ref_log_probs": True},
        {"sync_ref_model": True},
        {"pad_to_multiple_of": 8},
        {"use_liger_kernel": True},
        {"fsdp": True},
        {"neftune_noise_alpha": 5},
        {"label_smoothing": 0.1},
        {"ld_alpha": 0.5, "loss_type": "kto"},
        {"ld_alpha": 0.0, "loss_type": "simpo"},
        {"loss_type": "orpo"},
        {"chosen_from": "me"},
        {"attack_steps": 0},
        {"lm_weight": -1},
        {"epsilon": 0.001},
        {"epsilon": float("nan")},
        {"attack_step_size": 1},
    ],
    ids=str,
)
def test_an_option_that_cannot_work_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        AdPOConfig("unused", **settings)


def test_epsilon_in_levels_gets_a_hint():
    with pytest.raises(ValueError, match="Did you mean 4/255"):
        AdPOConfig("unused", epsilon=4)


def test_fsdp_from_the_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ValueError, match="fsdp"):
        AdPOConfig("unused")


def test_the_paper_config_is_the_published_recipe():
    (args,) = TrlParser(AdPOConfig).parse_args_and_config(["--config", str(CONFIGS / "paper.yaml"), "--seed", "1"])
    assert (args.epsilon, args.attack_steps, args.attack_step_size) == (2 / 255, 10, 1 / 255)
    assert (args.beta, args.lm_weight, args.loss_type, args.chosen_from) == (0.1, 1, ["sigmoid"], "policy")
    assert not (args.feature_weight or args.mask_ties or args.lm_token_weighting or args.epsilon_warmup_steps)
