"""How often a step would wait for a GPU or copy to it, counted on a CPU.

    python benchmarks/syncs.py --model MODEL

A tensor counts as on the device if it comes from a weight or was sent there. Reading it on the host is a wait, and so
is a copy either way, unless it is queued with `non_blocking`. Each is put down to the package whose code asked for it.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from datasets import Dataset
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trl_adpo import AdPOConfig, AdPOTrainer, attack
from trl_adpo.demo.shapes import draw_shapes
from trl_adpo.models import load_vlm

READS = {
    "item",
    "tolist",
    "numpy",
    "nonzero",
    "equal",
    "masked_select",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
DEVICE = torch.device("cpu", 0)  # what a tensor on the device reports, to tell a move there from a move to the host


def is_there(value):
    return isinstance(value, torch.nn.Parameter) or getattr(value, "is_there", False)


class Counting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def count(self, kind="waits"):
        frame = sys._getframe(2)
        while "/torch/" in frame.f_code.co_filename:
            frame = frame.f_back
        self.counts[frame.f_globals["__name__"].partition(".")[0] + f" {kind}"] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        given = tree_leaves((args, kwargs))
        result, there = function(*args, **kwargs), any(map(is_there, given))
        if there and name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if isinstance(result, torch.device) else False
        places = [each for each in given if isinstance(each, torch.device) or (isinstance(each, str) and each == "cpu")]
        if name == "cpu" or places:
            was_there, there = is_there(args[0]) if args else False, places == [DEVICE]
            if name in ("to", "cpu", "tensor", "as_tensor") and was_there != there:
                self.count("queued copies" if kwargs.get("non_blocking") else "waits")
                result = result.clone()
            elif name in ("to", "cpu"):
                return result
        elif there and name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            if any(isinstance(each, list) or getattr(each, "dtype", None) == torch.bool for each in indices):
                self.count()
        elif there and name in READS:
            self.count()
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and there:
                each.is_there = True
        return result


def training_step(model, images):
    class Counted(AdPOTrainer):
        def training_step(self, *args, **kwargs):
            with Counting() as mode:
                loss = super().training_step(*args, **kwargs)
            counts.append(mode.counts)
            return loss

    counts = []
    with tempfile.TemporaryDirectory() as folder:
        args = AdPOConfig(folder, max_steps=2, max_completion_length=8, save_strategy="no", disable_tqdm=True)
        args.check_photos = 0
        Counted(model, args=args, train_dataset=Dataset.from_dict({"image": images})).train()
    return counts[-1]


def attack_step(model, images):
    vlm, counts = load_vlm(str(model)), []
    for steps in (2, 12):
        with Counting() as mode:
            attack(vlm, images, "output", steps=steps, max_completion_length=8)
        counts.append(mode.counts)
    return {name: round(count / 10, 1) for name, count in (counts[1] - counts[0]).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    model, images = parser.parse_args().model, draw_shapes(8, 0)[0]
    print("A training step of 8 rows:", dict(training_step(model, images)))
    print("An attack step on 8 photos:", attack_step(model, images))


if __name__ == "__main__":
    main()
