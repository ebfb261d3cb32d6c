"""Choosing one split of data that has several, so that training and test photos are never mixed."""

import re
from collections.abc import Collection, Sequence

TRAINING, HELD_OUT = ("train",), ("test", "validation", "val")
_IN_A_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


def choose_split(offered: Collection[str], asked: str | None, preferred: Sequence[str], name: object) -> str:
    """The split that was asked for, or else the only one, or else the first of the `preferred`."""
    candidates = [asked] if asked else list(offered) if len(offered) == 1 else preferred
    for split in candidates:
        if split in offered:
            return split
    raise ValueError(f"{name} has no split `{candidates[0]}`. Name one of {sorted(offered)} in `split`.")


def files_by_split(names: Sequence[str]) -> dict[str, list[str]]:
    """Files such as `data/train-00000.parquet` and `test/metadata.csv`. Empty unless every one names a split."""
    splits: dict[str, list[str]] = {}
    for name in names:
        if not (found := _IN_A_NAME.search(name.lower())):
            return {}
        splits.setdefault(found[1], []).append(name)
    return splits
