import json

import open_clip
import pytest
import torch
from safetensors.torch import save_model
from transformers import AutoModel, AutoProcessor

from tests import tiny
from trl_adpo import attack, export
from trl_adpo.attacks import ATTACKS, Attack
from trl_adpo.attacks.tokens import TokenObjective, cluster
from trl_adpo.images import to_picture
from trl_adpo.models import load_encoder, load_vlm

PICTURES = [to_picture(image) for image in tiny.images(4)]
OTHERS = [to_picture(image) for image in tiny.images(4, seed=1)]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_the_silhouette_finds_the_number_of_clusters(count):
    truth = torch.arange(40) % count
    points = 10 * torch.eye(8)[truth] + 0.1 * torch.randn(40, 8, generator=torch.Generator().manual_seed(0))
    labels, centres = cluster(points)
    assert len(centres) == count
    torch.testing.assert_close(centres[labels], 10 * torch.eye(8)[truth], atol=0.3, rtol=0)


def test_identical_tokens_make_one_cluster():
    assert cluster(torch.ones(9, 4))[1].tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize("family", ["clip", "siglip"])
@pytest.mark.parametrize("distance", ["mse", "kl"])
def test_vt_attacks_terms_match_the_equations(saved, family, distance):
    model, processor = AutoModel.from_pretrained(saved(family)), AutoProcessor.from_pretrained(saved(family))
    inputs = processor(
        images=[PICTURES[0], OTHERS[0]], text=["a cat"], padding="max_length", max_length=12, return_tensors="pt"
    )
    inputs.pop("attention_mask", None)
    with torch.no_grad():
        output = model(**inputs)
    clean, attacked = output.vision_model_output.last_hidden_state[:, int(family == "clip") :]
    similarity = output.image_embeds[1] @ output.text_embeds[0]

    def summed(targets):
        if distance == "mse":
            return sum((token - target).square().mean() for token, target in zip(attacked, targets, strict=True))
        return (targets.softmax(-1) * (targets.softmax(-1) / attacked.softmax(-1)).log()).sum()

    labels = cluster(clean)[0]
    feature, relation = summed(clean), summed(torch.stack([clean[labels == label].mean(0) for label in labels]))
    expected = {
        "vt-feature": feature,
        "vt-relation": relation,
        "vt-semantics": 1 / (1 + similarity),
        "vt-feature-relation": feature + relation,
        "vt": feature + relation + 1 / (1 + similarity),
        "clip": -similarity,
        "cosine": -torch.cosine_similarity(clean, attacked).mean(),
    }
    encoder = load_encoder(saved(family))
    for name, value in expected.items():
        objective = Attack(name, distance=distance).objective(encoder, PICTURES[:1], captions=["a cat"], paired=encoder)
        assert objective(OTHERS[:1], [0]).item() == pytest.approx(value.item(), rel=1e-3, abs=1e-5), name


@pytest.mark.parametrize("family", tiny.TRAINABLE + tiny.BLIPS)
def test_every_family_keeps_its_pictures_tokens_apart(saved, family):
    vlm = load_vlm(saved(family))
    objective = TokenObjective(vlm, PICTURES, ["feature"])
    alone = torch.cat([objective([OTHERS[row]], [row]) for row in (0, 2, 3)])
    torch.testing.assert_close(objective([OTHERS[0], OTHERS[2], OTHERS[3]], [0, 2, 3]), alone, rtol=1e-3, atol=0)
    assert objective(PICTURES, [0, 1, 2, 3]).max() < 1e-6
    assert vlm.token_grid(PICTURES[3]).ndim == 3


def test_llava_is_attacked_at_the_layer_that_it_reads(saved):
    vlm = load_vlm(saved("llava"))
    pixels = vlm.processor.image_processor(PICTURES[0], return_tensors="pt")["pixel_values"]
    assert torch.equal(
        vlm.tower_states(PICTURES[:1])[0], vlm.tower(pixels, output_hidden_states=True).hidden_states[-2][:, 1:]
    )


@pytest.mark.parametrize("name", [name for name in ATTACKS if name != "noise"])
def test_each_attack_beats_noise_on_its_own_objective(saved, name):
    vlm, paired = load_vlm(saved("llava")), load_encoder(saved("clip"))
    chosen = Attack(name, steps=12, target="a cat" if name == "target" else None).resolve(True, True)
    objective = chosen.objective(vlm, PICTURES, ["what ?"] * 4, [[5, 6, 2]] * 4, ["a cat"] * 4, paired)
    attacked, noisy = (each.run(objective, PICTURES, 8 / 255, range(4)).pictures for each in (chosen, Attack("noise")))
    assert (objective(attacked, [0, 1, 2, 3]) > objective(noisy, [0, 1, 2, 3])).all()


def test_the_papers_defaults_and_an_honest_name():
    assert Attack("vt").resolve(True, True) == Attack("vt", 1000, 1 / 255, "pgd")
    assert Attack("vt").resolve(True, False).name == "vt-feature-relation"
    with pytest.raises(ValueError, match="text encoder"):
        Attack("vt-semantics").resolve(True, False)
    with pytest.raises(ValueError, match="language model"):
        Attack("output").resolve(False, True)


def test_the_target_attack_makes_the_model_write_the_string(saved):
    settings = {"target": "dog", "steps": 60, "prompt": "what ?", "max_completion_length": 2}
    images = attack(saved("llava"), tiny.images(4), "target", "96/255", **settings)
    assert not any(image.info["clean_answer"].startswith("dog") for image in images)
    assert any(image.info["answer"].startswith("dog") for image in images)


def test_a_bare_encoder_without_a_caption_runs_two_terms(saved):
    names = [
        attack(saved("siglip"), tiny.images(1), steps=1, captions=captions)[0].info["attack"]
        for captions in (None, ["a"])
    ]
    assert names == ["vt-feature-relation", "vt"]


def test_open_clip_gives_the_same_attack_objective_as_transformers(saved, tmp_path):
    export(saved("clip"), tmp_path / "out", "open_clip", original=saved("clip"))
    encoders = load_encoder(saved("clip")), load_encoder(str(tmp_path / "out"))
    torch.testing.assert_close(
        *(TokenObjective(encoder, PICTURES, ["feature", "cosine"])(OTHERS, [0, 1, 2, 3]) for encoder in encoders),
        rtol=1e-3,
        atol=0,
    )


def test_an_eva_tower_from_open_clip(tmp_path):
    pytest.importorskip("open_clip", minversion="4", reason="only from then on can it build so small an EVA")
    settings = {
        "embed_dim": 16,
        "custom_text": True,
        "vision_cfg": {
            "image_size": 56,
            "timm_model_name": "eva02_tiny_patch14_224",
            "timm_pool": "token",
            "timm_proj": None,
            "timm_model_kwargs": {"img_size": 56, "depth": 2},
        },
        "text_cfg": {"width": 16, "heads": 2, "layers": 1},
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": settings}))
    save_model(open_clip.create_model(f"local-dir:{tmp_path}"), tmp_path / "open_clip_model.safetensors")
    (attacked,) = attack(f"open_clip:{tmp_path}", tiny.images(1), captions=["a cat"], steps=32)
    (noisy,) = attack(f"open_clip:{tmp_path}", tiny.images(1), "noise")
    objective = TokenObjective(load_encoder(str(tmp_path)), PICTURES[:1], ["feature"])
    assert attacked.info["attack"] == "vt"
    assert objective([to_picture(attacked)], [0]) > objective([to_picture(noisy)], [0])
