"""The default one-step attack at a large epsilon, with the guard and without, on the demo's pocket model.

    python benchmarks/guard.py --output_dir guard

The first two runs start from the original. The last two go on from the guarded one, so they have robustness to lose.
Each two have the same settings and seed, and are the same run until the guard acts. Run it again to resume.
"""

import argparse
from pathlib import Path

from trl_adpo import AdPOConfig, AdPOTrainer, evaluate
from trl_adpo.demo import quick_start
from trl_adpo.files import read_json, write_json
from trl_adpo.models import load_model

TRAINING_EPSILON, TEST_EPSILONS = 48 / 255, [16 / 255, 32 / 255]
UNGUARDED, CONTINUED = {"max_attack_steps": 1}, {"max_steps": 300, "epsilon_warmup_steps": 0}
RUNS = {  # where each starts, and its settings
    "guarded": ("original", {"max_steps": 600}),
    "unguarded": ("original", {"max_steps": 600, **UNGUARDED}),
    "continued-unguarded": ("guarded", CONTINUED | UNGUARDED),
    "continued-guarded": ("guarded", CONTINUED),
}


def train(name, folder):
    start, settings = RUNS[name]
    if not (summary := folder / f"{name}.json").is_file():
        args = AdPOConfig(
            str(folder / name),
            epsilon=TRAINING_EPSILON,
            max_completion_length=8,
            logging_steps=50,
            log_completions=False,
            disable_tqdm=True,
            **settings,
        )
        original, pictures = load_model(str(folder / "original")), quick_start.training_pictures(0)
        trainer = AdPOTrainer(folder / start, original, args, train_dataset=pictures)
        seconds = trainer.train(any((folder / name).glob("checkpoint-*"))).metrics["train_runtime"]
        trainer.save_model()
        logs = trainer.state.log_history
        write_json(
            summary,
            {
                "seconds": round(seconds),
                "seconds of checks": round(trainer.monitor.seconds),
                "answers changed at the end": [log["attack/changed"] for log in logs if "loss" in log][-1],
                "lengthened at": trainer.history.guard.lengthened_at,
                "shares": {log["step"]: round(log["attack/share"], 2) for log in logs if "attack/share" in log},
            },
        )
    return read_json(summary)


def score(name, options):
    results = evaluate(
        model=options.output_dir / name,
        data=options.output_dir / "held-out" / "labels.jsonl",
        epsilon=TEST_EPSILONS,
        protocol=options.protocol,
        limit=options.limit,
        half_precision=True,
        max_completion_length=8,
        examples=0,
        output_dir=options.output_dir / "evaluations" / f"{name}-{options.protocol}-{options.limit}",
    )
    rows = [row for row in results["scores"] if row["attack"] in ("clean", "worst")]
    scores = {row["condition"]: "{:.0f} [{:.0f}, {:.0f}]".format(row["score"], *row["interval"]) for row in rows}
    return scores | {"flags": [flag["kind"] for flag in results["flags"]]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--protocol", default="standard")
    parser.add_argument("--limit", type=int, default=48, help="Held-out drawings to score.")
    options = parser.parse_args()
    if not (options.output_dir / "original").is_dir():
        quick_start.save_pocket_model(options.output_dir / "original", 0)
    if not (options.output_dir / "held-out").is_dir():
        quick_start.save_held_out_pictures(options.output_dir / "held-out", 0)
    for name in options.runs:
        print(name, train(name, options.output_dir), flush=True)
    for name in options.runs:
        print(name, score(name, options), flush=True)


if __name__ == "__main__":
    main()
