"""Tiny random models of the real classes, with their real processor classes."""

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

TRAINABLE = [
    "llava",
    "llava_next",
    "llava_onevision",
    "idefics3",
    "smolvlm",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "gemma3",
    "paligemma",
    "internvl",
]
BLIPS = ["blip2_opt", "blip2_t5", "instructblip"]
WORDS = "a the cat dog bird sits runs on in grass red blue yes no maybe Word what is this USER ASSISTANT . ? :".split()  # noqa: SIM905
SIZES = [(40, 32), (32, 32), (24, 56), (70, 45)]
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
SQUARE = {"height": 32, "width": 32}


def images(count, seed=0):
    generator = np.random.default_rng(seed)
    blocks = [generator.integers(0, 256, (4, 4, 3), dtype=np.uint8) for _ in range(count)]
    return [Image.fromarray(block).resize(SIZES[index % len(SIZES)]) for index, block in enumerate(blocks)]


def tokenizer(extra=(), **named):
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    result = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=named,
        model_input_names=["input_ids", "attention_mask"],
    )
    result.add_tokens(list(extra), special_tokens=True)
    return result


def template(image):
    return (
        "<s>{% for message in messages %}{{ message.role | upper }} : {% for part in message.content %}"
        "{{ '" + image + " ' if part.type == 'image' else part.text }}{% endfor %}"
        "{{ '</s>' if message.role == 'assistant' else ' ' }}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT :{% endif %}"
    )


def text(model_type, words, width=32, **extra):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "head_dim": width // 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    ids = {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"model_type": model_type, **sizes, **heads, **ids, **extra}


def vision(model_type, **extra):
    return {"model_type": model_type, **VISION, "image_size": 32, "patch_size": 8, **extra}


def llava(width=32, tower="clip_vision_model", do_pad=False, **tower_options):
    words = tokenizer(image_token="<image>")
    strategy = "full" if tower.startswith("siglip") else "default"
    processor = tf.LlavaProcessor(
        tf.LlavaImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, do_pad=do_pad),
        words,
        patch_size=8,
        vision_feature_select_strategy=strategy,
        num_additional_image_tokens=int(strategy == "default"),
        chat_template=template("<image>"),
    )
    config = tf.LlavaConfig(
        vision_config=vision(tower, **tower_options),
        text_config=text("llama", words, width),
        image_token_id=words.image_token_id,
        vision_feature_select_strategy=strategy,
    )
    return config, processor


def llava_next():
    words, grids = tokenizer(image_token="<image>"), [[32, 64], [64, 32], [64, 64]]
    processor = tf.LlavaNextProcessor(
        tf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=grids),
        words,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>"),
    )
    config = tf.LlavaNextConfig(
        vision_config=vision("clip_vision_model"),
        text_config=text("llama", words),
        image_token_id=words.image_token_id,
        image_grid_pinpoints=grids,
    )
    return config, processor


def llava_onevision():
    words, grids = tokenizer(image_token="<image>", video_token="<video>"), [[32, 32], [32, 64], [64, 64]]
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=grids),
        words,
        tf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=template("<image>"),
    )
    config = tf.LlavaOnevisionConfig(
        vision_config=vision("siglip_vision_model", vision_use_head=False),
        text_config=text("qwen2", words),
        image_token_id=words.image_token_id,
        video_token_id=words.video_token_id,
        image_grid_pinpoints=grids,
    )
    return config, processor


def idefics3(prefix="Idefics3"):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    words = tokenizer(["<fake_token_around_image>", "<global-img>", *tiles], image_token="<image>")
    pixels = getattr(tf, f"{prefix}ImageProcessor")(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    video = [tf.SmolVLMVideoProcessor()] if prefix == "SmolVLM" else []
    processor = getattr(tf, f"{prefix}Processor")(
        pixels, words, *video, image_seq_len=4, chat_template=template("<image>")
    )
    config = getattr(tf, f"{prefix}Config")(
        vision_config={**VISION, "image_size": 32, "patch_size": 8},
        text_config=text("llama", words),
        image_token_id=words.image_token_id,
        scale_factor=2,
        pad_token_id=0,
    )
    return config, processor


def smolvlm():
    return idefics3("SmolVLM")


def qwen(prefix, tower, width=32, **rope):
    marks = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    words = tokenizer(image_token="<|image_pad|>", video_token="<|video_pad|>", **marks)
    processor = getattr(tf, f"{prefix}Processor")(
        tf.Qwen2VLImageProcessor(size={"shortest_edge": 16 * 16, "longest_edge": 48 * 48}, patch_size=8),
        words,
        tf.Qwen3VLVideoProcessor() if prefix == "Qwen3VL" else tf.Qwen2VLVideoProcessor(),
        chat_template=template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    sections = [width // 8, width // 16, width // 16]
    language = text(None, words, width, rope_parameters={"rope_type": "default", "mrope_section": sections, **rope})
    del language["model_type"]
    config = getattr(tf, f"{prefix}Config")(
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 8, **tower},
        text_config=language,
        **{
            f"{name}_token_id": getattr(words, f"{name}_token_id")
            for name in ("image", "video", "vision_start", "vision_end")
        },
    )
    return config, processor


def qwen2_vl(width=32):
    return qwen("Qwen2VL", {"embed_dim": 32, "hidden_size": width}, width)


def qwen2_5_vl():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 32}
    return qwen("Qwen2_5_VL", {**sizes, "window_size": 32, "fullatt_block_indexes": [1]})


def qwen3_vl():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 32, "num_position_embeddings": 16}
    return qwen("Qwen3VL", {**sizes, "deepstack_visual_indexes": [0]}, mrope_interleaved=True)


