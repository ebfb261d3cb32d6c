"""One-step training at a large epsilon, with the guard and without, on the demo's pocket model.

    python benchmarks/guard.py --output_dir guard

Both runs have the same settings and seed, so they are the same run until the guard acts. Each kept checkpoint is scored
on held-out drawings. Run it again to resume.
"""

import argparse
import json
from pathlib import Path

from trl_adpo import AdPOConfig, AdPOTrainer, evaluate
from trl_adpo.demo import quick_start
from trl_adpo.files import read_json, write_json
from trl_adpo.models import load_model

RUNS = {"unguarded": {"max_attack_steps": 1}, "guarded": {}}


def train(name, options):
    folder = options.output_dir / name
    if not (summary := options.output_dir / f"{name}.json").is_file():
        args = AdPOConfig(
            str(folder),
            epsilon=options.epsilon,
            max_steps=options.steps,
            save_steps=options.save_steps,
            logging_steps=50,
            max_completion_length=8,
            bf16=True,
            seed=options.seed,
            log_completions=False,
            disable_tqdm=True,
            **RUNS[name] | options.settings,
        )
        original = load_model(str(options.output_dir / "original"))
        pictures = quick_start.training_pictures(0)
        trainer = AdPOTrainer(options.output_dir / "start", original, args=args, train_dataset=pictures)
        seconds = trainer.train(any(folder.glob("checkpoint-*"))).metrics["train_runtime"]
        shares = {
            log["step"]: round(log["attack/share"], 2) for log in trainer.state.log_history if "attack/share" in log
        }
        times = {"seconds": round(seconds), "seconds of checks": round(trainer.monitor.seconds)}
        write_json(summary, times | {"lengthened at": trainer.history.guard.lengthened_at, "shares": shares})
    return read_json(summary)


def score(name, step, options):
    results = evaluate(
        model=options.output_dir / name / f"checkpoint-{step}",
        base_model=options.output_dir / "original",
        data=options.output_dir / "held-out" / "labels.jsonl",
        epsilon=options.test_epsilon,
        protocol=options.protocol,
        limit=options.limit,
        max_completion_length=8,
        examples=0,
        output_dir=options.output_dir / "evaluations" / f"{name}-{step}-{options.protocol}-{options.limit}",
    )
    rows = (row for row in results["scores"] if row["attack"] in ("clean", "worst"))
    return {
        row["condition"]: f"{row['score']:.0f} [{row['interval'][0]:.0f}, {row['interval'][1]:.0f}]" for row in rows
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--epsilon", default="48/255")
    parser.add_argument("--test_epsilon", nargs="+", default=["16/255"])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--save_steps", type=int, default=100)
    parser.add_argument("--scored_steps", type=int, nargs="*", default=[200, 600])
    parser.add_argument("--protocol", default="standard")
    parser.add_argument("--limit", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON that overrides both runs' settings.")
    options = parser.parse_args()
    if not (options.output_dir / "original").is_dir():
        quick_start.save_pocket_model(options.output_dir / "original", 0)
    if not (options.output_dir / "held-out").is_dir():
        quick_start.save_held_out_pictures(options.output_dir / "held-out", 0)
    for name in options.runs:
        print(name, train(name, options), flush=True)
        for step in options.scored_steps:
            print(name, step, score(name, step, options), flush=True)


if __name__ == "__main__":
    main()
