"""The time and memory that a long data file costs before the first step or score.

    python benchmarks/rows.py --model demo/original --rows 200000 2000000

Each figure is of one command in a process of its own, after its imports. Every row has its own photo name.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from pathlib import Path

from trl_adpo import AdPOConfig, AdPOTrainer, evaluate, load_images
from trl_adpo.demo.shapes import SHAPES, draw_shapes

_NAMES_A_FOLDER = 2000
_WORDS = [f"{first}{second}le" for first in "bcdfghlmnprst" for second in ("ab", "id", "ott", "ump", "ang", "ick")]
LABELS = {
    "captions": lambda chance: {"caption": " ".join(chance.choices(_WORDS, k=10))},
    "vqa": lambda chance: {"question": " ".join(chance.choices(_WORDS, k=6)), "answer": chance.choice(_WORDS)},
    "classes": lambda chance: {"label": chance.choice(SHAPES)},
}


def write(folder, task, rows):
    chance = random.Random(0)
    with (path := folder / f"{task}-{rows}.jsonl").open("w") as file:
        for index in range(rows):
            name = "{}/{}.png".format(*divmod(index, _NAMES_A_FOLDER))
            print(json.dumps({"image": name, **LABELS[task](chance)}), file=file)
    return path


def measure(command, model, data):
    started, output = time.perf_counter(), data.with_suffix(f".{command}")
    if command == "evaluate":
        evaluate(model=model, data=data, limit=2, output_dir=output)
    else:
        args = AdPOConfig(
            output,
            max_steps=1,
            per_device_train_batch_size=2,
            save_strategy="no",
            log_completions=False,
            check_photos=0,
        )
        AdPOTrainer(model, args=args, train_dataset=load_images(data)).train()
    peak, size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, data.stat().st_size / 2**20
    print(
        f"| {data.stem} | {size:.0f} MiB | {command} | {time.perf_counter() - started:.1f} s | {peak:.0f} MiB |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[20, 200_000, 2_000_000])
    parser.add_argument("--tasks", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--commands", nargs="+", choices=["evaluate", "train"], default=["evaluate", "train"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "0").mkdir()
        for index, image in enumerate(draw_shapes(_NAMES_A_FOLDER, 0)[0]):
            image.save(Path(name, "0", f"{index}.png"))
        for number in range(1, max(options.rows) // _NAMES_A_FOLDER + 1):
            os.symlink("0", Path(name, str(number)))  # noqa: PTH211
        for task in options.tasks:
            for rows in options.rows:
                data = write(Path(name), task, rows)
                for command in options.commands:
                    process = multiprocessing.get_context("spawn").Process(
                        target=measure, args=(command, options.model, data)
                    )
                    process.start()
                    process.join()


if __name__ == "__main__":
    main()
