"""A real LLaVA small enough for two cores: a pretrained tower under a language model that is fitted on the spot."""

import re
from collections.abc import Sequence

import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaImageProcessor,
    LlavaProcessor,
    PreTrainedTokenizerFast,
)

from ..images import to_picture
from ..models import Encoding, VisionLanguageModel
from ..models.loading import load_bare_model
from ..training.settings import DEFAULT_PROMPT

TOWER = "facebook/dinov2-small"
PROMPT = DEFAULT_PROMPT
_INPUT_SIDE = 56
_BATCH = 32
_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role | upper }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image> ' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '</s>' if message.role == 'assistant' else ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def fit_pocket_model(
    images: Sequence[Image.Image],
    classes: Sequence[str],
    *,
    width: int = 64,
    layers: int = 2,
    steps: int = 300,
    seed: int = 0,
    wording: str = "a photo of a {}",
) -> tuple[LlavaForConditionalGeneration, LlavaProcessor]:
    """A model and processor that answer with each image's class, in this `wording`. The tower is not trained."""
    torch.manual_seed(seed)
    answers = [wording.format(name) for name in classes]
    tower = load_bare_model(TOWER)
    processor = word_processor(answers, tower.config.patch_size)
    words = processor.tokenizer
    language = LlamaConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        pad_token_id=words.pad_token_id,
        bos_token_id=words.bos_token_id,
        eos_token_id=words.eos_token_id,
    )
    config = LlavaConfig(
        vision_config=tower.config,
        text_config=language,
        image_token_id=words.image_token_id,
        image_seq_length=(_INPUT_SIDE // tower.config.patch_size) ** 2,
        vision_feature_layer=-1,
    )
    model = LlavaForConditionalGeneration(config).eval()
    model.set_encoder(tower, modality="image")
    _fit_language_model(model, processor, images, answers, steps)
    return model, processor


def word_processor(answers: Sequence[str], patch_size: int, side: int = _INPUT_SIDE) -> LlavaProcessor:
    """A LLaVA processor that knows only the words of the default prompt and of these answers."""
    text = " ".join(["USER ASSISTANT :", PROMPT, *sorted(set(answers))])
    vocabulary = dict.fromkeys(["<pad>", "<s>", "</s>", "<unk>", "<image>", *re.findall(r"\w+|[^\w\s]+", text)])
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens={"image_token": "<image>"},
        model_input_names=["input_ids", "attention_mask"],
    )
    pixels = LlavaImageProcessor(
        size={"shortest_edge": side},
        crop_size={"height": side, "width": side},
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    return LlavaProcessor(
        pixels,
        tokenizer,
        patch_size=patch_size,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE,
    )


def _fit_language_model(
    model: LlavaForConditionalGeneration,
    processor: LlavaProcessor,
    images: Sequence[Image.Image],
    answers: Sequence[str],
    steps: int,
) -> None:
    vlm = VisionLanguageModel(model, processor)
    pictures = [to_picture(image) for image in images]
    with torch.no_grad():  # the tower is frozen, so each picture is encoded once
        tokens = torch.cat([vlm.tower_states(pictures[at : at + _BATCH])[0] for at in range(0, len(pictures), _BATCH)])
    inputs = vlm.chat.prompt_inputs(PROMPT, pictures[0])
    ids = {answer: vlm.chat.answer_ids(PROMPT, answer) for answer in set(answers)}
    fitted = [weight for name, weight in model.named_parameters() if "vision_tower" not in name]
    optimizer = torch.optim.AdamW(fitted, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(pictures), (_BATCH,))
        projected = model.model.multi_modal_projector(tokens[rows])
        encodings = [
            Encoding(inputs, features[None], tokens[row]) for row, features in zip(rows, projected, strict=True)
        ]
        loss = -vlm.score(encodings, [ids[answers[row]] for row in rows]).log_probs.sum(1).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(fitted, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
