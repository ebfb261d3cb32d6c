"""The time and memory of an attack on a 48-megapixel photo, beside the same photo at 512 px.

    python benchmarks/large_photo.py --model MODEL --photo photo.jpg

Each runs in a process of its own. A step's time is the difference between a long attack and a short one.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from trl_adpo import attack
from trl_adpo.images import read_image, to_picture
from trl_adpo.models import load_vlm

SIZES, SHORT, PROMPT = [(512, 384), (8000, 6000)], 2, "What is the content of the image?"


def measure(options, size):
    vlm, image, seconds = load_vlm(options.model, do_image_splitting=False), read_image(options.photo).resize(size), []
    for steps in (SHORT, SHORT, SHORT + options.steps):
        started = time.process_time()
        (attacked,) = attack(vlm, [image], "output", "4/255", steps=steps, prompt=PROMPT, max_completion_length=8)
        seconds.append(time.process_time() - started)
    with torch.no_grad():
        encodings = vlm.view([to_picture(image), to_picture(attacked)], [PROMPT] * 2)
        clean, moved = vlm.score(encodings, vlm.generate(encodings[:1], 8) * 2).log_probs.sum(1).tolist()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    step = (seconds[2] - seconds[1]) / options.steps
    return f"{size}: {step:.3f} s a step, {seconds[2]:.1f} s in all, {peak:.1f} GiB, loss up by {clean - moved:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--photo", required=True)
    parser.add_argument("--steps", type=int, default=98)
    options = parser.parse_args()
    for size in SIZES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(measure, options, size).result(), flush=True)


if __name__ == "__main__":
    main()
