"""Our APGD beside AutoAttack's, step for step, on a pocket model's class logits.

    pip install pyautoattack==0.2.0
    python benchmarks/apgd_steps.py --model pocket/default --data cifar10/test.parquet

Both start from the same point and maximise the same cross-entropy. The peer is given our rounding to 8 bits, and both
get the model in float64, so that the last bit of a gradient near zero does not decide its sign.
"""

import argparse

import torch
from autoattack import ClassLogits, as_tensors
from datasets import Dataset
from pyautoattack.autopgd_base import APGDAttack
from torch.nn.functional import cross_entropy

from trl_adpo.attacks import apgd, noise


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--limit", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    photos = Dataset.from_parquet(options.data).shuffle(0).take(options.limit)
    classifier = ClassLogits(options.model, photos.features["label"].names).double().eval()
    pictures, labels = as_tensors(photos)
    pictures = pictures.clamp(max=251)  # the peer's range below ends at 256, so neither may reach 255
    start = noise(list(pictures), 4 / 255, range(len(pictures))).pictures
    ours, theirs = [], []

    def logits(levels, visited):
        rounded = levels.detach().round()
        visited.append(rounded.byte())
        return classifier((rounded + (levels - levels.detach())).double() / 255).float()

    def objective(attacked, rows):
        return cross_entropy(logits(torch.stack(attacked), ours), labels, reduction="none")

    found = apgd(objective, list(pictures), 4 / 255, options.steps, start=start)
    # In units of 1/256 its arithmetic is as exact as ours is in levels, so values halfway between two round alike.
    peer = APGDAttack(lambda x: logits(256 * x, theirs), options.steps, eps=4 / 256, device="cpu")
    peer.init_hyperparam(pictures / 256)
    _, _, losses, _ = peer.attack_single_run(pictures / 256, labels, x_init=torch.stack(start) / 256)

    same = (torch.stack(ours) == torch.stack(theirs)).flatten(2).all(2)
    for row in range(len(pictures)):
        best = f"best loss {found.values[row]:.4f}, the peer's {losses[row]:.4f}"
        print(f"photo {row}: the same picture at {same[:, row].sum()} of {len(same)} points; {best}")


if __name__ == "__main__":
    main()
