"""What a run says of itself is true, after a resume too."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from tests.training.helpers import changed, config, logged, pictures, trainer_for, weights
from trl_adpo import AdPOConfig, AdPOTrainer, evaluate
from trl_adpo.cli import main
from trl_adpo.files import read_json, write_json

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "per_device_train_batch_size": 2}
UNUSUAL = {"epsilon": 2 / 255, "seed": 7, "gradient_accumulation_steps": 2, "lr_scheduler_type": "cosine"}


def settings_of(folder):
    return read_json(folder / "tower" / "tower.json")["settings"]


@pytest.fixture(scope="module")
def run(saved, tmp_path_factory):
    settings = SAVING | UNUSUAL | {"feature_source": "tokens"}  # as in the first release
    trainer = trainer_for(saved("llava"), tmp_path_factory.mktemp("run"), pictures(6), **settings)
    trainer.train()
    trainer.save_model()
    return Path(trainer.args.output_dir), weights(trainer.model)


def bare(saved, folder, peft_config=None, **settings):
    args = AdPOConfig(str(folder), check_photos=0, disable_tqdm=True, **settings)
    return AdPOTrainer(saved("llava"), args=args, train_dataset=pictures(6), peft_config=peft_config)


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize(
    "recipe",
    [
        {"method": "fare", "attack_steps": 1, "bf16": True},
        {"loss_type": "ipo", "beta": 0.3, "bf16": False, "data_seed": 1},
    ],
    ids=["fare", "ipo"],
)
def test_a_resume_takes_its_recipe_from_the_checkpoint(saved, tmp_path, monkeypatch, in_config, recipe):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})  # precision follows the machine
    whole = trainer_for(saved("llava"), tmp_path / "whole", pictures(6), **SAVING, **UNUSUAL, **recipe)
    whole.train()
    checkpoint = str(tmp_path / "whole" / "checkpoint-2")
    resumed = bare(saved, tmp_path / "resumed", resume_from_checkpoint=checkpoint if in_config else None)
    resumed.train(None if in_config else checkpoint)
    assert not changed(weights(whole.model), weights(resumed.model))
    for trainer in (whole, resumed):
        trainer.save_model()
    assert settings_of(tmp_path / "whole") == settings_of(tmp_path / "resumed")


@pytest.mark.parametrize(
    "conflict",
    [
        {"method": "fare"},
        {"epsilon": 16 / 255},
        {"epsilon": 4 / 255},
        {"learning_rate": 1e-4},
        {"per_device_train_batch_size": 3},
    ],
    ids=str,
)
def test_a_conflicting_recipe_is_refused(saved, run, tmp_path, conflict):
    with pytest.raises(ValueError, match=next(iter(conflict))):
        bare(saved, tmp_path, **conflict).train(run[0] / "checkpoint-2")


def test_the_command_refuses_a_default_that_was_typed_out(saved, run, photos, capsys):
    line = f"train --model {saved('llava')} --dataset_name {photos} --output_dir {run[0]} --resume_from_checkpoint true"
    with pytest.raises(SystemExit, match="2"):
        main(f"{line} --epsilon 4/255".split())
    assert "epsilon" in capsys.readouterr().err


def test_the_batch_may_be_divided_anew(saved, run, tmp_path):
    resumed = bare(saved, tmp_path, per_device_train_batch_size=1)
    resumed.train(run[0] / "checkpoint-2")
    assert (resumed.args.gradient_accumulation_steps, resumed.state.global_step) == (4, 4)


@pytest.mark.parametrize("max_steps", [None, 3, 5])
def test_resuming_a_finished_run_takes_no_step(saved, tmp_path, max_steps):
    first = trainer_for(
        saved("llava"), tmp_path, pictures(6), **SAVING | {"max_steps": 5, "lr_scheduler_type": "constant"}
    )
    first.train()
    resumed = bare(saved, tmp_path, resume_from_checkpoint=True, max_steps=max_steps or -1)
    resumed.train()
    resumed.save_model()
    assert not changed(weights(first.model), weights(resumed.model))
    assert settings_of(tmp_path)["steps"] == 5


def test_a_checkpoint_of_version_1_resumes_under_its_own_recipe(saved, run, tmp_path):
    """The stored settings are those that the first release wrote for this run."""
    checkpoint = shutil.copytree(run[0] / "checkpoint-2", tmp_path / "checkpoint-2")
    record = read_json(checkpoint / "tower.json")
    del record["run"]
    write_json(checkpoint / "tower.json", record | {"settings": read_json(Path(__file__).with_name("settings_1.json"))})
    resumed = bare(saved, tmp_path)
    resumed.train(True)
    resumed.save_model()
    assert not changed(run[1], weights(resumed.model))
    assert (resumed.args.max_attack_steps, resumed.args.filter_levels, resumed.args.clean_floor) == (1, 0, 0)


def test_lora_comes_from_the_checkpoint_or_must_match_it(saved, tmp_path):
    lora = LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj"], layers_to_transform=[1])
    whole = trainer_for(saved("llava"), tmp_path / "whole", pictures(6), extra={"peft_config": lora}, **SAVING)
    whole.train()
    checkpoint = tmp_path / "whole" / "checkpoint-2"
    resumed = bare(saved, tmp_path / "resumed", resume_from_checkpoint=str(checkpoint))
    resumed.train()
    assert not changed(weights(whole.model), weights(resumed.model))
    lora.lora_alpha = 64
    with pytest.raises(ValueError, match="lora_alpha"):
        bare(saved, tmp_path / "other", lora).train(checkpoint)


def test_a_reused_config_keeps_nothing_of_the_last_tower(saved, tmp_path, monkeypatch):
    args, rates = config(tmp_path, learning_rate=None), []
    for size in (22 * 10**6, 10**9):
        monkeypatch.setattr("trl_adpo.training.preparation.count_weights", lambda _, size=size: size)
        rates.append(AdPOTrainer(saved("llava"), args=args, train_dataset=pictures()).args.learning_rate)
    assert (rates, args.learning_rate) == ([4.5e-5, 1e-5], None)


def test_a_run_of_one_step_trains(saved, tmp_path):
    trainer = bare(saved, tmp_path, max_steps=1, max_completion_length=2, logging_steps=1)
    before = weights(trainer.model)
    trainer.train()
    assert changed(before, weights(trainer.model))
    assert logged(trainer, "learning_rate") == [trainer.args.learning_rate]


def test_a_users_own_optimizer_is_recorded_as_such(saved, tmp_path):
    trainer = trainer_for(saved("llava"), tmp_path, max_steps=1)
    own = torch.optim.SGD(trainer.vlm.tower.parameters(), 0.1)
    trainer = trainer_for(trainer.model, tmp_path, max_steps=1, extra={"optimizers": (own, None)})
    trainer.train()
    trainer.save_model()
    assert settings_of(tmp_path)["optimizer"] == "SGD"
    assert "learning_rate" not in settings_of(tmp_path)


@pytest.mark.parametrize("lora", [None, LoraConfig(r=2)], ids=["full", "lora"])
def test_a_card_takes_only_results_of_its_own_weights(saved, photos, tmp_path, lora):
    trainer = trainer_for(saved("llava"), tmp_path / "mine", extra={"peft_config": lora})
    trainer.train()
    trainer.save_model()
    (photos / "bad.png").write_text("not a picture")
    measure = {"data": photos, "epsilon": "4/255", "steps": 1, "max_completion_length": 2, "examples": 0}
    evaluate(model=saved("llava"), output_dir=tmp_path / "other", **measure)
    with pytest.raises(ValueError, match="no results of these weights"):
        trainer.create_model_card(results=tmp_path / "other")

    models = [saved("llava"), tmp_path / "mine", saved("llava", tower_seed=1)]
    results = evaluate(model=models, output_dir=tmp_path / "all", **measure)
    results["flags"] = [{"model": each["label"], "message": f"about {each['label']}"} for each in results["models"]]
    (tmp_path / "all" / "results.json").write_text(json.dumps(results))
    trainer.create_model_card(results=tmp_path / "all")
    card = (tmp_path / "mine" / "README.md").read_text()
    rows = [line for line in card.splitlines() if " to " in line and line.startswith("|")]
    assert rows
    assert all(row.startswith("| mine |") and row.endswith("| 6 | 1 |") for row in rows)
    assert (card.count("**Warning:**"), "about mine" in card) == (1, True)
