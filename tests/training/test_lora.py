import pytest
import torch
from peft import LoraConfig, PeftModel

from tests.training.helpers import stock, trainer_for, weights
from trl_adpo.files import read_json, write_json
from trl_adpo.shipping.parts import TowerPart

Q_AND_V = ["q_proj", "v_proj"]


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"target_modules": Q_AND_V, "layers_to_transform": [1]}, {"1.q_proj": 2, "1.v_proj": 2}),
        ({"target_modules": ["fc1"], "layers_to_transform": 0, "layers_pattern": "layers"}, {"0.fc1": 2}),
        ({"target_modules": Q_AND_V, "exclude_modules": ["v_proj", "lm_head"]}, {"0.q_proj": 2, "1.q_proj": 2}),
        ({"target_modules": "all-linear", "exclude_modules": r".*(self_attn|layers\.0).*"}, {"1.fc1": 2, "1.fc2": 2}),
        (
            {"target_modules": r".*\.1\..*_proj", "exclude_modules": Q_AND_V, "rank_pattern": {"k_proj": 3}},
            {"1.k_proj": 3, "1.out_proj": 2},
        ),
    ],
    ids=str,
)
def test_a_choice_of_layers_is_followed_and_its_adapter_loads(saved, tmp_path, settings, ranks):
    trainer = trainer_for(saved("llava"), tmp_path, extra={"peft_config": LoraConfig(r=2, **settings)}, max_steps=1)
    trainer.train()
    trainer.save_model()
    loaded = PeftModel.from_pretrained(stock(saved("llava"))[0], tmp_path / "adapter")
    for model in (trainer.model, loaded):
        adapted = {name: len(weight) for name, weight in model.named_parameters() if "lora_A" in name}
        assert all("vision_tower" in name for name in adapted)
        assert {f"{name.split('.')[-6]}.{name.split('.')[-4]}": rank for name, rank in adapted.items()} == ranks
    torch.testing.assert_close(weights(loaded.merge_and_unload()), weights(stock(tmp_path)[0]))


@pytest.mark.parametrize(
    "settings",
    [
        {"layers_to_transform": [0, 2]},  # LLaVA never reads its tower's last layer
        {"layers_pattern": "blocks", "layers_to_transform": [0]},
        {"exclude_modules": ["q_prj"]},
        {"exclude_modules": ["self_attn"]},
        {"exclude_modules": Q_AND_V},
        {"rank_pattern": {"fc1": 4}},
        {"alpha_pattern": {"gate_proj": 4}},
        {"layer_replication": [(0, 2), (1, 2)]},
    ],
    ids=str,
)
def test_a_choice_that_matches_nothing_is_refused_by_name(saved, tmp_path, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        trainer_for(saved("llava"), tmp_path, extra={"peft_config": LoraConfig(target_modules=Q_AND_V, **settings)})


def test_an_adapter_of_version_1_with_layers_that_it_ignored_still_loads(saved, tmp_path):
    trainer = trainer_for(saved("llava"), tmp_path, extra={"peft_config": LoraConfig(r=2)}, max_steps=1)
    trainer.train()
    trainer.save_model()
    path, (model, _) = tmp_path / "adapter" / "adapter_config.json", stock(saved("llava"))
    write_json(path, read_json(path) | {"layers_to_transform": [0], "layers_pattern": "layers"})
    TowerPart(path.parent).apply(model, saved("llava"))
    torch.testing.assert_close(weights(model), weights(stock(tmp_path)[0]))
