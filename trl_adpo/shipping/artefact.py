"""A hardened tower on its own: its weights, its config, how it was trained, and which tower it started from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..files import read_json, write_json

FORMAT_VERSION = 1
RECORD = "tower.json"
WEIGHTS = "tower.safetensors"
FINGERPRINT = "fingerprint.safetensors"
FOLDER = "tower"  # its place inside a saved model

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


@dataclass
class HardenedTower:
    weights: dict[str, Tensor]
    config: dict[str, Any]
    fingerprint: dict[str, Tensor] | None = None
    base_model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    preprocessing: dict[str, Any] | None = None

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
        }
        write_json(folder / RECORD, record)
        if self.fingerprint is not None:
            save_file(self.fingerprint, folder / FINGERPRINT)

    @classmethod
    def load(cls, folder: Path) -> "HardenedTower":
        """`weights` is empty where the folder holds them in another format."""
        record = read_json(folder / RECORD)
        if record.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {record.get('format_version')}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade trl-adpo."
            )
        return cls(
            load_file(folder / WEIGHTS) if (folder / WEIGHTS).is_file() else {},
            record["config"],
            load_file(folder / FINGERPRINT) if (folder / FINGERPRINT).is_file() else None,
            record["base_model"],
            record["settings"],
            record["preprocessing"],
        )
