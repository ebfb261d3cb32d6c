"""CLIP and SigLIP on their own, against stock transformers."""

import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, AutoProcessor, CLIPVisionModel, SiglipVisionModel

from tests import tiny
from tests.training.helpers import PLAIN_SGD, changed, config, given_pairs, logged, pictures, weights
from trl_adpo import AdPOTrainer, export, transplant
from trl_adpo.cli import main
from trl_adpo.shipping.artefact import HardenedTower
from trl_adpo.training.everyday_things import EVERYDAY_THINGS

NAMES = ["cat", "dog", "bird", "grass", "red", "blue"]
KINDS = pytest.mark.parametrize("kind", ["clip", "siglip"])


def trainer_for(model, output_dir, dataset=None, *, extra=None, **settings):
    own = {"prompt": None, "max_completion_length": 32, "texts": NAMES}
    args = config(output_dir, **(own | settings))
    return AdPOTrainer(model, args=args, train_dataset=dataset or pictures(), **(extra or {}))


def outputs(model, folder, images, names=NAMES):
    texts = [f"a photo of a {name}." for name in names]
    settings = {"padding": "max_length", "max_length": 12, "return_tensors": "pt"}
    inputs = AutoProcessor.from_pretrained(folder)(images=list(images), text=texts, **settings)
    return model(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])


def attacked_rows():
    return given_pairs().remove_columns(["chosen", "rejected"])


def assert_one_step_of(loss, model, trainer):
    loss.backward()
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(loss.item(), rel=1e-3)
    for name, weight in model.named_parameters():
        expected = weight - 2e-3 * weight.grad if name.startswith("vision_model") else weight
        torch.testing.assert_close(trainer.model.get_parameter(name), expected, atol=2e-6, rtol=0)


@KINDS
def test_adpo_follows_its_equations_with_the_choice_as_the_answer(saved, tmp_path, kind):
    folder, rows = saved(kind), attacked_rows()
    model, original = AutoModel.from_pretrained(folder), AutoModel.from_pretrained(folder).requires_grad_(False)
    own, before = ([outputs(each, folder, rows[name]) for name in rows.column_names] for each in (model, original))
    chosen, rejected = before[0].logits_per_image.argmax(1), own[1].logits_per_image.argmax(1)

    def log_prob(output, choices):
        return output.logits_per_image.log_softmax(1)[range(4), choices]

    def distance(output):
        tokens, target = (each.vision_model_output.last_hidden_state.flatten(1) for each in (output, before[0]))
        turn = (output.image_embeds - before[0].image_embeds).square().sum(1)
        return (tokens - target).square().sum(1) / target.square().sum(1) + turn

    gains = [log_prob(own[at], each) - log_prob(before[at], each) for at, each in enumerate((chosen, rejected))]
    preference = -torch.nn.functional.logsigmoid(0.1 * (gains[0] - gains[1]))
    loss = (preference - log_prob(own[1], chosen) + 20 * (distance(own[0]) + distance(own[1]))).mean()
    settings = {"pair_every": 1, "mask_ties": False, "max_steps": 1, **PLAIN_SGD}
    assert_one_step_of(loss, model, trainer_for(folder, tmp_path, rows, **settings))


def test_fare_holds_the_embedding_as_published(saved, tmp_path):
    folder, rows = saved("clip"), attacked_rows()
    model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    clean, attacked = (
        model.get_image_features(**processor(images=list(rows[name]), return_tensors="pt")).pooler_output
        for name in rows.column_names
    )
    loss = (attacked - clean.detach()).square().sum(1).mean()
    assert_one_step_of(loss, model, trainer_for(folder, tmp_path, rows, method="fare", max_steps=1, **PLAIN_SGD))


@KINDS
def test_tecoa_uses_the_models_own_text_encoder(saved, tmp_path, kind):
    folder, labels = saved(kind), ["dog", "cat", "red", "dog"]
    rows, model = attacked_rows().add_column("label", labels), AutoModel.from_pretrained(folder)
    logits = outputs(model, folder, rows["adversarial_image"]).logits_per_image
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([NAMES.index(label) for label in labels]))
    assert_one_step_of(loss, model, trainer_for(folder, tmp_path, rows, method="tecoa", max_steps=1, **PLAIN_SGD))


@KINDS
def test_photos_alone_give_a_model_that_ships(saved, photos, tmp_path, kind, caplog):
    out = tmp_path / "out"
    flags = f"--dataset_name {photos} --eval_dataset_name {photos} --max_steps 2 --bf16 true --output_dir {out}"
    main(f"train --model {saved(kind)} {flags}".split())
    assert f"{len(EVERYDAY_THINGS)} everyday things" in caplog.text
    record = HardenedTower.load(out / "tower")
    assert [record.settings[name] for name in ("epsilon", "crop_side", "clean_floor")] == [1 / 255, 0.7, 0.95]
    assert record.run["check"]["metric"] == "Agreement"
    before, after = (weights(AutoModel.from_pretrained(folder)) for folder in (saved(kind), out))
    assert {name.split(".")[0] for name in changed(before, after)} == {"vision_model"}
    assert not (out / "generation_config.json").exists()

    tower = {"clip": CLIPVisionModel, "siglip": SiglipVisionModel}[kind].from_pretrained(export(out, tmp_path / "x"))
    assert not changed(record.weights, weights(tower))
    assert not changed(after, weights(AutoModel.from_pretrained(transplant(out, saved(kind), tmp_path / "copy"))))
    card = (out / "README.md").read_text()
    assert "zero-shot-image-classification" in card
    exec(card.split("```python")[1].split("```")[0].replace('"photo.jpg"', repr(str(photos / "0.png"))), {})


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("label", ["dog", "cat, kitten", "dog", "red_bird"], ["a cat", "a dog", "a red bird"]),
        ("caption", ["a dog, a cat", "a dog, a cat", "the bird runs", None], ["a dog, a cat", "the bird runs"]),
    ],
)
def test_texts_are_taken_from_the_data(saved, tmp_path, column, values, expected, caplog):
    templates = ["a {}"] if column == "label" else []
    trainer = trainer_for(saved("clip"), tmp_path, pictures().add_column(column, values), texts=[], templates=templates)
    assert sorted(sentence for (sentence,) in trainer.vlm.candidates.values()) == expected
    assert "leaving out nothing" in caplog.text


