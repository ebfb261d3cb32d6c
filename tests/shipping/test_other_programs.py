"""What we write loads elsewhere, and what others publish loads here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.training.helpers import changed, stock, trainer_for, weights
from trl_adpo import attack, export, transplant
from trl_adpo.cli import main
from trl_adpo.files import read_json, write_json
from trl_adpo.images import to_picture
from trl_adpo.models import load_encoder, load_vlm
from trl_adpo.models.tower import find_tower
from trl_adpo.shipping import open_clip_format, stored

TOWERS = {
    "CLIPVisionModel": ("llava", {}),
    "SiglipVisionModel": ("idefics3", {}),
    "SiglipVisionModel with a head": ("llava", {"tower": "siglip_vision_model"}),
    "Dinov2Model": ("llava", {"tower": "dinov2"}),
}
IN_VERSION_4 = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57")
pixels, outputs = torch.load("pixels.pt"), {}
for name in sys.argv[1:]:
    model, report = getattr(transformers, name.split()[0]).from_pretrained(name, output_loading_info=True)
    assert not any(report.values()), (name, report)
    if "ForConditional" in name:
        outputs[name] = model(input_ids=torch.arange(4, 20)[None]).logits
    else:
        outputs[name] = model(pixels).last_hidden_state
        transformers.AutoImageProcessor.from_pretrained(name)
torch.save(outputs, "outputs.pt")
"""


def hardened(model, folder):
    trainer = trainer_for(model, folder, max_steps=1)
    trainer.train()
    trainer.save_model()
    return folder


@pytest.fixture(scope="module")
def exports(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name, (family, options) in TOWERS.items():
        export(hardened(saved(family, **options), folder / "trained" / name), folder / name)
    return folder


def as_version_4_wrote_it(folder):
    for part in tiny.build("llava"):
        part.save_pretrained(folder)
    config = read_json(folder / "config.json")
    del config["text_config"]["rope_parameters"]
    config["text_config"]["rope_theta"] = 7.0
    write_json(folder / "config.json", config)
    tensors = load_file(folder / "model.safetensors")
    renamed = {
        key.replace("vision_tower.", "vision_tower.vision_model."): each.clone() for key, each in tensors.items()
    }
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def test_transformers_4_loads_every_weight_and_computes_the_same(exports, tmp_path):
    """It gets an environment of its own, which borrows torch from this one."""
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--no-compile",
            "--target",
            tmp_path / "old",
            "transformers==4.57.6",
            "huggingface_hub<1",
            "tokenizers<0.23",
            *("requests", "urllib3", "charset-normalizer", "certifi", "idna"),
        ],
        check=True,
    )
    (tmp_path / "old" / "kernels.py").write_text("raise ImportError")  # this environment's needs the newer Hub client
    whole = hardened(as_version_4_wrote_it(tmp_path / "original"), exports / "LlavaForConditionalGeneration")
    torch.save(pixels := torch.randn(1, 3, 32, 32), exports / "pixels.pt")
    command = [sys.executable, "-c", IN_VERSION_4, *TOWERS, whole.name]
    subprocess.run(command, cwd=exports, env=os.environ | {"PYTHONPATH": str(tmp_path / "old")}, check=True)
    expected = {name: find_tower(stock(exports / "trained" / name)[0])(pixels).last_hidden_state for name in TOWERS}
    expected[whole.name] = stock(whole)[0](input_ids=torch.arange(4, 20)[None]).logits
    torch.testing.assert_close(torch.load(exports / "outputs.pt"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", TOWERS)
def test_attack_reads_every_export(exports, name):
    (image,) = tiny.images(1)
    assert attack(exports / name, [image], steps=2)[0].tobytes() != image.tobytes()
    trained = find_tower(stock(exports / "trained" / name)[0])
    assert not changed(dict(trained.named_parameters()), weights(load_encoder(str(exports / name)).model))


def test_a_saved_model_keeps_the_originals_files_where_nothing_changed(tmp_path):
    original = tmp_path / "original"
    names = set(Path(as_version_4_wrote_it(original)).glob("*.j*"))
    (original / "my_private_config.json").write_text("{}")
    assert not (hardened(str(original), tmp_path / "same") / "my_private_config.json").exists()
    for path in names:
        assert (tmp_path / "same" / path.name).read_bytes() == path.read_bytes()

    model, processor = stock(original, dtype=torch.bfloat16)
    model.config.text_config.rms_norm_eps, processor.image_processor.image_mean = 0.5, [0.1, 0.2, 0.3]
    trainer_for(model, tmp_path / "changed", extra={"processing_class": processor}).save_model()
    config, (model, processor) = read_json(tmp_path / "changed" / "config.json"), stock(tmp_path / "changed")
    assert (config["text_config"]["rope_theta"], model.config.text_config.rms_norm_eps) == (7, 0.5)
    assert (model.dtype, list(processor.image_processor.image_mean)) == (torch.bfloat16, [0.1, 0.2, 0.3])


def pickled(family, folder, **extra):
    for part in tiny.build(family):
        part.save_pretrained(folder)
    torch.save(load_file(folder / "model.safetensors") | extra, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return str(folder)


def test_a_checkpoint_with_only_a_pickle_loads(saved, tmp_path):
    llava, clip = pickled("llava", tmp_path / "llava"), pickled("clip", tmp_path / "clip")
    out = transplant(hardened(llava, tmp_path / "trained"), llava, tmp_path / "out", original=clip)
    assert not changed(weights(stock(tmp_path / "trained")[0]), weights(stock(out)[0]))
    assert not list(out.glob("*.bin"))
    assert not changed(weights(load_encoder(saved("clip")).model), weights(load_encoder(clip).model))


def test_a_pickle_with_more_than_tensors_is_refused(tmp_path):
    llava = pickled("llava", tmp_path, note=range(3))
    for load in (load_vlm, lambda name: stored.StoredModel(name).tower_weights()):
        with pytest.raises(ValueError, match="plain tensors"):
            load(llava)


def test_transplant_opens_each_weights_file_once(exports, tmp_path, monkeypatch):
    model, processor = tiny.build("llava")
    model.save_pretrained(tmp_path / "target", max_shard_size="40KB")
    processor.save_pretrained(tmp_path / "target")
    opened = []
    monkeypatch.setattr(
        stored, "read_tensors", lambda path, read=stored.read_tensors: opened.append(path) or read(path)
    )
    transplant(exports / "CLIPVisionModel", tmp_path / "target", tmp_path / "out")
    assert opened == sorted((tmp_path / "target").glob("*.safetensors"))
    assert len(opened) > 2


def test_a_published_tower_of_another_resolution_goes_in_on_request(saved, tmp_path):
    small = find_tower(tiny.build("llava", tower_seed=1, image_size=24)[0])
    torch.save(open_clip_format.to_open_clip(small.state_dict()), tmp_path / "fare.pt")
    line = f"transplant --encoder {tmp_path}/fare.pt --model {saved('llava')} --output_dir {tmp_path}/out"
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    main(f"{line} --change_resolution".split())
    vlm = load_vlm(str(tmp_path / "out"))
    assert not changed(weights(small), weights(vlm.tower))
    (encoding,) = vlm.view([to_picture(tiny.images(1)[0])], ["what ?"])
    assert (encoding.features.shape[1], vlm.config.image_seq_length) == (9, 9)
    assert vlm.generate([encoding], 2)
    with pytest.raises(ValueError, match="resolution already"):
        transplant(tmp_path / "fare.pt", tmp_path / "out", tmp_path / "again", change_resolution=True)
