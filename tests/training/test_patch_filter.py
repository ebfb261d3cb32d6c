"""The patch filter, on pictures whose faint and strong patterns are known."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image

from tests import tiny
from tests.training.helpers import changed, pictures, trainer_for, weights
from trl_adpo.images import to_picture
from trl_adpo.training.patch_filter import passband

UNTRAINED = {"learning_rate": 0.0, "max_steps": 1, "attack_steps": 1}


def test_each_pattern_passes_by_its_strength():
    patterns = torch.linalg.qr(torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).double()).Q
    strengths = torch.tensor([1000, 20, 10, 5]).double()
    passed = passband(patterns * strengths**2 @ patterns.T, cutoff=10) @ patterns
    torch.testing.assert_close(passed, patterns * torch.tensor([1, 16 / 17, 1 / 2, 1 / 17]).double())


def test_the_cutoff_is_in_levels_of_a_pattern_of_unit_length(saved, tmp_path):
    stripes = np.resize([1, -1], 32)[None, :, None] * np.ones((32, 1, 3))
    images = [Image.fromarray(np.uint8(level + sign * stripes)) for level in range(40, 220, 6) for sign in (2, -2)]
    rows, strength = Dataset.from_dict({"image": images}), 2 * (3 * 8 * 8) ** 0.5
    trainer = trainer_for(saved("smolvlm"), tmp_path, rows, filter_levels=strength, **UNTRAINED)
    trainer.vlm.processor.image_processor.do_resize = False  # it would blur the stripes
    layer, pattern = trainer.vlm.tower.embeddings.patch_embedding, torch.tensor(stripes[:8, :8]).permute(2, 0, 1)
    before = layer.weight.detach().double().clone()
    trainer.train()
    for each, share in ((torch.ones_like(pattern), 1), (pattern, 0.5), (pattern.transpose(1, 2), 0)):
        read = [(weight * each).sum((1, 2, 3)) for weight in (layer.weight.detach(), share * before)]
        torch.testing.assert_close(*read, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("family", tiny.TRAINABLE)
def test_every_family_keeps_its_photos_and_loses_noise(saved, tmp_path, family):
    trainer = trainer_for(saved(family), tmp_path, pictures(160), filter_levels=None, **UNTRAINED)
    photo = to_picture(tiny.images(2, seed=1)[1])
    noisy = (photo + torch.randint(-8, 9, photo.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 255)

    def features():
        with torch.no_grad():
            return [each.tokens for each in trainer.vlm.view([photo, noisy.byte()], ["what ?"] * 2)]

    start, before = weights(trainer.model), features()
    trainer.train()
    after = features()
    assert (trainer.args.filter_levels, len(changed(start, weights(trainer.model)))) == (8, 1)
    assert torch.dist(*after) < 0.9 * torch.dist(*before)
    assert torch.dist(after[0], before[0]) < 0.1 * before[0].norm()


def test_it_acts_once_in_a_run_of_several_epochs_or_a_resumed_one(saved, tmp_path):
    def trained(name, steps, checkpoint=None):
        settings = {"max_steps": steps, "per_device_train_batch_size": 64, "save_strategy": "steps", "save_steps": 1}
        settings |= {"method": "fare", "filter_levels": 8}
        trainer = trainer_for(saved("llava"), tmp_path / name, pictures(64), **UNTRAINED | settings)
        trainer.train(checkpoint)
        return weights(trainer.model)

    once = trained("once", 1)
    assert not changed(once, trained("epochs", 2))
    assert not changed(once, trained("resumed", 2, tmp_path / "once" / "checkpoint-1"))


def test_too_few_photos_leave_the_tower_alone_and_the_record_says_so(saved, tmp_path, caplog):
    trainer = trainer_for(saved("llava"), tmp_path, filter_levels=None, **UNTRAINED)
    before = weights(trainer.model)
    trainer.train()
    assert not changed(before, weights(trainer.model))
    assert ("too few photos" in caplog.text, trainer.publisher.record().settings["filter_levels"]) == (True, 0)


def test_a_given_cutoff_with_too_few_photos_is_refused_before_the_first_check(saved, tmp_path, caplog):
    with pytest.raises(ValueError, match="`filter_levels` needs 768 patches, and the photos give 64"):
        trainer_for(saved("llava"), tmp_path, filter_levels=8, check_photos=2).train()
    assert "checks itself" not in caplog.text


def test_lora_goes_without_it_and_refuses_it(saved, tmp_path):
    extra = {"peft_config": LoraConfig(r=2)}
    assert not trainer_for(saved("llava"), tmp_path, extra=extra, filter_levels=None).args.filter_levels
    with pytest.raises(ValueError, match="filter_levels"):
        trainer_for(saved("llava"), tmp_path, extra=extra, filter_levels=8)
