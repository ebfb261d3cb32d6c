"""The defaults beside the published recipe, for the same number of steps, on a pocket model that names photos.

    python benchmarks/recipes.py --data cifar10/ --output_dir recipes

`--data` holds train.parquet and test.parquet, with `image` and a class `label`. The pocket model is fitted on 6,000
training photos and hardened, without labels, on the others.
"""

import argparse
from pathlib import Path

from trl_adpo import AdPOConfig, AdPOTrainer, evaluate, load_images
from trl_adpo.demo.pocket import fit_pocket_model
from trl_adpo.evaluation.table import print_results

FITTING = 6000
PAPER = {"chosen_from": "policy", "mask_ties": False, "feature_weight": 0}
RECIPES = {"paper": PAPER, "no-feature-term": {"feature_weight": 0}, "default": {}}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()

    photos, original = load_images(options.data / "train.parquet").shuffle(0), options.output_dir / "original"
    rows = photos[:FITTING]
    for part in fit_pocket_model(rows["image"], photos.features["label"].int2str(rows["label"]), steps=1200):
        part.save_pretrained(original)
    for name in options.recipes:
        shared = {"max_steps": options.steps, "max_completion_length": 8, "bf16": options.bf16, "logging_steps": 50}
        args = AdPOConfig(str(options.output_dir / name), save_strategy="no", **shared, **RECIPES[name])
        trainer = AdPOTrainer(str(original), args=args, train_dataset=photos.skip(FITTING))
        trainer.train()
        trainer.save_model()
    results = evaluate(
        model=[options.output_dir / name for name in ("original", *options.recipes)],
        data=options.data / "test.parquet",
        limit=options.limit,
        max_completion_length=8,
        output_dir=options.output_dir / "evaluation",
    )
    print_results(results)


if __name__ == "__main__":
    main()
