"""Seconds a training step at the paper's shapes, beside plain.py: ViT-L/14 under a 450M language model.

    python benchmarks/step.py

The weights are random and every answer has the same length. It runs on a GPU if there is one. All three recipes use a
float32 tower under bfloat16 autocast, a bfloat16 language model, and no activation checkpointing. On a device that only
emulates bfloat16, they use float32 throughout.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import plain
import torch
import yaml
from datasets import Dataset
from random_llava import write_random_checkpoint
from transformers import (
    AutoProcessor,
    GenerationConfig,
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    PrinterCallback,
    TrainerCallback,
)

from trl_adpo import AdPOConfig, AdPOTrainer
from trl_adpo.demo.shapes import draw_shapes
from trl_adpo.models.devices import half_precision

PHASES = ("attack", "generation", "scoring")
PAPER = Path(__file__).parents[1] / "examples/configs/paper.yaml"
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
BF16 = half_precision(DEVICE) == torch.bfloat16
DTYPE = "bfloat16" if BF16 else "float32"
SIDE = 224
RECIPES = {"paper.yaml": yaml.safe_load(PAPER.read_text()), "defaults": {}}


def write_model(folder, options):
    sizes = {"hidden_size": 1536, "intermediate_size": 3072, "num_attention_heads": 12, "num_key_value_heads": 3}
    language = LlamaConfig(**sizes, num_hidden_layers=options.layers or 20, tie_word_embeddings=True)
    config = LlavaConfig(text_config=language, image_token_id=4, tie_word_embeddings=True)
    config.vision_config.image_size = SIDE
    config.vision_config.num_hidden_layers = options.layers or 24
    with torch.device("meta"):
        skeleton = LlavaForConditionalGeneration(config)
    write_random_checkpoint(skeleton, folder)
    GenerationConfig(min_new_tokens=options.answer_length, eos_token_id=2, pad_token_id=0).save_pretrained(folder)


def now():
    """On one CPU thread it is the time of this process, which other jobs disturb less than the clock's."""
    torch.get_device_module(DEVICE).synchronize()
    return time.process_time() if DEVICE.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def time_plain(folder, photos, options):
    model = LlavaForConditionalGeneration.from_pretrained(folder, dtype=DTYPE).to(DEVICE)
    recipe = plain.PlainAdPO(model, AutoProcessor.from_pretrained(folder), 1e-5, options.answer_length, bf16=BF16)
    batches = plain.batches(photos, options.batch_size, seed=0)
    recipe.step(next(batches))
    recipe.seconds.clear()
    started = now()
    for _ in range(options.steps):
        recipe.step(next(batches))
    return {name: seconds / options.steps for name, seconds in {**recipe.seconds, "step": now() - started}.items()}


class StepEnds(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *args, **kwargs):
        self.times.append(now())


def time_ours(folder, photos, options, settings):
    shared = {
        "per_device_train_batch_size": options.batch_size,
        "gradient_accumulation_steps": 1,
        "max_completion_length": options.answer_length,
        "max_steps": options.steps + 1,
        "epsilon": plain.EPSILON,
    }
    args = AdPOConfig(
        str(folder / "out"),
        model_init_kwargs={"dtype": DTYPE},
        bf16=BF16,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        log_completions=False,
        check_photos=0,
        disable_tqdm=True,
        **(settings | shared),
    )
    ends = StepEnds()
    trainer = AdPOTrainer(str(folder), args=args, train_dataset=photos, callbacks=[ends])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    logs = [log for log in trainer.state.log_history if "time/attack" in log][1:]
    totals = {phase: sum(log[f"time/{phase}"] for log in logs) for phase in PHASES}
    return {name: total / options.steps for name, total in {**totals, "step": ends.times[-1] - ends.times[0]}.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch_size", type=int, default=4 if DEVICE.type == "cpu" else 16)
    parser.add_argument("--steps", type=int, default=2 if DEVICE.type == "cpu" else 10, help="After one to warm up.")
    parser.add_argument("--answer_length", type=int, default=32)
    parser.add_argument("--layers", type=int, help="Make both parts this shallow, for a quick check.")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    options = parser.parse_args()

    drawings = draw_shapes(options.batch_size * (options.steps + 1), 0)[0]
    photos = Dataset.from_dict({"image": [drawing.resize((SIDE, SIDE)) for drawing in drawings]})
    rows = {}
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name), options)
        rows["plain.py"] = time_plain(Path(name), photos, options)
        for recipe in options.recipes:
            gc.collect()
            rows[recipe] = time_ours(Path(name), photos, options, RECIPES[recipe])

    print(f"{DEVICE}, {DTYPE}, batch {options.batch_size}. A step also holds reading the photos and the optimizer.")
    print(f"{'':<12}" + "".join(f"{column:>12}" for column in (*PHASES, "step", "speed-up")))
    for recipe, seconds in rows.items():
        cells = [*(seconds[column] for column in (*PHASES, "step")), rows["plain.py"]["step"] / seconds["step"]]
        print(f"{recipe:<12}" + "".join(f"{cell:>12.2f}" for cell in cells))


if __name__ == "__main__":
    main()
