import pytest
import torch
from huggingface_hub import is_offline_mode
from peft import LoraConfig
from transformers import BitsAndBytesConfig
from transformers.utils import is_flash_attn_2_available

from tests import tiny
from tests.training.helpers import changed, logged, pictures, stock, trainer_for, weights
from trl_adpo import attack, evaluate
from trl_adpo.evaluation.batching import Batcher
from trl_adpo.images import to_picture
from trl_adpo.models import load_vlm, wrap
from trl_adpo.models.devices import half_precision, memory
from trl_adpo.models.gradient_check import cut_gradient

pytestmark = pytest.mark.gpu
SHORT = {"max_completion_length": 3, "steps": 3, "epsilon": "16/255"}


@pytest.mark.parametrize("family", tiny.TRAINABLE + tiny.BLIPS)
def test_the_attack_meets_the_scored_pixels_and_a_whole_gradient(saved, device, family):
    vlm, picture = load_vlm(saved(family), device), to_picture(tiny.images(4)[3])
    scored = vlm.preprocess([picture], torch.device("cpu"))["pixel_values"]
    attacked = vlm.preprocess([picture.to(device).float().requires_grad_()], device)["pixel_values"]
    assert torch.equal(attacked.cpu(), scored)
    assert not vlm.model.use_kernels
    for dtype in (torch.float32, half_precision(device) or torch.float32):
        assert cut_gradient(load_vlm(saved(family), device, dtype=dtype), is_dead_cut=True) is None


@pytest.mark.parametrize("family", tiny.TRAINABLE)
def test_a_family_trains_checks_itself_and_is_evaluated(saved, photos, tmp_path, device, family):
    trainer = trainer_for(saved(family), tmp_path / "out", bf16=None, check_photos=2, learning_rate=1e-5)
    trainer.train()
    trainer.save_model()
    assert (trainer.vlm.device.type, trainer.args.bf16) == (device.type, half_precision(device) == torch.bfloat16)
    assert logged(trainer, "drift/clean")[0] < 0.05  # the reference computes as the policy does
    assert min(logged(trainer, "time/attack")) > 0
    assert changed(weights(stock(saved(family))[0]), weights(stock(tmp_path / "out")[0]))
    results = evaluate(model=tmp_path / "out", data=photos, examples=0, output_dir=tmp_path / "report", **SHORT)
    assert results["scores"][-1]["score"] < 100
    assert not any(row["faulty"] for row in results["scores"])


@pytest.mark.skipif(is_offline_mode(), reason="Stock transformers downloads its kernels.")
def test_a_given_model_loses_its_hub_kernels(saved, device):
    model, processor = stock(saved("llava"), device_map={"": device})
    assert cut_gradient(wrap(model, processor), is_dead_cut=True) is None
    assert not model.use_kernels


@pytest.mark.parametrize(
    "settings",
    [
        {"torch_compile": True},
        {"fp16": True, "bf16": False, "max_steps": 40},
        {"extra": {"peft_config": LoraConfig(r=2), "quantization_config": BitsAndBytesConfig(load_in_4bit=True)}},
        pytest.param(
            {"model_init_kwargs": {"attn_implementation": "flash_attention_2"}},
            marks=pytest.mark.skipif(not is_flash_attn_2_available(), reason="It needs flash-attn."),
        ),
    ],
    ids=["compiled", "float16", "4-bit", "flash"],
)
def test_other_ways_to_train(saved, tmp_path, settings):
    trainer = trainer_for(saved("llava", width=64), tmp_path, **{"bf16": None} | settings)
    before = weights(trainer.model)
    trainer.train()
    assert changed(before, weights(trainer.model))


def test_a_resume_ends_near_the_unbroken_run(saved, tmp_path):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-5}
    whole, resumed = (trainer_for(saved("llava"), tmp_path / name, pictures(8), **settings) for name in "ab")
    whole.train()
    resumed.train(tmp_path / "a" / "checkpoint-2")
    torch.testing.assert_close(weights(whole.model), weights(resumed.model), atol=5e-5, rtol=0)


def test_a_batch_that_really_runs_out_is_halved(saved, device):
    if device.type == "cpu":
        pytest.skip("A host that runs out kills the process.")
    share, sizes = memory(device)[0] * 2 // 5, []

    def work(batch):
        torch.empty(share * len(batch), dtype=torch.uint8, device=device)
        sizes.append(len(batch))

    Batcher(load_vlm(saved("llava"), device), 4).run(work, range(4), lambda _: torch.zeros(3, 8, 8))
    assert sizes == [2, 2]


def test_a_phone_photo_stays_off_the_gpu(saved, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    (attacked,) = attack(load_vlm(saved("llava"), device), [tiny.images(1)[0].resize((8000, 6000))], "output", **SHORT)
    assert attacked.size == (8000, 6000)
    assert device.type == "cpu" or torch.cuda.max_memory_allocated(device) < 2**29
