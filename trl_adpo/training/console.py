"""What a run shows on the terminal. Loggers get every metric, and a person gets the few that matter."""

from rich.console import Console
from rich.table import Table
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from ..attacks.budget import levels
from ..files import Json
from ..shipping.card import check_notes

_SHOWN = {
    "loss": "loss {:.4g}",
    "learning_rate": "rate {:.2g}",
    "attack/changed": "answers changed {:.0%}",
    "drift/clean": "clean drift {:.2f}",
    "check/clean": "check: clean {:.1f}",
    "check/attacked": "attacked {:.1f}",
    "train_loss": "mean loss {:.4g}",
    "train_runtime": "{:.0f} s in all",
}
_SHOWN_IF_ANY = {"attack/faulty": "faulty attacks {:.0%}", "skipped_images": "rows skipped {:.0f}"}


def log_line(logs: dict[str, float], state: TrainerState) -> str:
    parts = [shape.format(logs[name]) for name, shape in _SHOWN.items() if name in logs]
    parts += [shape.format(logs[name]) for name, shape in _SHOWN_IF_ANY.items() if logs.get(name)]
    scores = {name: value for name, value in logs.items() if name.endswith(("clean_score", "attacked_score"))}
    parts += [f"{name} {value:.1f}" for name, value in scores.items()]
    return f"step {state.global_step}/{state.max_steps}: {', '.join(parts) or logs}"


class _ShortLines:
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        if state.is_world_process_zero:
            tqdm.write(log_line(logs, state))


class ShortProgress(_ShortLines, ProgressCallback):
    """Trainer's progress bar, with short lines."""


class ShortPrinter(_ShortLines, PrinterCallback):
    """Trainer's printer, with short lines."""


def shorten_log_lines(handler: CallbackHandler) -> None:
    shorter = {ProgressCallback: ShortProgress, PrinterCallback: ShortPrinter}
    handler.callbacks = [shorter[type(each)]() if type(each) in shorter else each for each in handler.callbacks]


def print_check(check: Json) -> None:
    attacked = f"At {levels(check['epsilon'])}/255 ({check['attacked_photos']} photos)"
    table = Table(check["metric"], f"Clean ({check['clean_photos']} photos)", attacked, title="The run's check")
    for name in ("original", "trained"):
        table.add_row(name, *(f"{check[name][kind]:.1f}" for kind in ("clean", "attacked")))
    Console().print(table)
    print(*check_notes(check), sep="\n")
