from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..demo.quick_start import run_demo
from ..files import expanded, unused_folder
from ..options import option
from .parsing import parse


@dataclass
class DemoArguments:
    output_dir: str | None = option("A new folder. By default trl-adpo-demo.", None)
    model: str | None = option("A model to harden on the drawings, in place of the pocket model.", None)
    seed: int = option("Seeds the pictures, the pocket model and its training.", 0)


KINDS = [DemoArguments]
ALIASES = {"model_name_or_path": "model"}


def run(arguments: Sequence[str]) -> None:
    (options,) = parse("demo", KINDS, arguments)
    run_demo(
        Path(options.output_dir or unused_folder("trl-adpo-demo")).expanduser(),
        options.seed,
        options.model and expanded(options.model),
    )
