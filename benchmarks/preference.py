"""What Eq. 4 is worth: pocket.py's comparison on answers of three facts, with the preference term varied.

    python benchmarks/preference.py --data cifar10/ --output_dir preference --seconds 120

Each photo is upright or sideways, and in colour or in grey, as in "a photo of a cat sideways in grey". An answer
is right if all three facts are. It takes pocket.py's flags, and pocket_report.py makes its table.
"""

import numpy as np
import pocket
from datasets import Dataset

from trl_adpo import load_images

RUNS = {
    "original": {},
    "no-pairs": {"pair_every": 0},
    "every-4": {"pair_every": 4},
    "every-1": {"pair_every": 1},
    "beta-1": {"pair_every": 4, "beta": 1.0},
    "ipo": {"pair_every": 4, "loss_type": ["ipo"]},
    "kto": {"pair_every": 4, "loss_type": ["kto"]},
    "simpo": {"pair_every": 4, "loss_type": ["simpo"], "beta": 2.0},
}


def with_three_facts(path):
    photos, chance, rows = load_images(path), np.random.default_rng(0), []
    for image, name in zip(photos["image"], photos.features["label"].int2str(photos["label"]), strict=True):
        tone, pose = chance.choice(["colour", "grey"]), chance.choice(["upright", "sideways"])
        image = (image.convert("L") if tone == "grey" else image).convert("RGB").rotate(90 * (pose == "sideways"))
        rows.append({"image": image, "label": f"{name} {pose} in {tone}"})
    return Dataset.from_list(rows).class_encode_column("label")


def main():
    options = pocket.parse(RUNS, __doc__)
    made = options.output_dir.with_name(f"{options.output_dir.name}-data")
    for name in ("train.parquet", "test.parquet"):
        if not (made / name).exists():
            with_three_facts(options.data / name).to_parquet(made / name)
    options.data = made
    pocket.compare(options)


if __name__ == "__main__":
    main()
