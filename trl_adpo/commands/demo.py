from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..demo.quick_start import run_demo
from ..files import unused_folder
from ..options import option
from . import parse


@dataclass
class DemoArguments:
    output_dir: str | None = option("A new folder. By default trl-adpo-demo.", None)
    seed: int = option("Seeds the pictures, the pocket model and its training.", 0)


def run(arguments: Sequence[str]) -> None:
    (options,) = parse("demo", [DemoArguments], arguments)
    run_demo(Path(options.output_dir or unused_folder("trl-adpo-demo")).expanduser(), options.seed)
