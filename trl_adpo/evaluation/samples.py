"""A sample: a photo with at most one question, and what a right answer is."""

import hashlib
import heapq
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from torch import Tensor

from ..attacks import seed_for
from ..attacks.tokens import Encoder
from ..images import UnreadableImageError, UnusableRowError, read_picture
from ..models import Prompt


class Sample(NamedTuple):
    """`name` is the photo's, so several samples may share it. A row that cannot be used has a `problem`."""

    name: str
    source: Path | Callable[[], object]
    references: tuple[str, ...] = ()
    question: str | None = None
    prompt: Prompt | None = None
    choices: tuple[str, ...] = ()
    system: str | None = None
    place: str = ""
    problem: str | None = None

    @property
    def options(self) -> dict[str, str]:
        """Each choice by its letter."""
        return dict(zip(ascii_uppercase, self.choices, strict=False))

    def stored(self) -> object:
        return self.source if isinstance(self.source, Path) else self.source()

    def picture(self, reader: Encoder | None = None, prompt: Prompt = "") -> Tensor:
        """Raises `UnusableRowError`, with the row's place, if there is none or if `reader` cannot be shown it."""
        try:
            if self.problem:
                raise UnusableRowError(self.problem)
            picture = read_picture(self.stored())
            if reader and (refusal := reader.refusal(prompt, picture)):
                raise UnusableRowError(refusal)
        except UnusableRowError as error:
            is_missing = isinstance(error.__cause__, FileNotFoundError)
            advice = ". If it is in another folder, name that in `image_dir`" if is_missing else ""
            place = "" if self.place in str(error) else f"{self.place}: "
            raise UnusableRowError(f"{place}{error}{advice}") from error
        return picture

    def seed(self, *parts: object) -> int:
        return seed_for(self.name, self.question, *parts)


def choose(samples: Sequence[Sample], limit: int | None, seed: int) -> list[Sample]:
    """A fixed sample in the data's order. A larger limit keeps all that a smaller one chose."""
    if limit is None or limit >= len(samples):
        return list(samples)
    ranked = heapq.nsmallest(limit, range(len(samples)), key=lambda index: samples[index].seed(seed))
    return [samples[index] for index in sorted(ranked)]


def digest(samples: Sequence[Sample]) -> str:
    """Changes if any label or any byte of a photo does."""
    total, seen = hashlib.sha256(), set()
    for sample in samples:
        more = filter(None, (sample.choices, sample.system))
        total.update(repr((sample.name, sample.references, sample.question, sample.prompt, *more)).encode())
        if sample.name not in seen and not sample.problem:
            seen.add(sample.name)
            total.update(stored_bytes(sample.stored()))
    return total.hexdigest()


def stored_bytes(stored: object) -> bytes:
    """A photo's file, or its pixels if it has none. Empty if it cannot be read."""
    stored = stored["bytes"] if isinstance(stored, dict) else stored
    if isinstance(stored, Path):
        return stored.read_bytes() if os.access(stored, os.R_OK) and stored.is_file() else b""
    try:
        return stored if isinstance(stored, bytes) else read_picture(stored).numpy().tobytes()
    except UnreadableImageError:
        return b""
