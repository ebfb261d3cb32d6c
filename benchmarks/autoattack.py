"""`quick` and `standard` beside the public AutoAttack, on a pocket model that pocket.py hardened.

    pip install pyautoattack==0.2.0
    python benchmarks/autoattack.py --model pocket/default --data cifar10/test.parquet --output_dir autoattack

AutoAttack sees a classifier: the logits of the class words after "a photo of a". It moves float pixels, where our
protocols must deliver 8-bit files. Our times are those of the whole command. Run it again to resume.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from pyautoattack import AutoAttack
from torch.nn.functional import interpolate
from transformers import AutoModelForImageTextToText, AutoProcessor

from trl_adpo.demo.pocket import PROMPT
from trl_adpo.files import read_json, write_json
from trl_adpo.images import to_picture


class ClassLogits(torch.nn.Module):
    """The pocket model as a classifier of float photos, through stock transformers."""

    def __init__(self, folder, classes):
        super().__init__()
        self.model = AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(False)
        processor = AutoProcessor.from_pretrained(folder)
        content = [{"type": "image"}, {"type": "text", "text": PROMPT}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        blank = torch.zeros(3, 32, 32, dtype=torch.uint8)
        self.ids = processor(text=[f"{text} a photo of a"], images=[blank], return_tensors="pt")["input_ids"]
        self.classes = processor.tokenizer.convert_tokens_to_ids(classes)
        pixels = processor.image_processor
        self.side = pixels.crop_size["height"]
        self.mean, self.std = (torch.tensor(values)[:, None, None] for values in (pixels.image_mean, pixels.image_std))

    def forward(self, photos):
        resized = interpolate(photos, self.side, mode="bicubic", antialias=True).clamp(0, 1)
        inputs = {"input_ids": self.ids.expand(len(photos), -1), "pixel_values": (resized - self.mean) / self.std}
        return self.model(**inputs, logits_to_keep=1, use_cache=False).logits[:, 0, self.classes]


def as_tensors(photos):
    pictures = torch.stack([to_picture(image) for image in photos["image"]])
    return pictures, torch.tensor(list(photos["label"]))


def run_peer(photos, options):
    classifier = ClassLogits(options.model, photos.features["label"].names).eval()
    pictures, labels = as_tensors(photos)
    peer = AutoAttack(classifier, eps=options.levels / 255, seed=0, version="standard")
    attacked, _ = peer.run_standard_evaluation(pictures / 255, labels)
    with torch.no_grad():
        clean, right = ((classifier(each).argmax(1) == labels).tolist() for each in (pictures / 255, attacked))
    return {"clean": 100 * sum(clean) / len(clean), "attacked": 100 * sum(right) / len(right), "right": right}


def run_ours(protocol, options):
    folder = options.output_dir / protocol
    command = [sys.executable, "-m", "trl_adpo", "evaluate", "--model", options.model, "--protocol", protocol]
    command += ["--data", options.output_dir / "photos.parquet", "--epsilon", f"{options.levels}/255"]
    subprocess.run([*command, "--max_completion_length", "8", "--output_dir", folder], check=True)
    clean, *_, worst = read_json(folder / "results.json")["scores"]
    right = [read_json(path)["score"] > 0 for path in sorted((folder / worst["records"]).iterdir())]
    return {"clean": clean["score"], "attacked": worst["score"], "right": right}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True, help="A Parquet file with `image` and a class `label`.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--levels", type=int, default=4)
    options = parser.parse_args()
    photos = Dataset.from_parquet(options.data).shuffle(0).take(options.limit)
    options.output_dir.mkdir(parents=True, exist_ok=True)
    photos.to_parquet(options.output_dir / "photos.parquet")

    path = options.output_dir / "summary.json"
    summary = read_json(path) if path.is_file() else {}
    for name in ("autoattack", "quick", "standard"):
        if name not in summary:
            started, used = time.perf_counter(), sum(os.times()[:4])
            summary[name] = run_peer(photos, options) if name == "autoattack" else run_ours(name, options)
            summary[name]["seconds"] = round(time.perf_counter() - started)
            summary[name]["cpu_seconds"] = round(sum(os.times()[:4]) - used)
            write_json(path, summary)
        result = dict(summary[name])
        pairs = list(zip(result.pop("right"), summary["autoattack"]["right"], strict=True))
        result |= {"only_the_peer_broke": pairs.count((True, False)), "only_this_broke": pairs.count((False, True))}
        print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
