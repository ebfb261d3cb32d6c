import json

import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoImageProcessor, CLIPModel, CLIPVisionModel, SiglipVisionModel

from tests import tiny
from tests.training.helpers import changed, stock, trainer_for, weights
from trl_adpo import export, transplant
from trl_adpo.cli import main
from trl_adpo.models.tower import find_tower, tower_parameters, tower_prefix
from trl_adpo.shipping import HardenedTower


@pytest.fixture(scope="module")
def hardened(saved, tmp_path_factory):
    folders = {}

    def get(family="llava", **options):
        if (key := (family, repr(options))) not in folders:
            folders[key] = tmp_path_factory.mktemp("hardened")
            trainer = trainer_for(saved(family, **options), folders[key], learning_rate=1e-2, save_strategy="steps")
            trainer.train()
            trainer.save_model()
        return folders[key]

    return get


def assert_transplanted(result, target, source):
    after, before = stock(result)[0], stock(target)[0]
    moved = changed(weights(before), weights(after))
    assert moved
    assert all(name.startswith(tower_prefix(after)) and "merger" not in name for name in moved)
    expected = HardenedTower.load(source / "tower").weights
    for name, weight in tower_parameters(find_tower(after)).items():
        assert torch.equal(weight, expected[name].to(weight.dtype))


@pytest.mark.parametrize("family", tiny.TRAINABLE)
def test_every_family_takes_a_tower(saved, hardened, tmp_path, family):
    target = saved(family, seed=1)
    assert_transplanted(transplant(hardened(family), target, tmp_path / "out"), target, hardened(family))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["old", "new", "inner prefix"])
def test_across_dtypes_layouts_and_shards(hardened, tmp_path, dtype, layout):
    model, processor = tiny.build("llava", seed=1, width=64, dtype=dtype)
    sharding = {} if layout == "inner prefix" else {"max_shard_size": "30KB"}
    model.save_pretrained(target := tmp_path / "target", save_original_format=layout != "new", **sharding)
    processor.save_pretrained(target)
    if layout == "inner prefix":
        stored = load_file(target / "model.safetensors")
        renamed = {
            name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model."): weight.clone()
            for name, weight in stored.items()
        }
        save_file(renamed, target / "model.safetensors", {"format": "pt"})
    (target / "pytorch_model.bin").write_text("the undefended weights")
    main(
        [
            "transplant",
            "--encoder",
            str(hardened() / "checkpoint-2"),
            "--model",
            str(target),
            "--output_dir",
            str(tmp_path / "out"),
        ]
    )
    assert_transplanted(tmp_path / "out", target, hardened())
    assert not (tmp_path / "out" / "pytorch_model.bin").exists()


@pytest.mark.parametrize(
    ("source", "target", "options"), [("llava", "llava_next", {}), ("qwen2_vl", "qwen2_vl", {"width": 64})]
)
def test_into_another_family_or_language_model(saved, hardened, tmp_path, source, target, options):
    folder = saved(target, **options)
    assert_transplanted(transplant(hardened(source) / "tower", folder, tmp_path / "out"), folder, hardened(source))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tower_seed": 1}, "different tower"),
        ({"image_size": 48}, "resolution"),
        ({"hidden_act": "gelu"}, "activation"),
        ({"num_hidden_layers": 4}, "different tower"),
    ],
)
def test_another_tower_is_refused_with_the_reason(saved, hardened, tmp_path, options, reason):
    with pytest.raises(ValueError, match=reason):
        transplant(hardened(), saved("llava", **options), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_other_refusals(saved, hardened, tmp_path):
    with pytest.raises(ValueError, match="hardened already"):
        transplant(hardened(), hardened(), tmp_path / "out")
    with pytest.raises(ValueError, match="does not record"):
        transplant(saved("llava", tower_seed=1), saved("llava"), tmp_path / "out")
    with pytest.raises(FileExistsError):
        transplant(hardened(), saved("llava"), saved("llava"))
    (tmp_path / "tower.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        transplant(tmp_path, saved("llava"), tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "model_class"),
    [("llava", CLIPVisionModel), ("gemma3", SiglipVisionModel), ("idefics3", SiglipVisionModel)],
)
def test_export_for_transformers_and_back(saved, hardened, tmp_path, family, model_class):
    main(["export", "--encoder", str(hardened(family)), "--output_dir", str(tmp_path / "tower")])
    pixels = AutoImageProcessor.from_pretrained(tmp_path / "tower")(tiny.images(2), return_tensors="pt")["pixel_values"]
    exported, trained = model_class.from_pretrained(tmp_path / "tower"), find_tower(stock(hardened(family))[0])
    torch.testing.assert_close(exported(pixels).last_hidden_state, trained(pixels).last_hidden_state)
    assert_transplanted(
        transplant(tmp_path / "tower", saved(family), tmp_path / "out"), saved(family), hardened(family)
    )


def test_open_clip_gives_the_same_features_and_is_read_back(saved, hardened, tmp_path):
    folder = export(hardened(), tmp_path / "tower", "open_clip", original=saved("clip"))
    theirs, ours = (
        open_clip.create_model(f"local-dir:{folder}", require_pretrained=True).eval(),
        CLIPModel.from_pretrained(saved("clip")),
    )
    ours.vision_model.load_state_dict(find_tower(stock(hardened())[0]).state_dict())
    pixels, ids = torch.randn(2, 3, 32, 32), torch.tensor([[1, 5, 9] + [0] * 9])
    torch.testing.assert_close(
        theirs.encode_image(pixels), ours.get_image_features(pixels).pooler_output, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(theirs.encode_text(ids), ours.get_text_features(ids).pooler_output, atol=1e-4, rtol=0)
    assert_transplanted(transplant(folder, saved("llava"), tmp_path / "back"), saved("llava"), hardened())

    torch.save(theirs.visual.state_dict(), tmp_path / "fare.pt")  # as FARE and TeCoA are published
    with pytest.raises(ValueError, match="`original`"):
        transplant(tmp_path / "fare.pt", saved("llava"), tmp_path / "fare")
    transplant(tmp_path / "fare.pt", saved("llava"), tmp_path / "fare", original=saved("clip"))
    assert_transplanted(tmp_path / "fare", saved("llava"), hardened())


def test_open_clip_needs_the_towers_own_clip(saved, hardened, tmp_path):
    with pytest.raises(ValueError, match="text encoder"):
        export(hardened(), tmp_path / "out", "open_clip")
    with pytest.raises(ValueError, match="different tower"):
        export(hardened(), tmp_path / "out", "open_clip", original=saved("clip", tower_seed=1))
