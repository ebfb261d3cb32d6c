"""What a program can add without changing the package."""

from dataclasses import replace

import pytest
import torch

from tests.training.helpers import PLAIN_SGD, changed, given_pairs, logged, stock, trainer_for, weights
from tests.training.test_equations import tower_tokens
from trl_adpo import DataCollatorForAdPO
from trl_adpo.attacks.objectives import feature_distance
from trl_adpo.training import METHODS, Method


class Cosine(Method):
    """The attack raises Eq. 1, and training lowers the angle between the attacked tokens and the original's."""

    def prepare(self, rows, attack):
        prompts = self.prompts(rows)
        with self.reference.active():
            targets = self.vlm.view([row.pixels for row in rows], prompts)
        return prompts, targets, attack.run(feature_distance(self.vlm, prompts, targets), rows)

    def loss(self, batch):
        prompts, targets, attacked = batch
        pairs = zip(self.vlm.view(attacked, prompts), targets, strict=True)
        cosine = torch.stack(
            [torch.cosine_similarity(own.tokens, target.tokens).mean() for own, target in pairs]
        ).mean()
        return 1 - cosine, {"cosine": cosine.item()}


def test_a_new_method(saved, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "cosine", Cosine)
    trainer = trainer_for(saved("llava"), tmp_path, given_pairs(), method="cosine", check_photos=2, **PLAIN_SGD)
    trainer.train()
    trainer.save_model()
    model = stock(saved("llava"))
    tokens = [[tower_tokens(*model, row[name]) for name in ("image", "adversarial_image")] for row in given_pairs()]
    expected = torch.stack([torch.cosine_similarity(*pair).mean() for pair in tokens]).mean().item()
    assert logged(trainer, "cosine")[0] == pytest.approx(expected, abs=1e-5)
    assert changed(weights(model[0]), weights(stock(tmp_path)[0]))
    assert "with cosine" in (tmp_path / "README.md").read_text()
    assert 0 < trainer.evaluate(given_pairs().select_columns("image"))["eval_loss"] < 2


class Dogs(DataCollatorForAdPO):
    def pair(self, rows, attack, pair_every):
        return super().pair([replace(row, data=row.data._replace(chosen="a dog")) for row in rows], attack, pair_every)


class NeverCalled(DataCollatorForAdPO):
    def __call__(self, examples):
        return super().__call__(examples[::-1])


def test_a_collator_subclass_is_called_or_refused(saved, tmp_path):
    model, processor = stock(saved("llava"))
    trainer = trainer_for(model, tmp_path, extra={"data_collator": Dogs(model, processor)})
    trainer.train()
    assert [sample["chosen"] for sample in trainer.step_log.samples] == ["a dog"]
    with pytest.raises(ValueError, match="overrides `__call__`"):
        trainer_for(model, tmp_path, extra={"data_collator": NeverCalled(model, processor)})
    with pytest.raises(ValueError, match="makes no pairs"):
        trainer_for(model, tmp_path, extra={"data_collator": Dogs(model, processor)}, method="fare")
