"""A resumable run: its folder, its settings, each photo's record, and its share of the work on each rank."""

import hashlib
import json
from collections.abc import Callable
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import torch
from accelerate import PartialState
from torch import Tensor

from ... import __version__
from ...attacks.tokens import Encoder
from ...files import Json, atomic_file, read_json, write_json
from ...images import to_image
from ...processes import on_first_rank


def process_state() -> PartialState:
    # Ranks wait for the slowest only at the end, which can be hours later.
    return PartialState(cpu=not torch.accelerator.is_available(), timeout=timedelta(days=7))


def versions() -> dict[str, str]:
    return {"trl-adpo": __version__, **{name: version(name) for name in ("transformers", "torch", "pillow")}}


def weights_digest(model: torch.nn.Module, dtype: torch.dtype | None = None) -> str:
    """With `dtype`, it is that of the same weights once they are loaded in that type."""
    digest = hashlib.sha256()
    for weight in model.state_dict().values():
        weight = weight.to(dtype) if dtype and weight.is_floating_point() else weight
        digest.update(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def describe(model: Encoder) -> Json:
    """What identifies a loaded model or encoder in a result."""
    return {
        "weights_sha256": weights_digest(model.model),
        "preprocessing": json.loads(model.preprocess.image_processor.to_json_string()),
    }


class RunStore:
    """Every file appears whole or not at all, so a kill loses at most the batch in hand."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.state = process_state()

    def once[Result](self, work: Callable[[], Result]) -> Result:
        """Do `work` on the first rank, and give every rank its result or its refusal."""
        return on_first_rank(self.state, work)

    def require_same(self, earlier: Json, now: Json) -> None:
        now = json.loads(json.dumps(now))
        if changed := [key for key in now if now[key] != earlier.get(key)]:
            details = "; ".join(f"{key} was {earlier.get(key)!r:.80}, now {now[key]!r:.80}" for key in changed)
            raise ValueError(f"{self.folder} holds a run with other settings ({details}). Choose another output_dir.")

    def pin(self, key: str, record: Json) -> None:
        """Write a record, or refuse to go on if the run began with another."""
        self.once(lambda: self.require_same(self.read(key), record) if self.has(key) else self.write(key, record))

    def share(self, count: int) -> range:
        return range(self.state.process_index, count, self.state.num_processes)

    def has(self, key: str) -> bool:
        return self._path(key).is_file()

    def read(self, key: str) -> Json:
        return read_json(self._path(key))

    def write(self, key: str, record: Json) -> None:
        write_json(self._path(key), record)

    def save_picture(self, name: str, picture: Tensor) -> None:
        with atomic_file(self.folder / name) as scratch:
            to_image(picture).save(scratch, format="PNG", compress_level=1)

    def _path(self, key: str) -> Path:
        return self.folder / "records" / f"{key}.json"
