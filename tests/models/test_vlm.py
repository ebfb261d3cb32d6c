import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig

from tests import tiny
from trl_adpo.images import to_picture
from trl_adpo.models import load_model, load_vlm, wrap

FAMILIES = tiny.TRAINABLE + tiny.BLIPS
PROMPTS = ["what is this ?", "is this a red cat on the grass ?", "what ?", "a dog ?"]


def stock_inputs(processor, image, prompt):
    if processor.chat_template is None:
        return processor(images=[image], text=[prompt], return_tensors="pt")
    content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_generates_and_scores_as_stock_transformers_does_row_by_row(saved, family):
    vlm, images = load_vlm(saved(family)), tiny.images(4)
    encodings = vlm.view([to_picture(image) for image in images], PROMPTS)
    answers = vlm.generate(encodings, 5)
    scores = vlm.score(encodings, [answer[: 2 + row] for row, answer in enumerate(answers)])

    for row, (image, prompt) in enumerate(zip(images, PROMPTS, strict=True)):
        inputs = stock_inputs(vlm.processor, image, prompt)
        inputs.pop("labels", None)
        stock = vlm.model.generate(
            **inputs,
            max_new_tokens=5,
            do_sample=False,
            suppress_tokens=vlm.placeholder_ids,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = stock.sequences[0, -len(stock.logits) :]
        assert answers[row] == ids.tolist()
        expected = torch.cat(stock.logits).log_softmax(-1).gather(1, ids[:, None])[: 2 + row, 0]
        torch.testing.assert_close(scores.log_probs[row, : len(expected)], expected, atol=2e-4, rtol=0)
        assert not scores.log_probs[row, len(expected) :].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_float_pictures_give_the_8_bit_features_and_a_gradient(saved, family):
    vlm = load_vlm(saved(family))
    pictures = [to_picture(image) for image in tiny.images(4)]
    floats = [picture.float().requires_grad_() for picture in pictures]
    encodings = vlm.view(floats, PROMPTS)
    for encoding, exact in zip(encodings, vlm.view(pictures, PROMPTS), strict=True):
        assert torch.equal(encoding.features, exact.features)
    gradients = torch.autograd.grad(encodings[2].features.square().sum(), floats, materialize_grads=True)
    assert [bool(gradient.any()) for gradient in gradients] == [False, False, True, False]


def test_padding_to_a_square_keeps_its_colour(saved):
    vlm, image = load_vlm(saved("llava", do_pad=True)), tiny.images(3)[2]
    ours = vlm.preprocess([to_picture(image).float().requires_grad_()], vlm.device)["pixel_values"]
    assert torch.equal(ours, vlm.processor.image_processor(image, return_tensors="pt")["pixel_values"])


def test_an_image_token_is_never_generated(saved):
    vlm = load_vlm(saved("llava"))
    favour = torch.zeros(vlm.config.text_config.vocab_size)
    favour[vlm.config.image_token_id] = 100
    vlm.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + favour)
    (answer,) = vlm.generate(vlm.view([to_picture(tiny.images(1)[0])], ["what ?"]), 3)
    assert vlm.config.image_token_id not in answer


@pytest.mark.parametrize("family", ["llava", "paligemma"])
def test_a_given_answer_ends_with_one_end_token(saved, family):
    chat = load_vlm(saved(family)).chat
    assert chat.tokenizer.convert_ids_to_tokens(chat.answer_ids("what ?", "a <image> cat")) == ["a", "cat", "</s>"]


def test_a_template_without_an_end_token_still_gets_one(saved):
    chat = load_vlm(saved("llava")).chat
    chat.processor.chat_template = chat.processor.chat_template.replace("</s>", " ")
    assert chat.tokenizer.convert_ids_to_tokens(chat.answer_ids("what ?", "a cat")) == ["a", "cat", "</s>"]


def test_nothing_follows_the_end_token(saved):
    chat = load_vlm(saved("llava")).chat
    chat.processor.chat_template = chat.processor.chat_template.replace("</s>", "</s> .")
    assert chat.tokenizer.convert_ids_to_tokens(chat.answer_ids("what ?", "a cat")) == ["a", "cat", "</s>"]


@pytest.mark.parametrize("setting", [{"repetition_penalty": 5.0}, {"no_repeat_ngram_size": 1}])
def test_greedy_ignores_a_checkpoints_penalties(saved, setting):
    vlm = load_vlm(saved("llava"))
    encodings = vlm.view([to_picture(image) for image in tiny.images(4)], PROMPTS)
    expected = vlm.generate(encodings, 12)
    vlm.model.generation_config.update(**setting)
    assert vlm.generate(encodings, 12) == expected


@pytest.mark.parametrize(
    "prompt",
    [
        "<image>\nwhat ?",
        [{"role": "user", "content": "what ?"}],
        [{"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "what ?"}]}],
    ],
)
def test_prompt_spellings_agree(saved, prompt):
    chat, picture = load_vlm(saved("llava")).chat, to_picture(tiny.images(1)[0])
    assert torch.equal(
        chat.prompt_inputs(prompt, picture)["input_ids"], chat.prompt_inputs("what ?", picture)["input_ids"]
    )


def test_a_text_only_model_is_refused(tmp_path):
    model = AutoModelForCausalLM.from_config(LlamaConfig(**tiny.VISION, vocab_size=8))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="text-only"):
        load_model(str(tmp_path))
    with pytest.raises(ValueError, match="text-only"):
        wrap(model, tiny.tokenizer())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", tiny.TRAINABLE)
def test_answers_that_share_a_view_score_as_they_do_alone(saved, family, attention):
    vlm = load_vlm(saved(family), attn_implementation=attention)
    floats = [to_picture(image).float().requires_grad_() for image in tiny.images(3)]
    first, second, third = vlm.view(floats, PROMPTS[:3])
    encodings = [second, first, second, third, first, second]
    answers = [[5, 6, 7, 2], [8], [9, 10], [5, 2], [11, 12, 13, 14, 2], [6]]
    together = vlm.score(encodings, answers).log_probs
    alone = [vlm.score([encoding], [answer]).log_probs[0] for encoding, answer in zip(encodings, answers, strict=True)]
    torch.testing.assert_close(together, pad_sequence(alone, batch_first=True), atol=2e-4, rtol=0)
    gradients = [
        torch.autograd.grad(total, floats, retain_graph=True) for total in (together.sum(), sum(map(sum, alone)))
    ]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


def test_a_shared_prompt_is_read_once_and_llavas_last_layer_not_at_all(saved):
    vlm, rows, calls = load_vlm(saved("llava")), [], []
    vlm.model.get_decoder().norm.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    vlm.tower.encoder.layers[-1].mlp.register_forward_hook(lambda *_: calls.append(1))
    picture = to_picture(tiny.images(1)[0])
    vlm.score(vlm.view([picture], PROMPTS[:1]) * 2, [[5, 2], [6, 7, 2]])
    assert (rows, calls) == ([1], [])
    vlm.tower_states([picture])  # VT-Attack's semantics term reads that layer
    assert calls == [1]


@pytest.mark.parametrize("family", tiny.TRAINABLE)
def test_each_view_of_a_mixed_batch_holds_its_own_tower_tokens(saved, family):
    vlm, pictures = load_vlm(saved(family)), [to_picture(image) for image in tiny.images(4)]
    for encoding, picture in zip(vlm.view(pictures, PROMPTS), pictures, strict=True):
        torch.testing.assert_close(encoding.tokens, vlm.tower_states([picture])[0].flatten(0, -2), atol=1e-4, rtol=0)
