"""A hardened tower on its own: its weights, its config, how it was trained, and which tower it started from."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..files import Json, read_json, write_json

FORMAT_VERSION = 1
RECORD = "tower.json"
WEIGHTS = "tower.safetensors"
FINGERPRINT = "fingerprint.safetensors"
FOLDER = "tower"  # its place inside a saved model
ADAPTER_FOLDER = "adapter"

_SAMPLES = 256
_BFLOAT16_ROUNDING = 2**-7
_FLOAT16_UNDERFLOW = 1e-7


def fingerprint(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Values from fixed places in each tensor. Unlike a hash, they can be compared across dtypes."""
    samples = {}
    for name, weight in weights.items():
        # A large prime stride spreads the places over rows and columns alike.
        places = torch.arange(min(_SAMPLES, weight.numel()), device=weight.device) * 2_654_435_761 % weight.numel()
        samples[name] = weight.detach().flatten()[places].float().cpu()
    return samples


def differing(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> list[str]:
    """The tensors in both fingerprints that differ by more than half-precision rounding."""
    return [
        name
        for name in first
        if name in second
        and (
            first[name].shape != second[name].shape
            or not torch.allclose(first[name], second[name], rtol=_BFLOAT16_ROUNDING, atol=_FLOAT16_UNDERFLOW)
        )
    ]


def not_finite(weights: Mapping[str, Tensor]) -> list[str]:
    return [name for name, weight in weights.items() if not weight.isfinite().all()]


@dataclass
class HardenedTower:
    """A tower with its record. `settings` is its recipe, and `run` is what happened in training."""

    weights: dict[str, Tensor]
    config: Json
    fingerprint: dict[str, Tensor] | None = None
    base_model: str | None = None
    settings: Json = field(default_factory=dict)
    preprocessing: Json | None = None
    run: Json = field(default_factory=dict)

    @property
    def run_id(self) -> str:
        """A record without one is told from others by its recipe."""
        recipe = json.dumps({name: value for name, value in self.settings.items() if name != "steps"}, sort_keys=True)
        return self.run.get("id") or hashlib.sha256(recipe.encode()).hexdigest()[:32]

    @property
    def collapse(self) -> str | None:
        """Why its run's own check found it of no use, if it did."""
        return (self.run.get("check") or {}).get("collapse")

    @property
    def blend(self) -> float:
        """How far its weights are along the way from the original to those that training reached."""
        return self.run.get("blend", 1.0)

    def for_shipping(self, source: str) -> "HardenedTower":
        """Refuse a broken tower. A copy is no run's own, so that no run saves over it."""
        if broken := not_finite(self.weights):
            raise ValueError(
                f"{source} is broken: {len(broken)} of {len(self.weights)} tensors are not finite, such as {broken[0]}."
            )
        if self.collapse:
            raise ValueError(f"{source} is from a run that collapsed: {self.collapse}. Use an earlier checkpoint.")
        return replace(self, run=self.run | {"id": "copy"})

    def save(self, folder: Path) -> None:
        self.save_record(folder)
        save_file({name: weight.contiguous() for name, weight in self.weights.items()}, folder / WEIGHTS)

    def save_record(self, folder: Path) -> None:
        """Everything but the weights, for folders that hold them in another format."""
        record = {
            "format_version": FORMAT_VERSION,
            "base_model": self.base_model,
            "settings": self.settings,
            "config": self.config,
            "preprocessing": self.preprocessing,
            "run": self.run,
        }
        write_json(folder / RECORD, record)
        if self.fingerprint is not None:
            save_file(self.fingerprint, folder / FINGERPRINT)

    @classmethod
    def load(cls, folder: Path) -> "HardenedTower":
        """`weights` is empty where the folder holds them in another format."""
        return replace(
            cls.load_record(folder),
            weights=load_file(folder / WEIGHTS) if (folder / WEIGHTS).is_file() else {},
            fingerprint=load_file(folder / FINGERPRINT) if (folder / FINGERPRINT).is_file() else None,
        )

    @classmethod
    def load_record(cls, folder: Path) -> "HardenedTower":
        """What `tower.json` holds, without any tensor."""
        record = read_json(folder / RECORD)
        if record.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {record.get('format_version')}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade trl-adpo."
            )
        described = (record[name] for name in ("base_model", "settings", "preprocessing"))
        return cls({}, record["config"], None, *described, run=record.get("run", {}))  # type: ignore[misc]