def gemma3():
    words = tokenizer(image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>")
    processor = tf.Gemma3Processor(
        tf.Gemma3ImageProcessor(size=SQUARE), words, image_seq_length=4, chat_template=template("<start_of_image>")
    )
    config = tf.Gemma3Config(
        vision_config=vision("siglip_vision_model", vision_use_head=False),
        text_config=text("gemma3_text", words),
        mm_tokens_per_image=4,
        image_token_index=words.image_token_id,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        tie_word_embeddings=False,  # or it repeats the prompt's last token, whatever the picture
    )
    return config, processor


def paligemma():
    words = tokenizer(image_token="<image>")
    processor = tf.PaliGemmaProcessor(tf.SiglipImageProcessor(size=SQUARE, image_seq_length=16), words)
    config = tf.PaliGemmaConfig(
        vision_config=vision("siglip_vision_model", vision_use_head=False),
        text_config=text("gemma", words),
        image_token_index=words.image_token_id,
        vocab_size=len(words),
        projection_dim=32,
        hidden_size=32,
    )
    return config, processor


def internvl():
    words = tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=4),
        words,
        tf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=template("<IMG_CONTEXT>"),
    )
    config = tf.InternVLConfig(
        vision_config={**VISION, "image_size": [32, 32], "patch_size": [8, 8]},
        text_config=text("qwen2", words),
        image_token_id=words.context_image_token_id,
    )
    return config, processor


def blip(prefix, language):
    words = tokenizer(["<image>"])
    qformer = [tokenizer()] if prefix == "InstructBlip" else []
    processor = getattr(tf, f"{prefix}Processor")(
        tf.BlipImageProcessor(size=SQUARE), words, *qformer, num_query_tokens=4
    )
    config = getattr(tf, f"{prefix}Config")(
        vision_config={**VISION, "image_size": 32, "patch_size": 8},
        qformer_config={**VISION, "encoder_hidden_size": 32, "vocab_size": len(words)},
        text_config=language(words),
        num_query_tokens=4,
        image_token_index=words.convert_tokens_to_ids("<image>"),
    )
    return config, processor


def blip2_opt():
    return blip("Blip2", lambda words: text("opt", words, ffn_dim=48, word_embed_proj_dim=32))


def blip2_t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    return blip("Blip2", lambda words: {"model_type": "t5", "vocab_size": len(words), "eos_token_id": 2, **sizes})


def instructblip():
    return blip("InstructBlip", lambda words: text("llama", words))


def contrastive(prefix):
    words = tokenizer()
    towers = {
        "text_config": {
            **VISION,
            "vocab_size": len(words),
            "max_position_embeddings": 12,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "pad_token_id": 0,
        },
        "vision_config": {**VISION, "image_size": 32, "patch_size": 8},
    }
    if prefix == "CLIP":
        pixels = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
        return tf.CLIPConfig(**towers, projection_dim=16), tf.CLIPProcessor(pixels, words)
    return tf.SiglipConfig(**towers), tf.SiglipProcessor(tf.SiglipImageProcessor(size=SQUARE), words)


def build(family, seed=0, tower_seed=0, dtype=torch.float32, **options):
    """The model and its processor. Models that share a `tower_seed` share their tower's weights."""
    if family in ("clip", "siglip"):
        config, processor = contrastive("CLIP" if family == "clip" else "Siglip")
        model = tf.AutoModel.from_config(config)
    else:
        config, processor = globals()[family](**options)
        model = tf.AutoModelForImageTextToText.from_config(config)
    # Larger than the stock initialisation, so that the answers depend on the picture.
    for module, module_seed in ((model, 1012 + seed), (model.get_encoder(modality="image"), tower_seed)):
        generator = torch.Generator().manual_seed(module_seed)
        for weight in module.parameters():
            draw = torch.randn(weight.shape, generator=generator)
            weight.data = (
                draw * 1.5 / weight[0].numel() ** 0.5 if weight.ndim > 1 else float((weight == 1).all()) + 0.05 * draw
            )
    return model.to(dtype).eval(), processor
