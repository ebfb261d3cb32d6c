"""The run's own check, and what follows from it."""

import json
import logging
import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

from tests import tiny
from tests.training.helpers import PROMPT, changed, logged, pictures, stock, trainer_for, weights
from trl_adpo import AdPOTrainer, evaluate, export, transplant
from trl_adpo.cli import main
from trl_adpo.errors import TrainingFailedError
from trl_adpo.images import to_picture
from trl_adpo.models import load_vlm
from trl_adpo.training import monitor

CHECKED = {"check_photos": None, "learning_rate": 1e-6}


class Blind(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.model.vision_tower.embeddings.patch_embedding.weight.data.zero_()


@pytest.mark.parametrize("is_held_out", [False, True])
def test_a_run_ends_with_the_model_beside_the_original(saved, tmp_path, capsys, caplog, is_held_out):
    extra = {"eval_dataset": pictures(10) if is_held_out else None}
    trainer = trainer_for(saved("llava"), tmp_path, pictures(12), extra=extra, epsilon=32 / 255, **CHECKED)
    with caplog.at_level(logging.WARNING):
        trainer.train()
    trainer.save_model()
    check, shown = trainer.check, capsys.readouterr().out
    assert (check["clean_photos"], check["attacked_photos"]) == (10 if is_held_out else 12, 4)
    assert (check["metric"], check["original"]["clean"], check["collapse"]) == ("Agreement", 100, None)
    assert check["original"]["attacked"] < 50
    assert logged(trainer, "check/attacked") == [check["trained"]["attacked"]]
    for text in (shown, (tmp_path / "README.md").read_text()):
        assert all(word in text for word in ("original", "trained", "32/255"))
        assert ("training photos" in text) != is_held_out
    assert ("training photos" in caplog.text) != is_held_out


@pytest.mark.parametrize("lora", [None, LoraConfig(r=2, lora_dropout=0.3)], ids=["full", "lora"])
def test_checks_change_no_weight_even_where_training_draws_at_random(saved, tmp_path, monkeypatch, lora):
    def flipped(batch):
        return {
            "image": [image.rotate(90 * random.randrange(2) + 180 * (torch.rand(1) > 0.5)) for image in batch["image"]]
        }

    monkeypatch.setattr(monitor, "_TIME_SHARE", 1e9)
    trainers = []
    for photos in (0, 2):
        settings = {"check_photos": photos, "max_steps": 3, "disable_dropout": False, "extra": {"peft_config": lora}}
        trainers.append(
            trainer_for(saved("llava"), tmp_path / str(photos), pictures(6).with_transform(flipped), **settings)
        )
        trainers[-1].train()
    assert [len(logged(trainer, "check/clean")) for trainer in trainers] == [0, 3]
    assert not changed(*(weights(trainer.model) for trainer in trainers))


def test_checks_on_the_way_are_made_only_when_time_allows(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_TIME_SHARE", 0)
    trainer = trainer_for(saved("llava"), tmp_path, max_steps=3, **CHECKED)
    trainer.train()
    assert [log["step"] for log in trainer.state.log_history if "check/clean" in log] == [3]


@pytest.mark.parametrize(("are_right", "metric"), [(True, "Accuracy"), (False, "Agreement")])
def test_labels_are_used_where_the_original_does_well_on_them(saved, tmp_path, are_right, metric):
    images = tiny.images(10)
    own = load_vlm(saved("llava")).answer([to_picture(image) for image in images], [PROMPT] * 10, 1)
    rows = [{"image": each, "label": text if are_right else "zebra"} for each, text in zip(images, own, strict=True)]
    held_out = Dataset.from_list([row for row in rows if row["label"].isalpha()])
    trainer = trainer_for(
        saved("llava"), tmp_path, extra={"eval_dataset": held_out}, max_completion_length=1, **CHECKED
    )
    trainer.train()
    assert (trainer.check["metric"], trainer.check["original"]["clean"]) == (metric, 100)


def test_the_evaluations_scores_are_those_of_the_evaluate_command(saved, tmp_path):
    (model, processor), (original, _) = stock(saved("llava", tower_seed=1)), stock(saved("llava"))
    extra = {"ref_model": original, "processing_class": processor, "eval_dataset": pictures(10)}
    metrics = trainer_for(model, tmp_path / "out", extra=extra).evaluate()
    models, asked = [saved("llava"), (model, processor)], {"prompt": PROMPT, "max_completion_length": 4}
    results = evaluate(model=models, data=pictures(10), epsilon=0, examples=0, output_dir=tmp_path / "report", **asked)
    assert metrics["eval_clean_score"] == pytest.approx(results["scores"][-1]["score"])
    assert metrics["eval_clean_score"] < 100


def test_a_blind_model_is_never_the_best_checkpoint(saved, tmp_path):
    trainer = trainer_for(saved("llava"), tmp_path, extra={"eval_dataset": pictures(10)})
    sound = trainer.evaluate()
    Blind().on_step_end(None, None, None, trainer.model)
    assert sound["eval_score"] == (sound["eval_clean_score"] + sound["eval_attacked_score"]) / 2 >= 50
    assert trainer.evaluate()["eval_score"] == 0


def test_a_collapsed_run_fails_keeps_its_weights_and_does_not_ship(saved, photos, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        AdPOTrainer,
        "before_first_step",
        lambda self, begin=AdPOTrainer.before_first_step: (begin(self), self.add_callback(Blind)),
    )
    out = tmp_path / "out"
    with pytest.raises(SystemExit, match="1"):
        main(f"train --model {saved('llava')} --dataset_name {photos} --max_steps 1 --output_dir {out}".split())
    shown = capsys.readouterr()
    assert "collapsed" in shown.err.splitlines()[-1]
    assert "hardened" not in shown.out.replace(str(tmp_path), "")
    assert not stock(out)[0].model.vision_tower.embeddings.patch_embedding.weight.any()
    for card in (out / "README.md", out / "tower" / "README.md"):
        assert "collapsed" in card.read_text()
        assert "was hardened" not in card.read_text()
    for source in (out, out / "checkpoint-1"):
        with pytest.raises(ValueError, match="collapsed"):
            transplant(source, saved("llava"), tmp_path / "transplanted")
        with pytest.raises(ValueError, match="collapsed"):
            export(source, tmp_path / "exported")


def test_weights_that_collapse_after_the_last_check_are_not_pushed(saved, tmp_path, monkeypatch):
    trainer = trainer_for(saved("llava"), tmp_path, pictures(8), **CHECKED)
    trainer.train()
    Blind().on_step_end(None, None, None, trainer.model)
    monkeypatch.setattr(trainer, "init_hf_repo", lambda **_: pytest.fail("It went to the Hub."))
    with pytest.raises(TrainingFailedError, match="Nothing is pushed"):
        trainer.push_to_hub()
    assert json.loads((tmp_path / "tower" / "tower.json").read_text())["run"]["check"]["collapse"]


def test_a_model_that_answers_at_random_has_collapsed(saved, tmp_path):
    (model, processor), (original, _) = stock(saved("llava", tower_seed=1)), stock(saved("llava"))
    extra = {"ref_model": original, "processing_class": processor}
    trainer = trainer_for(model, tmp_path, pictures(16), extra=extra, max_steps=1, **CHECKED)
    trainer.train()
    assert "hardly better" in trainer.check["collapse"]
