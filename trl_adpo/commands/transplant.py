from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ..options import option
from ..shipping import transplant
from .parsing import parse


@dataclass(kw_only=True)
class TowerArguments:
    encoder: str = option("The hardened tower: a trained model, a checkpoint, a tower or an export.")
    output_dir: str = option("A new folder.")
    original: str | None = option("The tower before hardening. Needed for published towers and for open_clip.", None)
    blend: float = option("Go only this share of the way from the original tower to the hardened one.", 1.0)


@dataclass(kw_only=True)
class TransplantArguments(TowerArguments):
    model: str = option("The model to receive the tower. It is not changed.")
    change_resolution: bool = option(
        "Put a CLIP tower of another resolution into a LLaVA, and change its processor.", False
    )


KINDS = [TransplantArguments]
ALIASES = {"model_name_or_path": "model"}


def run(arguments: Sequence[str]) -> None:
    (options,) = parse("transplant", KINDS, arguments)
    print(f"Wrote the hardened model to {transplant(**asdict(options))}")
