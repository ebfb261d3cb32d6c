from collections.abc import Sequence
from pathlib import Path

from ..evaluation import EvaluationConfig, evaluate
from ..evaluation.report.table import print_results
from ..evaluation.results.store import process_state
from .parsing import parse

KINDS = [EvaluationConfig]
ALIASES = {"model_name_or_path": "model"}


def run(arguments: Sequence[str]) -> None:
    (config,) = parse("evaluate", KINDS, arguments)
    results, state = evaluate(config), process_state()
    if state.is_main_process:
        print_results(results)
        print(f"Report: {Path(config.output_dir, 'report.html')}")
    state.wait_for_everyone()  # a launcher ends every rank when the first fails
    state.destroy_process_group()
    if results["gate"] and not results["gate"]["passed"]:
        raise SystemExit(1)
