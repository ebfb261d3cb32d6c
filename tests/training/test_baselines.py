"""FARE and TeCoA against their equations, written out with stock transformers."""

import json

import pytest
import torch
from datasets import ClassLabel, Dataset
from transformers import AutoModel, AutoTokenizer

from tests import tiny
from tests.training.helpers import (
    PLAIN_SGD,
    changed,
    config,
    given_pairs,
    logged,
    pictures,
    stock,
    trainer_for,
    weights,
)
from trl_adpo import load_images
from trl_adpo.cli import main

CLASSES = ["bird", "cat", "dog"]
LABELS = [1, 0, 2, 1]


def labelled(dataset, as_text=False):
    if as_text:
        return dataset.add_column("label", [CLASSES[label] for label in LABELS])
    return dataset.add_column("label", LABELS).cast_column("label", ClassLabel(names=CLASSES))


def tower_output(model, processor, images):
    pixels = processor.image_processor(list(images), return_tensors="pt")["pixel_values"]
    return model.model.vision_tower(pixels, output_hidden_states=True)


def assert_takes_the_step(trainer, model, loss):
    trainer.train()
    assert logged(trainer, "loss") == [pytest.approx(loss.item(), rel=1e-3)]
    trained = {name for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    before = weights(model)
    loss.backward()
    stepped = [weight for name, weight in model.named_parameters() if name in trained]
    torch.optim.SGD(stepped, PLAIN_SGD["learning_rate"]).step()
    assert changed(before, weights(model))
    torch.testing.assert_close(weights(trainer.model), weights(model), atol=1e-4, rtol=1e-4)


def test_fare_follows_its_equation(saved, tmp_path):
    rows, (model, processor) = given_pairs(), stock(saved("llava"))
    clean, attacked = (
        tower_output(model, processor, rows[name]).hidden_states[-2][:, 1:] for name in ("image", "adversarial_image")
    )
    trainer = trainer_for(saved("llava"), tmp_path, rows, method="fare", max_steps=1, **PLAIN_SGD)
    assert_takes_the_step(trainer, model, (attacked - clean.detach()).square().sum(-1).mean())


@pytest.mark.parametrize("form", ["classes", "text", "stream", "streamed file"])
def test_tecoa_follows_its_equation(saved, tmp_path, form, monkeypatch):
    rows, (model, processor) = labelled(given_pairs(), form == "text"), stock(saved("llava"))
    clip, words = AutoModel.from_pretrained(saved("clip")), AutoTokenizer.from_pretrained(saved("clip"))
    texts = words([f"This is a photo of a {name}." for name in CLASSES], return_tensors="pt")
    states = tower_output(model, processor, rows["adversarial_image"]).last_hidden_state
    embeddings = clip.visual_projection(clip.vision_model.post_layernorm(states[:, 0]))
    logits = 100 * torch.cosine_similarity(embeddings[:, None], clip.get_text_features(**texts).pooler_output, dim=-1)
    settings = {"method": "tecoa", "text_encoder": saved("clip"), "max_steps": 1, **PLAIN_SGD}
    if form == "stream":
        rows = rows.to_iterable_dataset()
    elif form == "streamed file":
        monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0.2)  # 5 s after each shuffled pass
        rows.to_parquet(tmp_path / "rows.parquet")
        rows = load_images(tmp_path / "rows.parquet", streaming=True).shuffle(0)
    trainer = trainer_for(saved("llava"), tmp_path / "out", rows, **settings)
    assert_takes_the_step(trainer, model, torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS)))


@pytest.mark.parametrize("method", ["fare", "tecoa"])
def test_the_attack_raises_the_methods_own_loss(saved, tmp_path, method):
    settings = {"method": method, "text_encoder": saved("clip") if method == "tecoa" else None, "max_steps": 1}
    losses = []
    for step_size in (1e-6, 2 / 255):  # the first stays at the random start
        attack = {"epsilon": 8 / 255, "attack_steps": 5, "attack_step_size": step_size}
        trainer = trainer_for(saved("llava_next"), tmp_path, labelled(pictures()), **attack, **settings)
        trainer.train()
        losses += logged(trainer, "loss")
    assert losses[1] > 1.05 * losses[0]


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_fare_trains_the_tower_alone_and_saves_as_adpo_does(saved, tmp_path, family):
    trainer = trainer_for(saved(family), tmp_path, method="fare", extra={"eval_dataset": pictures()})
    trainer.train()
    assert {"eval_clean_agreement", "eval_attacked_agreement"} <= set(trainer.evaluate())
    trainer.save_model()
    moved = changed(weights(stock(saved(family))[0]), weights(stock(tmp_path)[0]))
    assert moved
    assert all("vis" in name and "merger" not in name for name in moved)
    card = (tmp_path / "README.md").read_text()
    assert "[FARE]" in card
    assert "AdPO" not in card
    assert "lm_weight" not in card


def test_tecoa_from_the_command_line(saved, tmp_path):
    lines = []
    for index, image in enumerate(tiny.images(4)):
        image.save(tmp_path / f"{index}.png")
        lines.append(json.dumps({"image": f"{index}.png", "label": CLASSES[LABELS[index]]}))
    (tmp_path / "labels.jsonl").write_text("\n".join(lines))
    model = ["--model_name_or_path", saved("llava"), "--method", "tecoa", "--text_encoder", saved("clip")]
    data = ["--dataset_name", str(tmp_path / "labels.jsonl"), "--output_dir", str(tmp_path / "out")]
    main(["train", *model, *data, "--max_steps", "2"])
    assert changed(weights(stock(saved("llava"))[0]), weights(stock(tmp_path / "out")[0]))
    assert saved("clip") not in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("labels", "message"),
    [(None, "`label` column"), ([0, 1, 0, 1], "ClassLabel"), (["a", "b", None, "a"], "every row"), (["a"] * 4, "two")],
)
def test_tecoa_refuses_unusable_labels_before_loading_a_model(tmp_path, labels, message):
    dataset = Dataset.from_dict({"image": tiny.images(4), **({"label": labels} if labels else {})})
    with pytest.raises(ValueError, match=message):
        trainer_for("./absent", tmp_path, dataset, method="tecoa", text_encoder="./absent")


def test_tecoa_refuses_a_text_encoder_of_another_width(saved, tmp_path):
    with pytest.raises(ValueError, match="paired with a tower"):
        trainer_for(saved("qwen2_vl"), tmp_path, labelled(pictures()), method="tecoa", text_encoder=saved("clip"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "trades"}, "`method` must"),
        ({"text_encoder": "clip"}, "needs `text_encoder`"),
        ({"method": "fare", "lm_weight": 0.0}, "`lm_weight` belongs to AdPO"),
        ({"method": "fare", "mask_ties": False}, "`mask_ties` belongs to AdPO"),
    ],
)
def test_settings_that_do_not_suit_the_method(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        config(tmp_path, **settings)
