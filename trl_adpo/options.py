"""Dataclass fields that double as command-line flags."""

from dataclasses import MISSING, field
from typing import Any


def option(description: str, default: Any = MISSING, **metadata: Any) -> Any:
    metadata = {"help": description, **metadata}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)
