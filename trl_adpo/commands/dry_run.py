"""`trl-adpo train --dry_run`: a few steps that leave nothing behind, and what they say of the whole run."""

import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from transformers import IntervalStrategy, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_utils import SaveStrategy

from ..terminal import printable
from ..training import AdPOConfig, AdPOTrainer
from ..training.output_folder import OutputFolder
from ..training.step_log import print_samples

_STEPS = 4  # the first is not counted, as it warms up


class _FewSteps(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.times = self.times or [time.perf_counter()]

    def on_step_end(self, args: AdPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.times.append(time.perf_counter())
        control.should_training_stop |= len(self.times) > _STEPS


def dry_run(args: AdPOConfig, build: Callable[[], AdPOTrainer]) -> AdPOTrainer:
    """`build` makes the trainer from `args`, whose `resume_from_checkpoint` is a folder or nothing."""
    if not args.resume_from_checkpoint:
        OutputFolder(Path(args.output_dir)).require_own("")
    with tempfile.TemporaryDirectory() as scratch:
        args.derive(output_dir=scratch, save_strategy=SaveStrategy.NO, push_to_hub=False, report_to=[])
        args.derive(eval_strategy=IntervalStrategy.NO, eval_on_start=False, load_best_model_at_end=False)
        args.derive(check_photos=0, log_completions=False, epsilon_warmup_steps=0)  # the pair shows the whole budget
        trainer, steps = build(), _FewSteps()
        trainer.args.clean_floor = 0
        trainer.add_callback(steps)
        trainer.train()
    if trainer.is_world_process_zero():
        _report(trainer, steps.times)
    return trainer


def _report(trainer: AdPOTrainer, times: list[float]) -> None:
    taken, timed = max(len(times) - 1, 0), times[1:] if len(times) > 2 else times
    seconds = (timed[-1] - timed[0]) / (len(timed) - 1) if taken else 0
    steps = trainer.state.max_steps - trainer.state.global_step + taken
    layout = trainer.data.layout
    print(f"\nDry run of {taken} steps. Nothing was saved.")
    print(f"Expected time: {timedelta(seconds=round(seconds * steps))} for {steps:,} steps of {seconds:.2f} s.")
    print("The run's own checks add up to a tenth of that, or more to a short run.")
    print(f"Peak memory: {_peak_memory(trainer.args.device) / 2**30:.1f} GiB on {trainer.args.device.type}.")
    print(printable(f"Columns: {layout.describe(trainer.method.roles(layout), trainer.data.renamed)}."))
    print_samples(trainer.step_log.samples[:1], "A sample pair")


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
