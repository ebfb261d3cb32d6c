"""What each step adds to the logs: metrics, running totals, and sample answers for the terminal and the loggers."""

import html
import json
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from ..files import atomic_file, writing
from ..terminal import plain
from .attack import Rises, TrainingAttack
from .methods import Method
from .rows import Rows

if TYPE_CHECKING:
    from .trainer import AdPOTrainer

_COLUMNS = ("prompt", "chosen", "rejected")
_COMPLETIONS = "completions.jsonl"


@dataclass(frozen=True)
class StepReport:
    """One rank's part of one batch."""

    metrics: dict[str, float]
    samples: list[dict[str, str]]
    tokens: int
    skipped: int
    rises: list[Rises]

    @classmethod
    def of(
        cls, method: Method, batch: object, rows: Rows | None, attack: TrainingAttack, metrics: dict[str, float]
    ) -> "StepReport":
        if rows is not None and not rows.readable:
            return cls({}, [], 0, len(rows.slots), [])
        count, skipped = (len(rows.readable), len(rows.slots) - len(rows.readable)) if rows else (1, 0)
        metrics = metrics | {"attack/faulty": attack.faulty / count, "attack/steps": attack.steps}
        return cls(metrics, method.samples(batch), method.tokens(batch), skipped, attack.rises)


class StepLog:
    def __init__(self, trainer: "AdPOTrainer") -> None:
        self.trainer = trainer
        self.samples: list[dict[str, str]] = []  # the latest
        self._tokens = self._skipped = 0
        self._are_shown = True

    def begin(self, checkpoint: Path | None) -> None:
        """A resumed run's totals go on, and the sample answers from after its checkpoint are dropped."""
        state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME) if checkpoint else TrainerState()
        last: dict[str, int] = next((log for log in reversed(state.log_history) if "num_tokens" in log), {})
        self._tokens, self._skipped = last.get("num_tokens", 0), last.get("skipped_images", 0)
        path = Path(self.trainer.args.output_dir, _COMPLETIONS)
        if checkpoint and self.trainer.is_world_process_zero() and path.is_file():
            with atomic_file(path) as scratch, path.open("rb") as old, scratch.open("wb") as new:
                new.writelines(line for line in old if line.endswith(b"\n") and _step(line) <= state.global_step)

    def add(self, report: StepReport) -> None:
        self.trainer.record_metrics(report.metrics)
        self._tokens, self._skipped = self._tokens + report.tokens, self._skipped + report.skipped
        if report.samples:
            self.samples, self._are_shown = report.samples, False

    def add_times(self, seconds: dict[str, float]) -> None:
        attack, generation = seconds["attack"], seconds["generation"]
        self.trainer.record_metrics(
            {
                "time/attack": attack,
                "time/generation": generation,
                "time/scoring": seconds["step"] - attack - generation,
            }
        )

    def totals(self) -> dict[str, float]:
        return {"num_tokens": self._tokens, "skipped_images": self._skipped}

    def show_samples(self) -> None:
        args, step = self.trainer.args, self.trainer.state.global_step
        were_shown, self._are_shown = self._are_shown, True
        if were_shown or not args.log_completions or not self.trainer.is_world_process_zero():
            return
        print_samples(self.samples[: args.num_completions_to_print], f"Step {step}")
        with writing(Path(args.output_dir)), Path(args.output_dir, _COMPLETIONS).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": step, **sample}) + "\n" for sample in self.samples)
        rows = [[step, *(sample[column] for column in _COLUMNS)] for sample in self.samples]
        for tracker in map(import_module, {"wandb", "trackio"} & set(args.report_to)):
            tracker.log({"completions": tracker.Table(columns=["step", *_COLUMNS], data=rows)})
        for callback in self.trainer.callback_handler.callbacks:
            if writer := getattr(callback, "tb_writer", None):
                writer.add_text("completions", f"<pre>{html.escape(json.dumps(self.samples, indent=1))}</pre>", step)


def print_samples(samples: list[dict[str, str]], title: str) -> None:
    table = Table("Prompt", "Chosen (clean)", "Rejected (attacked)", title=title, show_lines=True)
    for sample in samples:
        table.add_row(*(plain(sample[column]) for column in _COLUMNS))
    if samples:
        Console().print(table)


def _step(line: bytes) -> int:
    with suppress(ValueError, KeyError, TypeError):  # a line that is not ours stays
        return int(json.loads(line)["step"])
    return 0
