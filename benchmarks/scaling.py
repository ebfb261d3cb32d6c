"""What must not grow: memory over training steps and over evaluated photos, and start-up time over files.

python benchmarks/scaling.py --model demo/original
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import psutil
from transformers import PrinterCallback, TrainerCallback

from trl_adpo import AdPOConfig, AdPOTrainer, evaluate, load_images
from trl_adpo.demo.shapes import draw_shapes

_DISTINCT = 100


def resident():
    return f"{psutil.Process().memory_info().rss / 2**20:.0f} MiB"


class Watch(TrainerCallback):
    def __init__(self):
        self.started = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            print(f"first step done {time.perf_counter() - self.started:.1f} s after load_images was called")
        elif state.global_step in (20, 100, 200):
            print(f"step {state.global_step}: {resident()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--files", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "photos").mkdir()
        for index, image in enumerate(draw_shapes(_DISTINCT, 0)[0]):
            image.resize((320, 240)).save(folder / "photos" / f"{index}.jpg")
        for index in range(_DISTINCT, options.files):
            os.link(folder / "photos" / f"{index % _DISTINCT}.jpg", folder / "photos" / f"{index}.jpg")

        watch = Watch()
        quiet = {"save_strategy": "no", "log_completions": False, "disable_tqdm": True}
        args = AdPOConfig(
            folder / "out", max_steps=200, attack_steps=1, per_device_train_batch_size=2, check_photos=0, **quiet
        )
        trainer = AdPOTrainer(options.model, args=args, train_dataset=load_images(folder / "photos"), callbacks=[watch])
        trainer.remove_callback(PrinterCallback)
        trainer.train()

        for limit in (64, 512):
            settings = {"epsilon": "4/255", "steps": 1, "max_completion_length": 8, "batch_size": 16, "limit": limit}
            evaluate(model=options.model, data=folder / "photos", output_dir=folder / str(limit), **settings)
            print(f"after evaluating {limit} photos: {resident()}", flush=True)


if __name__ == "__main__":
    main()
