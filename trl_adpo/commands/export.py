from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ..options import option
from ..shipping.exporting import FORMATS, export
from .parsing import parse
from .transplant import TowerArguments


@dataclass(kw_only=True)
class ExportArguments(TowerArguments):
    format: str = option("Who will load the tower.", "transformers", choices=FORMATS)


KINDS = [ExportArguments]
ALIASES = {"model": "encoder"}


def run(arguments: Sequence[str]) -> None:
    (options,) = parse("export", KINDS, arguments)
    print(f"Wrote the tower to {export(**asdict(options))}")
