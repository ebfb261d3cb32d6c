"""AdPO's defaults beside the published recipe and FARE, at equal wall time, on a pocket model that names photos.

    python benchmarks/pocket.py --data cifar10/ --output_dir pocket

`--data` holds train.parquet and test.parquet, with `image` and a class `label`. Of the training file, 6,000 photos fit
the pocket model, 1,000 are held out for `--tune`, and the others harden it without labels. Each run is left in
OUTPUT_DIR/NAME, and its seconds and scores in OUTPUT_DIR/summary.json. Run it again to resume.
"""

import argparse
import json
import math
import time
from pathlib import Path

import plain
import torch
from transformers import PrinterCallback, TrainerCallback, set_seed

from trl_adpo import AdPOConfig, AdPOTrainer, evaluate, load_images
from trl_adpo.data import DataOptions, open_source
from trl_adpo.demo.pocket import fit_pocket_model
from trl_adpo.files import new_folder, read_json, require_empty, write_json
from trl_adpo.models.devices import half_precision

FITTING, HELD_OUT = 6000, 1000
BATCH, ANSWER_LENGTH, WARMUP = 16, 12, AdPOConfig.warmup_steps
PUBLISHED_OPTIMIZER = {"adam_beta1": 0.9, "adam_beta2": 0.95, "weight_decay": 1e-4, "max_grad_norm": 0.0}
PGD_10 = {"attack_steps": 10, "attack_step_size": 1 / 255, "epsilon_warmup_steps": 0}
RUNS = {
    "original": {},
    "plain": {"learning_rate": 2.5e-5},
    "fare": {"method": "fare", **PGD_10, **PUBLISHED_OPTIMIZER, "filter_levels": 0, "learning_rate": 6e-5},
    "fare-fast": {"method": "fare", "attack_steps": 2, "learning_rate": 1.8e-4},
    "default": {},
    "default-quarter": {},
}


class Clock(TrainerCallback):
    """Runs the trainer's schedules, for the learning rate and for epsilon, on wall time instead of steps."""

    def __init__(self, seconds):
        self.started, self.budget = time.perf_counter(), seconds
        self.seconds = self.steps = 0

    @property
    def share(self):
        return (time.perf_counter() - self.started) / self.budget

    def set_rate(self, optimizer, peak):
        for group in optimizer.param_groups:
            group["lr"] = peak * max(min(self.share / WARMUP, (1 - self.share) / (1 - WARMUP)), 0)

    def is_up_after_a_step(self):
        """Whether one more step would pass the budget."""
        self.seconds, self.steps = time.perf_counter() - self.started, self.steps + 1
        return self.seconds * (1 + 1 / self.steps) > self.budget

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.set_rate(optimizer, args.learning_rate)
        state.max_steps = math.ceil((state.global_step + 1) / self.share) + 1  # epsilon's warm-up is a share of this

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = self.is_up_after_a_step()


def save(folder, model, processor):
    with new_folder(folder) as scratch:
        model.save_pretrained(scratch)
        processor.save_pretrained(scratch)


def train_plain(original, folder, photos, clock, options, settings):
    model = plain.load(original, settings["learning_rate"], ANSWER_LENGTH, options.bf16)
    for images in plain.batches(photos, BATCH, options.seed):
        clock.set_rate(model.optimizer, settings["learning_rate"])
        model.step(images)
        if clock.is_up_after_a_step():
            break
    save(folder, model.model, model.processor)


def train_ours(original, folder, photos, clock, options, settings):
    args = AdPOConfig(
        str(folder),
        per_device_train_batch_size=BATCH,
        max_completion_length=ANSWER_LENGTH,
        bf16=options.bf16,
        seed=options.seed,
        max_steps=10**7,  # the clock ends the run
        save_strategy="no",
        disable_tqdm=True,
        log_completions=False,
        check_photos=0,  # it would go by the number of steps above
        **{"clean_floor": 0} | settings,  # it would act after the clock has stopped
    )
    trainer = AdPOTrainer(original, args=args, train_dataset=photos, callbacks=[clock])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()


def make(name, options):
    """Leave the model in its folder, and return how long it trained."""
    photos = load_images(options.data / "train.parquet").shuffle(0)
    folder = options.output_dir / name
    require_empty(folder)
    if name == "original":
        rows = photos[:FITTING]
        save(folder, *fit_pocket_model(rows["image"], photos.features["label"].int2str(rows["label"]), steps=1200))
        return {"seconds": 0.0, "steps": 0}
    unlabelled = photos.select(range(FITTING, len(photos) - HELD_OUT)).remove_columns("label")
    set_seed(options.seed)
    # It starts before the model is loaded, so copies and caches count.
    clock = Clock(options.seconds / (4 if name == "default-quarter" else 1))
    train = train_plain if name == "plain" else train_ours
    train(
        str(options.output_dir / "original"),
        folder,
        unlabelled,
        clock,
        options,
        options.recipes[name] | options.settings,
    )
    return {"seconds": round(clock.seconds, 1), "steps": clock.steps}


def score(name, data, options):
    def accuracies(part, epsilon, limit):
        results = evaluate(
            model=options.output_dir / name,
            data=data,
            epsilon=epsilon,
            limit=limit,
            half_precision=options.bf16,
            max_completion_length=ANSWER_LENGTH,
            examples=0,
            output_dir=options.output_dir / "evaluations" / f"{name}-{part}",
        )
        return {row["condition"].removeprefix("quick "): round(row["score"], 2) for row in results["scores"]}

    attacked = accuracies("attacked", [2 / 255, 4 / 255], options.limit)
    return {"clean": accuracies("clean", 0, None)["clean"], "2/255": attacked["2/255"], "4/255": attacked["4/255"]}


def parse(runs, description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=runs, default=list(runs))
    parser.add_argument("--seconds", type=float, default=300, help="Each run's wall time.")
    parser.add_argument("--seed", type=int, default=0, help="For the hardening. The original is always the same.")
    parser.add_argument("--limit", type=int, default=500, help="Photos to attack. Clean accuracy is on all.")
    parser.add_argument("--tune", action="store_true", help="Score on the held-out training photos.")
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON that overrides the runs' settings.")
    options = parser.parse_args()
    options.recipes = runs
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    options.bf16 = half_precision(device) == torch.bfloat16
    return options


def compare(options):
    folder, data = options.output_dir, options.data / "test.parquet"
    load_images(data)  # fail before the training, not after it
    setup = {name: getattr(options, name) for name in ("seconds", "seed", "limit", "tune", "settings", "bf16")}
    setup["threads"] = torch.get_num_threads()
    if not (folder / "setup.json").is_file() or read_json(folder / "setup.json") != setup:
        require_empty(folder)
        write_json(folder / "setup.json", setup)
    if options.tune:
        photos, data = (
            open_source(options.data / "train.parquet", DataOptions()).dataset.shuffle(0),
            folder / "held-out.parquet",
        )
        photos.skip(len(photos) - HELD_OUT).to_parquet(data)

    summary = read_json(folder / "summary.json") if (folder / "summary.json").is_file() else {}
    for name in dict.fromkeys(["original", *options.runs]):
        if name not in summary:
            summary[name] = make(name, options)
            write_json(folder / "summary.json", summary)
        if name in options.runs and "clean" not in summary[name]:
            summary[name] |= score(name, data, options)
            write_json(folder / "summary.json", summary)
        print(name, summary[name], flush=True)


if __name__ == "__main__":
    compare(parse(RUNS, __doc__))
