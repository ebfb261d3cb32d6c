"""Step time and peak memory of AdPO at LLaVA-1.5-7B's shapes, on random weights.

    python benchmarks/llava_7b.py                  # 4-bit, as examples/configs/llava-1.5-7b-4bit.yaml
    python benchmarks/llava_7b.py --compute_only   # the computed budget alone; it needs no GPU
    python benchmarks/llava_7b.py --layers 2       # a shallower language model, to check that budget

The random checkpoint (13 GB at full depth) is written to a temporary folder and loaded as a user's would be.
"""

import argparse
import gc
import math
import tempfile
import threading
from pathlib import Path

import psutil
import torch
from datasets import Dataset
from random_llava import write_random_checkpoint
from transformers import BitsAndBytesConfig, LlavaConfig, LlavaForConditionalGeneration, PrinterCallback

from trl_adpo import AdPOConfig, AdPOTrainer
from trl_adpo.demo.shapes import draw_shapes

GIB = 2**30
PROMPT_TOKENS = 16


def skeleton(layers):
    config = LlavaConfig(image_token_id=4)  # the defaults are LLaVA-1.5-7B's
    config.text_config.num_hidden_layers, config.text_config.vocab_size = layers, 32064
    with torch.device("meta"):
        return LlavaForConditionalGeneration(config)


def computed_budget(model, options):
    """Bytes, with bfloat16 autocast, activation checkpointing and AdamW."""
    vision, text = model.config.vision_config, model.config.text_config
    tower = model.model.vision_tower

    def size(module):
        return sum(weight.numel() for weight in module.parameters())

    decoder, unused = size(model.model.language_model.layers), size(tower.encoder.layers[-1])
    patches, batch = (vision.image_size // vision.patch_size) ** 2 + 1, options.batch_size
    tokens = patches + PROMPT_TOKENS + options.max_completion_length
    tower_states = batch * patches * vision.num_hidden_layers * vision.hidden_size
    pairs = math.ceil(batch / AdPOConfig.pair_every)
    checkpoints = 4 * tower_states * (1 + pairs / batch)  # each layer's float32 input, for attacked and clean pictures
    one_layer = tokens * (32 * text.hidden_size + 8 * text.intermediate_size)  # a row's activations in a decoder layer
    decoder_states = tokens * text.num_hidden_layers * text.hidden_size
    logits = 4 * 4 * options.max_completion_length * text.vocab_size
    row = 2 * decoder_states + 3 * one_layer // 2 + logits
    phases = {
        # The tower keeps about 48 bytes for each channel of a token in a layer, and a bfloat16 copy of its weights.
        "attack": 48 * tower_states + 2 * size(tower) + batch * row,
        "generation": checkpoints + batch * (4 * decoder_states + one_layer // 2),
        "scoring": checkpoints + (batch + pairs) * row,
        "optimizer": 4 * size(tower),
    }
    return {
        "language model": decoder * (4.5 / 8 if options.bits == 4 else options.bits / 8),
        "embeddings, output layer, projector": 2 * (size(model) - decoder - size(tower)),
        "tower, gradients, AdamW": 16 * (size(tower) - unused) + 4 * unused,
        "reference tower": 4 * size(tower),
        f"activations ({max(phases, key=phases.get)})": max(phases.values()),
    }


def peak_memory(trainer, idle):
    """On a GPU, the most that torch reserved. On a CPU, the most that the process grew by."""
    if trainer.args.device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        trainer.train()
        return torch.accelerator.max_memory_reserved()
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            sizes.append(psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    trainer.train()
    done.set()
    return max(sizes) - idle


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bits", type=int, choices=[4, 8, 16], default=4)
    for name, default in {
        "layers": 32,
        "batch_size": 4,
        "attack_steps": AdPOConfig.attack_steps,
        "max_completion_length": 32,
        "steps": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compute_only", action="store_true")
    options = parser.parse_args()
    model = skeleton(options.layers)
    budget = computed_budget(model, options)
    for name, size in {**budget, "total": sum(budget.values())}.items():
        print(f"computed  {name:<38}{size / GIB:6.2f} GiB", flush=True)
    if options.compute_only:
        return

    with tempfile.TemporaryDirectory() as folder:
        write_random_checkpoint(model, Path(folder))
        args = AdPOConfig(
            f"{folder}/out",
            model_init_kwargs={"dtype": "bfloat16"},
            bf16=True,
            activation_checkpointing=True,
            per_device_train_batch_size=options.batch_size,
            attack_steps=options.attack_steps,
            max_completion_length=options.max_completion_length,
            max_steps=options.steps,
            logging_steps=1,
            save_strategy="no",
            log_completions=False,
            check_photos=0,
            disable_tqdm=True,
        )
        four_bit = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        quantization = (
            BitsAndBytesConfig(**{f"load_in_{options.bits}bit": True}, **four_bit) if options.bits < 16 else None
        )
        photos = Dataset.from_dict({"image": [image.resize((500, 375)) for image in draw_shapes(16, 0)[0]]})
        idle = psutil.Process().memory_info().rss
        trainer = AdPOTrainer(folder, args=args, train_dataset=photos, quantization_config=quantization)
        trainer.remove_callback(PrinterCallback)
        gc.collect()
        peak = peak_memory(trainer, idle)

    last = [log for log in trainer.state.log_history if "time/attack" in log][-1]
    phases = {name: last[f"time/{name}"] for name in ("attack", "generation", "scoring")}
    print(f"measured  {f'peak memory ({args.device.type})':<38}{peak / GIB:6.2f} GiB")
    for name, seconds in {**phases, "step": sum(phases.values())}.items():
        print(f"measured  {name:<38}{seconds:6.2f} s")


if __name__ == "__main__":
    main()
