import subprocess
import sys

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import Trainer

from tests.training.helpers import changed, logged, pictures, trainer_for, weights
from trl_adpo.shipping import HardenedTower

EVERY_TWO = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "per_device_train_batch_size": 2}


@pytest.mark.parametrize(
    ("family", "lora", "rows"),
    [
        ("llava", None, 6),
        ("llava", None, 4),
        ("idefics3", None, 6),
        ("smolvlm", None, 6),
        ("llava", LoraConfig(r=2), 6),
    ],
)
def test_two_steps_and_two_resumed_equal_four(saved, tmp_path, family, lora, rows):
    def build(name):
        return trainer_for(saved(family), tmp_path / name, pictures(rows), extra={"peft_config": lora}, **EVERY_TWO)

    whole = build("whole")
    whole.train()
    resumed = build("resumed")
    resumed.train(tmp_path / "whole" / "checkpoint-2")
    assert not changed(weights(whole.model), weights(resumed.model))
    for name in ("rewards/chosen", "num_tokens"):
        assert logged(resumed, name)[:4] == logged(whole, name)[:4]


def test_a_checkpoint_holds_the_tower_and_no_language_model(saved, tmp_path):
    trainer = trainer_for(saved("llava"), tmp_path, **EVERY_TWO, save_total_limit=1)
    trainer.train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-4"]
    assert {path.name for path in (tmp_path / "checkpoint-4").glob("*.safetensors")} == {
        "tower.safetensors",
        "fingerprint.safetensors",
    }
    tower = HardenedTower.load(tmp_path / "checkpoint-4")
    torch.testing.assert_close(tower.weights, weights(trainer.vlm.tower), atol=0, rtol=0)
    assert (tower.settings["epsilon"], tower.settings["steps"]) == (4 / 255, 4)


def test_a_kill_while_saving_leaves_the_last_checkpoint_usable(saved, tmp_path, monkeypatch):
    def die_at_four(self, folder, save=Trainer._save_rng_state):
        if self.state.global_step == 4:
            raise KeyboardInterrupt
        save(self, folder)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_save_rng_state", die_at_four)
        (killed := trainer_for(saved("llava"), tmp_path, **EVERY_TWO, save_total_limit=1)).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    resumed = trainer_for(saved("llava"), tmp_path, **EVERY_TWO)
    resumed.train(resume_from_checkpoint=True)
    assert not changed(weights(killed.model), weights(resumed.model))


def test_resuming_something_else_is_refused(saved, tmp_path):
    trainer_for(saved("llava"), tmp_path, **EVERY_TWO).train()
    with pytest.raises(ValueError, match="another tower"):
        trainer_for(saved("llava", tower_seed=1), tmp_path).train(True)
    with pytest.raises(ValueError, match="other weights"):
        trainer_for(saved("llava"), tmp_path, extra={"peft_config": LoraConfig()}).train(True)


def test_nothing_is_overwritten(saved, tmp_path):
    trainer = trainer_for(saved("llava"), tmp_path, **EVERY_TWO)
    trainer.train()
    with pytest.raises(FileExistsError, match="earlier run"):
        trainer_for(saved("llava"), tmp_path).train()
    with pytest.raises(ValueError, match="original model"):
        trainer.save_model(saved("llava"))
    with pytest.raises(ValueError, match="original model"):
        trainer_for(saved("llava"), saved("llava"))


def test_the_best_checkpoint_is_kept_and_loaded(saved, tmp_path):
    settings = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 2,
        "load_best_model_at_end": True,
    }
    ruinous = {"learning_rate": 0.3, "warmup_steps": 4}  # the first step has a learning rate of zero
    trainer = trainer_for(
        saved("llava"), tmp_path, extra={"eval_dataset": pictures(8)}, **(EVERY_TWO | settings | ruinous)
    )
    trainer.train()
    scores = logged(trainer, "eval_score")
    assert scores[0] > max(scores[1:])
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")
    trainer.save_model()
    assert HardenedTower.load(tmp_path / "tower").settings["steps"] == 1
    assert not changed(load_file(tmp_path / "checkpoint-1" / "tower.safetensors"), weights(trainer.vlm.tower))


def test_no_token_reaches_the_disk(saved, tmp_path):
    secrets = {"hub_token": "hf_first_secret", "model_init_kwargs": {"token": "hf_second_secret"}}
    trainer = trainer_for(saved("llava"), tmp_path, **EVERY_TWO, **secrets)
    trainer.train()
    trainer.save_model()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"_secret" in path.read_bytes()]
    assert "_secret" not in trainer.args.to_json_string()


def test_the_cards_snippet_runs_without_this_package(saved, tmp_path, photos):
    trainer = trainer_for(saved("llava"), tmp_path / "out")
    trainer.train()
    trainer.save_model()
    (photos / "0.png").rename(photos / "photo.jpg")
    snippet = (tmp_path / "out" / "README.md").read_text().split("```python")[1].split("```")[0]
    check = "\nimport sys; assert 'trl_adpo' not in sys.modules; assert output.shape[1] > inputs['input_ids'].shape[1]"
    subprocess.run([sys.executable, "-c", snippet + check], cwd=photos, check=True)