def test_crops_are_small_until_the_end_and_differ_by_step(saved, tmp_path):
    trainer, seen = trainer_for(saved("siglip"), tmp_path, pictures(1), max_steps=7, method="fare"), []
    trainer.ref_model.embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    trainer.train()
    assert [tuple(each.shape[2:]) for each in seen] == [(24, 24)] * 6 + [(32, 32)]
    assert len({each.sum().item() for each in seen}) == 7


@pytest.mark.parametrize("lora", [False, True])
def test_a_resume_takes_its_texts_from_the_checkpoint_and_is_exact(saved, tmp_path, lora):
    def trained(folder, checkpoint=None, **settings):
        extra = {"peft_config": LoraConfig(r=2, target_modules="all-linear")} if lora else {}
        trainer = trainer_for(saved("siglip"), folder, pictures(8), extra=extra, max_steps=4, **settings)
        trainer.train(checkpoint)
        return weights(trainer.model)

    whole = trained(tmp_path / "whole", save_strategy="steps", save_steps=2)
    assert not changed(whole, trained(tmp_path / "resumed", tmp_path / "whole" / "checkpoint-2", texts=None))
    assert all(weight.any() for name, weight in whole.items() if "lora_B" in name)


@pytest.mark.parametrize("adapter", [None, {}, {"use_dora": True}], ids=str)
def test_the_clean_floor_blends_until_it_is_kept(saved, tmp_path, adapter):
    folder, images = saved("clip"), tiny.images(24)
    model = AutoModel.from_pretrained(folder)
    model.logit_scale.data.fill_(4.6)
    model.save_pretrained(sure := tmp_path / "sure")
    AutoProcessor.from_pretrained(folder).save_pretrained(sure)
    trimmed = [image.crop((image.width // 8, image.height // 8, *image.size)) for image in images]
    judge, kept = outputs(model, folder, trimmed).logits_per_image.softmax(1), {}

    def marks(model, images):
        return judge[range(24), outputs(model, folder, images).logits_per_image.argmax(1)].sum().item()

    for floor in (0, 0.98):
        extra = {} if adapter is None else {"peft_config": LoraConfig(r=4, target_modules="all-linear", **adapter)}
        settings = {"clean_floor": floor, "learning_rate": 0.02 if adapter is None else 0.5, "save_strategy": "steps"}
        trainer = trainer_for(
            sure, tmp_path / str(floor), Dataset.from_dict({"image": images}), extra=extra, **settings
        )
        trainer.train()
        trainer.save_model()
        own = marks(AutoModel.from_pretrained(tmp_path / str(floor)), images)
        kept[floor] = own / marks(model, images)
    run = json.loads((tmp_path / "0.98" / "tower" / "tower.json").read_text())["run"]
    assert kept[0] < 0.98 <= kept[0.98] == pytest.approx(run["clean_kept"], abs=1e-4)
    assert "of the way from the original" in (tmp_path / "0.98" / "README.md").read_text()
    assert HardenedTower.load_record(tmp_path / "0.98" / "checkpoint-2").blend == 1
    if adapter is None:  # a finished run can be given a floor afterwards
        settings |= {"resume_from_checkpoint": str(tmp_path / "0" / "checkpoint-2")}
        later = trainer_for(sure, tmp_path / "later", Dataset.from_dict({"image": images}), **settings)
        later.train()
        assert not changed(weights(trainer.model), weights(later.model))
    if not adapter:
        start, far, near = (weights(AutoModel.from_pretrained(tmp_path / name)) for name in ("sure", "0", "0.98"))
        torch.testing.assert_close(near, {name: start[name].lerp(far[name], run["blend"]) for name in start})


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("clip", {"prompt": "what ?"}, "`prompt` does not apply"),
        ("clip", {"method": "tecoa", "text_encoder": "clip"}, "`text_encoder` does not apply"),
        ("clip", {"texts": "absent.txt"}, "no file absent.txt"),
        ("clip", {"texts": ["cat", "cat "]}, "two different"),
        ("clip", {"templates": ["a photo"]}, "needs {}"),
        ("clip", {"clean_floor": 95}, "`clean_floor` is a share"),
        ("llava", {}, "`texts` is for a CLIP"),
        ("llava", {"texts": [], "crop_side": 0.9}, "`crop_side` is for a CLIP"),
        ("llava", {"texts": [], "method": "tecoa"}, "needs `text_encoder`"),
    ],
    ids=str,
)
def test_a_setting_of_the_other_kind_of_model_is_refused(saved, tmp_path, family, settings, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(saved(family), tmp_path, pictures().add_column("label", NAMES[:4]), **settings)


def test_columns_that_it_cannot_use_are_refused(saved, tmp_path):
    with pytest.raises(ValueError, match="ignore=chosen"):
        trainer_for(saved("clip"), tmp_path, given_pairs())
    with pytest.raises(ValueError, match="`crop_side` would resize"):
        trainer_for(saved("clip"), tmp_path, attacked_rows(), crop_side=0.5)
