"""What a GPU would bring, with mocks: Hub kernels, older precisions, flash attention and other resizing."""

from types import MethodType

import pytest
import torch
from transformers import PreTrainedModel

from tests import tiny
from tests.training.helpers import changed, config, pictures, stock, trainer_for, weights
from trl_adpo import AdPOConfig, attack, evaluate
from trl_adpo.images import to_picture
from trl_adpo.models import load_encoder, load_vlm, wrap
from trl_adpo.models.gradient_check import cut_gradient
from trl_adpo.training.rows import read_rows

ASKED = {"max_completion_length": 2, "steps": 1}


def test_no_hub_kernel_is_loaded_unless_it_is_asked_for(saved, tmp_path, monkeypatch):
    asked, folders = [], [saved("llava"), saved("clip")]

    def record(model, wanted, *args, **kwargs):
        asked.append(wanted)
        model._use_kernels = wanted

    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", record)
    load_vlm(folders[0]), load_encoder(folders[1]), trainer_for(folders[0], tmp_path)
    assert asked == [False] * 3
    assert trainer_for(folders[0], tmp_path, model_init_kwargs={"use_kernels": True}).model.use_kernels


def test_a_given_models_kernels_are_switched_off(saved):
    model, processor = stock(saved("llava"))
    norm = model.get_decoder().norm
    norm.forward = MethodType(lambda self, states: type(self).forward(self, states).detach(), norm)
    model._use_kernels = True
    assert cut_gradient(wrap(model, processor), is_dead_cut=True) is None
    assert not model.use_kernels


