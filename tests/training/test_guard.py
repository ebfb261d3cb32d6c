import pytest
import torch

from tests.training.helpers import changed, config, logged, pictures, trainer_for, weights
from trl_adpo import AdPOConfig
from trl_adpo.training import METHODS, guard
from trl_adpo.training.attack import Rises
from trl_adpo.training.methods.fare import Fare


@pytest.mark.parametrize(
    ("shares", "steps"),
    [
        ([0.9, 0.7, 0.45, 0.4], 1),  # the training attack finds much of what there is
        ([0.2, 0.22, 0.18], 1),  # an undefended model yields more to any longer attack
        ([0.6, 0.2, 0.7], 2),
        ([0.02], 2),
        ([0.6, 0.1, 0.1, 0.1, 0.1], 8),
        ([0.6, float("nan")], 1),
    ],
)
def test_when_the_attack_is_lengthened(tmp_path, shares, steps):
    args, watcher = config(tmp_path, attack_steps=1), guard.AttackGuard()
    for step, share in enumerate(shares):
        watcher.observe([Rises(share, 1, 24)])
        watcher.decide(args, step)
    assert watcher.steps(args) == steps


def test_one_unlucky_batch_does_not_lengthen_it(tmp_path):
    args, watcher = config(tmp_path, attack_steps=1), guard.AttackGuard(best_share=0.8)
    for step, share in enumerate([0.2, 0.6], start=10):
        assert watcher.longer_steps(args, step, 1000)
        watcher.observe([Rises(share, 1, 8)])
        watcher.decide(args, step)
    assert (watcher.steps(args), watcher.longer_steps(args, 129, 1000)) == (1, None)
    assert watcher.longer_steps(args, 130, 1000)


def test_a_low_share_is_acted_on_at_once_in_a_model_that_was_hardened_before(saved, tmp_path):
    first = trainer_for(saved("llava"), tmp_path / "first", attack_steps=1, max_steps=1)
    first.train()
    first.history.guard.best_share = 0.45
    first.save_model()
    for model, steps in ((saved("llava"), 1), (str(tmp_path / "first"), 2)):
        trainer = trainer_for(model, tmp_path / "second", attack_steps=1)
        trainer.history.guard.observe([Rises(0.15, 1, 24)])
        trainer.history.guard.decide(trainer.args, 10)
        assert trainer.history.guard.steps(trainer.args) == steps


class Fooled(Fare):
    """From the fourth step on, a first step of the attack loses ground, as it does on a model that has overfitted."""

    def prepare(self, rows, attack):
        clean = [row.pixels.float() for row in rows]

        def objective(pixels, places):
            shifts = torch.stack([(each - clean[at]).mean() for each, at in zip(pixels, places, strict=True)])
            return -(shifts - 2).square() if attack.training_step >= 3 else shifts

        return (
            super()
            .prepare(rows, attack.__class__(**vars(attack) | {"rises": []}))
            ._replace(pixels=attack.run(objective, rows))
        )


def test_a_lengthened_attack_survives_a_resume(saved, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "fooled", Fooled)
    for name, value in {"_FIRST": 1, "_EVERY": 1, "_IMAGES_TO_ACT_ON": 12}.items():
        monkeypatch.setattr(guard, name, value)
    settings = {"method": "fooled", "attack_steps": 1, "max_steps": 7, "save_strategy": "steps", "save_steps": 1}
    whole = trainer_for(saved("llava"), tmp_path / "whole", pictures(8), **settings)
    whole.train()
    assert logged(whole, "attack/steps") == [1, 1, 1, 1, 1, 1, 2]
    for step in (4, 6):  # in the middle of a comparison, and after it
        resumed = trainer_for(saved("llava"), tmp_path / str(step), pictures(8), **settings)
        resumed.train(tmp_path / "whole" / f"checkpoint-{step}")
        assert logged(resumed, "attack/steps") == logged(whole, "attack/steps")
        assert not changed(weights(whole.model), weights(resumed.model))
    whole.save_model()
    assert "doubled at step 6" in (tmp_path / "whole" / "README.md").read_text()


def test_comparing_changes_no_weight(saved, tmp_path, monkeypatch):
    for name, value in {"_FIRST": 0, "_EVERY": 1, "_LOW_SHARE": -9, "_LOWEST_SHARE": -9}.items():
        monkeypatch.setattr(guard, name, value)
    trainers = [trainer_for(saved("llava"), tmp_path, max_attack_steps=most) for most in (1, 8)]
    for trainer in trainers:
        trainer.train()
    assert [len(logged(trainer, "attack/share")) for trainer in trainers] == [0, 1]
    assert not changed(*(weights(trainer.model) for trainer in trainers))


def test_each_method_has_its_own_attack_default():
    steps = [
        AdPOConfig("unused", **each).attack_steps
        for each in ({}, {"method": "fare"}, {"method": "fare", "attack_steps": 1})
    ]
    assert steps == [1, 2, 1]
    assert AdPOConfig("unused", method="tecoa", text_encoder="clip").attack_steps == 2
