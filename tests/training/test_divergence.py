import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.training.helpers import changed, trainer_for, weights
from trl_adpo import export, transplant
from trl_adpo.cli import main
from trl_adpo.errors import TrainingFailedError


def spoil(trainer, steps, how):
    def loss(batch, sound=trainer.method.loss):
        value, metrics = sound(batch)
        return how(value) if trainer.state.global_step in steps else value, metrics

    trainer.method.loss = loss
    return trainer


@pytest.mark.parametrize("max_grad_norm", [0, 1])
@pytest.mark.parametrize(
    "how", [lambda loss: loss + torch.inf, lambda loss: (loss - loss.detach()).sqrt()], ids=["loss", "gradient"]
)
def test_a_step_that_is_not_finite_changes_nothing(saved, tmp_path, how, max_grad_norm):
    settings = {"lr_scheduler_type": "constant", "weight_decay": 0.1, "max_grad_norm": max_grad_norm}
    sound = trainer_for(saved("llava"), tmp_path / "sound", max_steps=2, **settings)
    spoilt = spoil(trainer_for(saved("llava"), tmp_path / "spoilt", max_steps=3, **settings), {2}, how)
    for trainer in (sound, spoilt):
        trainer.train()
    assert not changed(weights(sound.model), weights(spoilt.model))
    assert {state["step"].item() for state in spoilt.optimizer.state.values()} == {2}
    spoilt.save_model()
    assert "1 of the steps were not finite" in (tmp_path / "spoilt" / "README.md").read_text()


@pytest.mark.parametrize(("max_steps", "taken"), [(3, 3), (100, 5)])
def test_a_run_that_keeps_making_them_stops_with_the_cause(saved, tmp_path, max_steps, taken):
    trainer = spoil(
        trainer_for(saved("llava"), tmp_path, max_steps=max_steps), range(1, 100), lambda loss: loss * torch.nan
    )
    with pytest.raises(TrainingFailedError, match=r"not finite.*learning_rate"):
        trainer.train()
    assert trainer.state.global_step == taken
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


@pytest.mark.parametrize("rate", ["1e12", "1e38"])
def test_the_command_fails_and_saves_nothing_broken(saved, photos, tmp_path, capsys, rate):
    line = f"train --model {saved('llava')} --dataset_name {photos} --learning_rate {rate} --weight_decay 100"
    with pytest.raises(SystemExit, match="1"):
        main(f"{line} --max_steps 8 --save_steps 1 --max_completion_length 2 --output_dir {tmp_path}/out".split())
    shown = capsys.readouterr()
    assert "diverged" in shown.err.splitlines()[-1]
    assert "Saved" not in shown.out
    stored = list(map(load_file, (tmp_path / "out").rglob("*.safetensors")))
    assert stored
    assert all(weight.isfinite().all() for file in stored for weight in file.values())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e6])
def test_transplant_and_export_refuse_weights_that_are_not_finite(saved, tmp_path, value):
    trainer = trainer_for(saved("llava"), tmp_path / "out", max_steps=1)
    trainer.train()
    trainer.save_model()
    tower = load_file(path := tmp_path / "out" / "tower" / "tower.safetensors")
    tower["pre_layrnorm.bias"][0] = value
    save_file(tower, path)
    with pytest.raises(ValueError, match="not finite"):  # the last value is too large for the target's float16
        transplant(tmp_path / "out", saved("llava", dtype=torch.float16), tmp_path / "shipped")
    if value != 1e6:
        with pytest.raises(ValueError, match="not finite"):
            export(tmp_path / "out", tmp_path / "shipped")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
