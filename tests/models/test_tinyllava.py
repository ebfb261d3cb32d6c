"""Checkpoints in TinyLLaVA Factory's layout, against their parts run one after another."""

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

from tests import tiny
from tests.training.helpers import changed, stock, trainer_for, weights
from trl_adpo import transplant
from trl_adpo.files import read_json, write_json
from trl_adpo.images import to_picture
from trl_adpo.models import load_vlm

SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
SPARE_TOKENS = {
    "qwen2": ["<|endoftext|>"],
    "phi": ["<|endoftext|>"],
    "llama": ["<0x00>"],
    "gemma": ["<eos>", "<unused0>"],
}


def write_checkpoint(folder, kind, tower_kind="siglip_vision_model"):
    torch.manual_seed(0)
    words = tiny.tokenizer(SPARE_TOKENS[kind])
    text = tiny.text(kind, words, initializer_range=0.2)
    text["vocab_size"] += 8 * (kind in ("qwen2", "phi"))
    language = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(**text)).eval()
    if kind == "phi":
        for weight in (language.lm_head.bias, *language.model.final_layernorm.parameters()):
            weight.data += 0.2 * torch.randn_like(weight)
    tower = tf.AutoModel.from_config(tf.AutoConfig.for_model(**tiny.vision(tower_kind))).eval()
    connector = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Linear(32, 32))
    pixels = tf.SiglipImageProcessor(size=tiny.SQUARE)
    pixels.save_pretrained(folder / "tower")
    words.save_pretrained(checkpoint := folder / "checkpoint")
    parts = {
        "language_model": language,
        "vision_tower._vision_tower.vision_model": tower,
        "connector._connector": connector,
    }
    stored = {
        f"{name}.{key}": weight.clone() for name, part in parts.items() for key, weight in part.state_dict().items()
    }
    if language.config.tie_word_embeddings:
        del stored["language_model.lm_head.weight"]
    save_file(stored, checkpoint / "model.safetensors", {"format": "pt"})
    settings = {"model_type": "tinyllava", "connector_type": "mlp2x_gelu", "image_token_index": -200}
    settings |= {"text_config": text, "vision_config": tiny.vision(tower_kind), "llm_model_name_or_path": kind}
    write_json(checkpoint / "config.json", settings | {"vision_model_name_or_path": str(folder / "tower")})
    return str(checkpoint), (pixels, tower, connector, language)


@pytest.mark.parametrize(
    ("kind", "tower_kind"), [*((kind, "siglip_vision_model") for kind in SPARE_TOKENS), ("llama", "clip_vision_model")]
)
def test_the_logits_are_those_of_its_parts(tmp_path, kind, tower_kind):
    name, (pixels, tower, connector, language) = write_checkpoint(tmp_path, kind, tower_kind)
    image, vlm = tiny.images(1)[0], load_vlm(name)
    ours = vlm.score(vlm.view([to_picture(image)], ["what is this ?"]), [[5, 6]]).logits

    states = tower(pixels(image, return_tensors="pt")["pixel_values"], output_hidden_states=True).hidden_states
    texts = f"{SYSTEM} USER: ", "\nwhat is this ? ASSISTANT:"
    before, after = (vlm.chat.tokenizer(text)["input_ids"] for text in texts)
    embed = language.get_input_embeddings()
    scale = 32**0.5 if kind == "gemma" else 1  # in transformers 4, Gemma scaled whatever it was given
    inputs = [embed(torch.tensor(before)), scale * connector(states[-2][0, 1:]), embed(torch.tensor([*after, 5]))]
    torch.testing.assert_close(ours, language(inputs_embeds=torch.cat(inputs)[None]).logits[:, -2:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qwen2", "phi", "gemma"])
def test_it_trains_saves_as_a_stock_llava_and_takes_a_tower(tmp_path, kind):
    name, _ = write_checkpoint(tmp_path, kind)
    trainer = trainer_for(name, tmp_path / "out")
    trainer.train()
    trainer.save_model()
    model, processor = stock(tmp_path / "out")
    assert not changed(weights(trainer.model), weights(model))
    assert processor.image_token_id == model.config.image_token_id
    transplanted = transplant(tmp_path / "out", name, tmp_path / "transplanted")
    assert not changed(weights(model), weights(load_vlm(str(transplanted)).model))


@pytest.mark.parametrize("change", [{"text_config": {"model_type": "openelm"}}, {"connector_type": "qformer"}], ids=str)
def test_what_a_stock_llava_cannot_hold_is_refused_with_one_that_works(tmp_path, change):
    path = tmp_path / "checkpoint" / "config.json"
    name, _ = write_checkpoint(tmp_path, "llama")
    write_json(path, read_json(path) | change)
    with pytest.raises(ValueError, match=r"(openelm|qformer).*TinyLLaVA-Qwen2-0\.5B"):
        load_vlm(name)