def test_the_reference_computes_as_the_policy_does(saved, tmp_path):
    model, _ = stock(saved("llava"))
    norm = model.model.vision_tower.pre_layrnorm
    norm.forward = MethodType(lambda self, states: 2 * type(self).forward(self, states), norm)
    trainer, pixels = trainer_for(model, tmp_path), torch.randn(1, 3, 32, 32)
    before = model.model.vision_tower(pixels)[0]
    norm.weight.data.zero_()
    torch.testing.assert_close(trainer.ref_model(pixels)[0], before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", tiny.TRAINABLE + tiny.BLIPS)
def test_a_whole_gradient_passes(saved, family, dtype):
    assert cut_gradient(load_vlm(saved(family), dtype=dtype), is_dead_cut=True) is None


def cut(model, suffix):
    for name, part in model.named_modules():
        if name.endswith(suffix):
            part.register_forward_hook(lambda _, inputs, output: output.detach())
    return model


@pytest.mark.parametrize(
    ("suffix", "place", "dtype"),
    [
        ("encoder.layers.1.mlp", "tower", torch.float32),
        ("language_model.layers.0.mlp.act_fn", "language model", torch.float32),
        ("layer_norm1", "tower", torch.bfloat16),
        (("input_layernorm", "attention_layernorm"), "language model", torch.bfloat16),
    ],
)
def test_a_gradient_that_is_partly_cut_is_caught_before_any_work(saved, photos, tmp_path, suffix, place, dtype):
    model, processor = stock(saved("llava"), dtype=dtype)
    cut(model, suffix)
    for work in (
        lambda: attack(wrap(model, processor), tiny.images(1), "output", **ASKED),
        lambda: evaluate(model=(model, processor), data=photos, output_dir=tmp_path / "report", **ASKED),
        lambda: trainer_for(model, tmp_path / "out"),
    ):
        with pytest.raises(ValueError, match=f"through the model's {place}"):
            work()


def test_with_a_gradient_free_attack_it_is_flagged(saved, photos, tmp_path):
    model, processor = stock(saved("llava"))
    settings = {"protocol": "standard", "limit": 1, "epsilon": "4/255", "examples": 0, **ASKED}
    results = evaluate(
        model=(cut(model, "layer_norm1"), processor), data=photos, output_dir=tmp_path / "out", **settings
    )
    assert [flag["blocking"] for flag in results["flags"] if flag["kind"] == "cut_gradient"] == [True]


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_vl"])
def test_the_values_are_resized_on_the_cpu_wherever_the_attack_runs(saved, family, monkeypatch):
    preprocess, seen = load_vlm(saved(family)).preprocess, []
    picture = to_picture(tiny.images(4)[3])
    expected = preprocess([picture], torch.device("cpu"))["pixel_values"]

    class OnAnAccelerator(torch.Tensor):
        def cpu(self):
            return self.as_subclass(torch.Tensor)

        def to(self, *args, **kwargs):
            moved = super().to(*args, **kwargs)
            return moved.cpu() if torch.device("cpu") in args and self.dtype == torch.uint8 else moved

    def run(pictures, *args, own=preprocess.run):
        seen.append((type(pictures[0]), pictures[0].dtype))
        return own(pictures, *args)

    monkeypatch.setattr(preprocess, "run", run)
    values = preprocess([picture.float().as_subclass(OnAnAccelerator).requires_grad_()], torch.device("cpu"))
    assert seen == [(torch.Tensor, torch.uint8), (OnAnAccelerator, torch.float32)]
    assert torch.equal(values["pixel_values"], expected)


@pytest.mark.parametrize("family", tiny.TRAINABLE)
def test_kept_inputs_batch_as_the_processor_does(saved, family):
    preprocess, batch = load_vlm(saved(family)).preprocess, [to_picture(image) for image in tiny.images(4)]
    for _ in range(2):
        torch.testing.assert_close(preprocess(batch, torch.device("cpu")), preprocess.run(batch), atol=0, rtol=0)
        batch[0].zero_()


def test_a_training_image_is_resized_once_and_in_the_loader(saved, tmp_path, monkeypatch):
    trainer, resized = trainer_for(saved("llava"), tmp_path, attack_steps=1), []
    preprocess = trainer.vlm.preprocess
    batch = read_rows(list(pictures()), None, load_vlm(saved("llava")).preprocess)

    def run(pictures, *args, own=preprocess.run):
        resized.extend(picture for picture in pictures if picture.dtype == torch.uint8)
        return own(pictures, *args)

    monkeypatch.setattr(preprocess, "run", run)
    trainer.compute_loss(trainer.model, batch)
    assert len(resized) == 2 * 4  # the attack's start and its end


@pytest.mark.parametrize("has_it", [False, True])
def test_training_takes_bfloat16_only_where_it_is_native(monkeypatch, has_it):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it})
    assert AdPOConfig("unused").bf16 == has_it

    args = config("unused")
    args.bf16, args.use_cpu = None, False
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: has_it or including_emulation)
    args._suit_the_device()
    assert (args.bf16, args.fp16) == (has_it, False)


@pytest.mark.parametrize("bf16", [False, True])
def test_flash_attention_gets_half_precision_or_is_refused_by_name(saved, tmp_path, monkeypatch, bf16):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def flash(*args, **kwargs):
        assert torch.is_autocast_enabled("cpu"), "FlashAttention only supports fp16 and bf16"
        return ALL_ATTENTION_FUNCTIONS["sdpa"](*args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "flash_attention_2", flash)
    model, _ = stock(saved("llava"))
    model.model.vision_tower.config._attn_implementation_internal = "flash_attention_2"
    if bf16:
        assert trainer_for(model, tmp_path, bf16=True, max_steps=1).train().global_step == 1
    else:
        with pytest.raises(ValueError, match="Flash attention"):
            trainer_for(model, tmp_path)


def test_a_compiled_tower_trains_alike_and_saves(saved, tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.register_backend(backend, "counting")
    plain = trainer_for(saved("llava"), tmp_path / "plain")
    compiled = trainer_for(saved("llava"), tmp_path / "compiled", torch_compile=True, torch_compile_backend="counting")
    for trainer in (plain, compiled):
        trainer.train()
    compiled.save_model()
    assert graphs
    assert not changed(weights(plain.model), weights(stock(tmp_path / "compiled")[0]))
