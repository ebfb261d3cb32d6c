"""Large models, large photos and thin ones all fit."""

import subprocess
import sys

import pytest
import torch
import transformers as tf
from PIL import Image

from tests import tiny
from tests.evaluation.helpers import records
from trl_adpo import attack, attack_folder, evaluate
from trl_adpo.attacks import reduction
from trl_adpo.demo.pocket import word_processor
from trl_adpo.evaluation.batching import Batcher, suitable_batch_size, suitable_dtype
from trl_adpo.images import read_picture, to_picture
from trl_adpo.models import VisionLanguageModel, devices, load_vlm, wrap
from trl_adpo.models.footprint import footprint

GIB = 2**30
SHORT = {"max_completion_length": 2, "steps": 2, "epsilon": "8/255"}


@pytest.mark.parametrize(
    ("total", "has_bfloat16", "dtype", "size"),
    [(16, False, "float16", 1), (24, True, "bfloat16", 2), (80, True, "float32", 7)],
)
def test_llava_7b_fits_by_default(tmp_path, monkeypatch, total, has_bfloat16, dtype, size):
    config = tf.LlavaConfig(image_token_id=4)  # its defaults are LLaVA-1.5-7B's shapes
    config.save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    monkeypatch.setattr(devices, "memory", lambda _: (total * GIB, total * GIB))
    assert suitable_dtype([str(tmp_path)], torch.device("cuda")) == dtype

    with torch.device("meta"):
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, dtype))
    free = total * GIB - model.get_memory_footprint()
    monkeypatch.setattr(devices, "memory", lambda _: (free, total * GIB))
    assert suitable_batch_size(wrap(model, word_processor(["a"], 14, 336))) == size


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_5_vl", "gemma3"])
def test_the_estimate_is_near_what_an_attack_really_keeps(saved, family):
    vlm, picture, kept = load_vlm(saved(family)), to_picture(tiny.images(1)[0]), {}
    own = {weight.data_ptr() for weight in vlm.model.parameters()}

    def count(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        vlm.score(vlm.view([picture.float().requires_grad_()], ["what ?"]), [[5] * 60])
    measured = sum(tensor.untyped_storage().nbytes() for at, tensor in kept.items() if at not in own)
    assert 0.7 < footprint(vlm, picture).bytes / measured < 2.5


def runs_out_over(monkeypatch, most):
    def view(self, pictures, prompts, own=VisionLanguageModel.view):
        if len(pictures) > most and pictures[0].requires_grad:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return own(self, pictures, prompts)

    monkeypatch.setattr(VisionLanguageModel, "view", view)


def test_a_batch_that_does_not_fit_is_halved_and_the_run_goes_on(saved, photos, tmp_path, monkeypatch):
    def results(name, **size):
        settings = {"model": saved("llava"), **SHORT, **size}
        scores = evaluate(data=photos, examples=0, output_dir=tmp_path / name, **settings)["scores"]
        written = attack_folder(images=photos, attack="output", output_dir=tmp_path / f"{name}-attacked", **settings)
        returned = attack(images=tiny.images(3), attack="output", **settings)
        return [row["score"] for row in scores], written["photos"], [image.tobytes() for image in returned]

    expected = results("alone", batch_size=1)
    runs_out_over(monkeypatch, 1)
    assert results("halved") == expected
    runs_out_over(monkeypatch, 0)
    with pytest.raises(OSError, match="One photo does not fit"):
        results("none")


def test_large_photos_get_smaller_batches(saved):
    sides, made = [100, 100, 4000, 100, 100, 100, 100], []
    Batcher(load_vlm(saved("llava")), 3).run(
        lambda batch: made.append(list(batch)), range(7), lambda at: torch.empty(3, sides[at], sides[at], device="meta")
    )
    assert made == [[0, 1], [2], [3, 4, 5], [6]]


@pytest.mark.parametrize("family", ["llava", "llava_next", "idefics3", "qwen2_vl"])
def test_a_large_photo_is_attacked_as_a_whole_file_and_as_strongly(saved, monkeypatch, family):
    image, settings = (
        tiny.images(1)[0].resize((1777, 1201)),
        {"attack": "output", "max_completion_length": 4, "steps": 5},
    )
    vlm, photo = load_vlm(saved(family)), to_picture(image)
    assert reduction.reduced(photo, vlm.preprocess).copy.numel() < photo.numel() / 2

    def rise():
        (attacked,) = attack(vlm, [image], epsilon="8/255", prompt="what ?", **settings)
        assert (to_picture(attacked).int() - photo).abs().max() == 8
        encodings = vlm.view([photo, to_picture(attacked)], ["what ?"] * 2)
        clean, moved = vlm.score(encodings, vlm.generate(encodings[:1], 4) * 2).log_probs.sum(1)
        return clean - moved

    through_a_copy = rise()
    monkeypatch.setattr(reduction, "_SMALLEST_PHOTO", 10**9)
    assert through_a_copy > 0.7 * rise() > 0


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's count of peak memory.")
def test_a_phone_photo_takes_under_3_gib_and_is_scored_as_its_file(saved, tmp_path):
    (tmp_path / "photos").mkdir()
    tiny.images(1)[0].resize((8000, 6000), Image.Resampling.NEAREST).save(tmp_path / "photos" / "phone.jpg")
    script = (
        "import sys, trl_adpo\n"
        f"trl_adpo.evaluate(model=sys.argv[1], data='photos', output_dir='report', examples=1, **{SHORT})\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    done = subprocess.run([sys.executable, "-c", script, saved("llava")], cwd=tmp_path, capture_output=True, check=True)
    assert int(done.stdout.split()[-1]) * 1024 < 3 * GIB
    (record,) = records(tmp_path / "report", 2)
    attacked = read_picture(tmp_path / "report" / record["picture"])
    assert (attacked.shape, record["levels_moved"]) == ((3, 6000, 8000), 8)
    assert load_vlm(saved("llava")).answer([attacked], [record["prompt"]], 2) == [record["answer"]]


@pytest.mark.parametrize(
    ("family", "options", "skipped"),
    [("llava", {}, 1), ("llava", {"do_pad": True}, 1), ("clip", {}, 1), ("siglip", {}, 0)],
)
def test_a_thin_image_is_skipped_where_it_would_be_blown_up(saved, photos, tmp_path, caplog, family, options, skipped):
    Image.new("RGB", (60000, 1), "red").save(photos / "thin.png")
    done = attack_folder(
        model=saved(family, **options), images=photos, attack="cosine", steps=1, output_dir=tmp_path / "out"
    )
    assert (done["skipped"], "too thin" in caplog.text) == (skipped, bool(skipped))
