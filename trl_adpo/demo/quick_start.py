"""`trl-adpo demo`: fit a pocket model, harden it, and attack both versions on held-out pictures."""

import json
from pathlib import Path

from datasets import Dataset
from transformers import PrinterCallback, ProgressCallback
from transformers.utils import logging

from ..evaluation import evaluate
from ..evaluation.report.table import print_results
from ..files import Json, new_folder, require_empty, write_json
from ..training import AdPOConfig, AdPOTrainer
from .picture import draw_before_and_after
from .pocket import fit_pocket_model
from .shapes import draw_shapes

RECIPE: Json = {"max_completion_length": 8, "max_steps": 160, "logging_steps": 40}
_FITTING, _TRAINING, _HELD_OUT = 1024, 1024, 100
_HEADLINE = "worst 4/255"


def save_pocket_model(folder: Path, seed: int) -> None:
    with new_folder(folder) as scratch:
        for part in fit_pocket_model(*draw_shapes(_FITTING, 3 * seed), seed=seed):
            part.save_pretrained(scratch)


def training_pictures(seed: int) -> Dataset:
    return Dataset.from_dict({"image": draw_shapes(_TRAINING, 3 * seed + 1)[0]})


def save_held_out_pictures(folder: Path, seed: int) -> Path:
    folder.mkdir(parents=True)
    with (folder / "labels.jsonl").open("w", encoding="utf-8") as labels:
        for index, (image, name) in enumerate(zip(*draw_shapes(_HELD_OUT, 3 * seed + 2), strict=True)):
            image.save(folder / f"{index:03d}.png")
            print(json.dumps({"image": f"{index:03d}.png", "label": name}), file=labels)
    return folder / "labels.jsonl"


class _BarOnly(ProgressCallback):
    def on_log(self, *args: object, **kwargs: object) -> None:
        pass


def run_demo(folder: Path, seed: int = 0, model: str | None = None) -> dict[str, dict[str, float]]:
    require_empty(folder)
    logging.disable_progress_bar()
    original = model or str(folder / "original")
    recipe: Json = RECIPE | ({"max_completion_length": AdPOConfig.max_completion_length} if model else {})
    print(f"1/3 Loading {model}" if model else "1/3 Fitting a pocket LLaVA to name shapes", flush=True)
    if model is None:
        save_pocket_model(folder / "original", seed)

    print("2/3 Hardening its tower with AdPO, on other pictures and without labels", flush=True)
    args = AdPOConfig(
        str(folder / "hardened"), save_strategy="no", disable_tqdm=True, log_completions=False, seed=seed, **recipe
    )
    args.check_photos = 0  # a whole evaluation follows
    trainer = AdPOTrainer(original, args=args, train_dataset=training_pictures(seed), callbacks=[_BarOnly])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()

    print("3/3 Attacking both models on held-out pictures, with APGD aimed at the shape's name", flush=True)
    results = evaluate(
        model=[original, folder / "hardened"],
        data=save_held_out_pictures(folder / "held-out", seed),
        epsilon=[4 / 255, 16 / 255],
        max_completion_length=args.max_completion_length,
        half_precision=True,
        seed=seed,
        output_dir=folder / "evaluation",
    )
    scores = {(row["model"], row["condition"]): row["score"] / 100 for row in results["scores"]}
    summary = {
        name: {"clean": scores[each["label"], "clean"], "attacked": scores[each["label"], _HEADLINE]}
        for name, each in zip(("original", "hardened"), results["models"], strict=True)
    }
    write_json(folder / "summary.json", summary)
    draw_before_and_after(folder, results, summary, _HEADLINE).savefig(folder / "before-after.png", dpi=130)
    (folder / "evaluation" / "report.html").replace(folder / "report.html")

    print()
    print_results(results)
    print(f"{'Accuracy':<10}{'clean':>7}{'attacked at 4/255':>20}")
    for name, row in summary.items():
        print(f"{name:<10}{row['clean']:>7.0%}{row['attacked']:>20.0%}")
    print(f"\nThe hardened model, summary.json and before-after.png are in {folder}. Open {folder / 'report.html'}")
    return summary
