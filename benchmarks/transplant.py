"""Does a tower hardened under one language model protect another, larger one?

trl-adpo demo --output_dir demo && python benchmarks/transplant.py --demo demo --output_dir transplanted
"""

import argparse
from pathlib import Path

from trl_adpo import evaluate, transplant
from trl_adpo.demo.pocket import fit_pocket_model
from trl_adpo.demo.shapes import draw_shapes
from trl_adpo.evaluation.report.table import print_results
from trl_adpo.files import require_empty


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    options = parser.parse_args()
    require_empty(options.output_dir)
    larger, hardened = options.output_dir / "larger", options.output_dir / "transplanted"
    # Three times as wide and twice as deep as the demo's, and fitted on other pictures.
    for part in fit_pocket_model(*draw_shapes(1024, seed=1000), width=192, layers=4, seed=1):
        part.save_pretrained(larger)
    transplant(options.demo / "hardened", larger, hardened)
    results = evaluate(
        model=[larger, hardened],
        data=options.demo / "held-out" / "labels.jsonl",
        epsilon="4/255",
        steps=50,
        max_completion_length=8,
        output_dir=options.output_dir / "evaluation",
    )
    print_results(results)


if __name__ == "__main__":
    main()
