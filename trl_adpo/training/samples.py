"""Sample answers, for the terminal, the output folder and the loggers that take text."""

import html
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ..terminal import plain

COLUMNS = ("prompt", "chosen", "rejected")


def log_samples(samples: list[dict[str, str]], step: int, args: Any, callbacks: list[Any]) -> None:
    table = Table("Prompt", "Chosen (clean)", "Rejected (attacked)", title=f"Step {step}", show_lines=True)
    for sample in samples[: args.num_completions_to_print]:
        table.add_row(*(plain(sample[column]) for column in COLUMNS))
    if table.row_count:
        Console().print(table)

    with Path(args.output_dir, "completions.jsonl").open("a", encoding="utf-8") as file:
        file.writelines(json.dumps({"step": step, **sample}) + "\n" for sample in samples)

    rows = [[step, *(sample[column] for column in COLUMNS)] for sample in samples]
    for name in {"wandb", "trackio"} & set(args.report_to):
        tracker = __import__(name)
        tracker.log({"completions": tracker.Table(columns=["step", *COLUMNS], data=rows)})
    for callback in callbacks:
        if writer := getattr(callback, "tb_writer", None):
            writer.add_text("completions", f"<pre>{html.escape(json.dumps(samples, indent=1))}</pre>", step)
