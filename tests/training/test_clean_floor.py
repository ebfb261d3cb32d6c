"""The clean floor of a model that writes, judged by the true labels. test_matchers.py has a CLIP's."""

import pytest
from datasets import Dataset

from tests.training.helpers import changed, trainer_for, weights
from trl_adpo.demo.pocket import PROMPT, fit_pocket_model
from trl_adpo.demo.shapes import draw_shapes
from trl_adpo.images import to_picture

RECKLESS = {"prompt": PROMPT, "max_completion_length": 8, "method": "fare", "max_steps": 1, "learning_rate": 5e-4}


@pytest.fixture(scope="module")
def pocket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pocket")
    for part in fit_pocket_model(*draw_shapes(128, 0), steps=100):
        part.save_pretrained(folder)
    return str(folder)


def accuracy(trainer):
    images, names = draw_shapes(48, 2)
    answers = trainer.vlm.answer([to_picture(image) for image in images], [PROMPT] * 48, 8)
    return sum(answer.endswith(name) for answer, name in zip(answers, names, strict=True)) / 48


def test_by_default_a_damaged_model_gets_its_accuracy_back(pocket, tmp_path):
    rows, scores = Dataset.from_dict({"image": draw_shapes(16, 1)[0]}), {}
    for floor in (0, None):
        trainer = trainer_for(pocket, tmp_path / str(floor), rows, clean_floor=floor, **RECKLESS)
        original = accuracy(trainer)
        trainer.train()
        scores[floor] = accuracy(trainer) / original
    assert scores[0] < 0.7 < 0.9 < scores[None]
    assert 0.02 < trainer.history.floor["blend"] < 1


def test_answers_that_the_data_teaches_are_not_blended_away(pocket, tmp_path):
    images, names = draw_shapes(16, 1)
    taught = [f"a photo of a {name.replace('cross', 'square')}" for name in names]
    settings = RECKLESS | {"method": "adpo", "max_steps": 12, "learning_rate": 3e-5, "feature_weight": 0}
    rows = Dataset.from_dict({"image": images, "chosen": taught})
    trainer = trainer_for(pocket, tmp_path, rows, clean_floor=None, epsilon=1 / 255, attack_steps=1, **settings)
    trainer.train()
    assert trainer.history.floor["blend"] == 1
    assert trainer.history.floor["clean_kept"] > 1.1


def test_a_model_that_does_not_look_is_left_as_trained(saved, tmp_path, caplog):
    trainers = [trainer_for(saved("llava"), tmp_path / str(floor), clean_floor=floor) for floor in (0, None)]
    for trainer in trainers:
        trainer.model.model.multi_modal_projector.linear_2.weight.data.mul_(1e-4)
        trainer.train()
    assert not changed(*(weights(trainer.model) for trainer in trainers))
    assert ("`clean_floor` is not applied" in caplog.text, trainers[1].history.floor) == (True, {})
