"""A file of class names, for labels that are numbers or WordNet ids."""

import csv
import re
from collections.abc import Collection
from pathlib import Path

from ..files import read_json, read_text

_WORDNET_ID = re.compile(r"n\d{8}")
_ID_THEN_NAME = re.compile(r"(n\d{8})[\s,;:]+(.+)|(\d+)\s*[\t,;:]\s*(.+)|([^\t]+)\t(.+)")
_HEADING = re.compile(r"(?i)((class|label|category|display)[ _]?)?names?|class|label|category|description|synonyms")
_DIGITS = 10
_BETWEEN_SYNONYMS = re.compile(r"(?<!\d),|,(?!\d)|[;|\u3001\uff0c\uff1b]")


def synonyms(label: str) -> list[str]:
    """The names in a label such as `tench, Tinca tinca`."""
    return [name for part in _BETWEEN_SYNONYMS.split(label) if (name := part.replace("_", " ").strip())]


def are_ids(labels: Collection[object]) -> bool:
    """Whether no model could be expected to say these labels. The ten digits, as text, are names."""
    if any(not isinstance(label, str) or _WORDNET_ID.fullmatch(label) for label in labels):
        return True
    return len(labels) > _DIGITS and all(str(label).isdigit() for label in labels)


def require_names(labels: Collection[object]) -> None:
    if are_ids(labels):
        raise ValueError(
            f"The labels are ids such as {min(map(str, labels))}, and a model answers with names. Give a file of names "
            "in `class_names`, or store them as a ClassLabel."
        )


def name_classes(labels: Collection[int | str], file: str) -> dict[int | str, str]:
    """Each label's name. A plain list of names is in the order of the labels' numbers, or else of the sorted labels."""
    path = Path(file).expanduser()
    names = read_names(path)
    if isinstance(names, list):
        is_numbered = all(str(label).isdigit() and int(label) < len(names) for label in labels)
        if not is_numbered and set(labels) <= set(names):
            return {label: str(label) for label in labels}
        if not is_numbered and len(names) != len(labels):
            raise ValueError(
                f"{path} lists {len(names)} names for {len(labels)} labels such as {min(map(str, labels))}, so they "
                "cannot be paired. Start each line with its label."
            )
        ordered = sorted(labels, key=lambda label: (int(label) if str(label).isdigit() else 0, str(label)))
        return {label: names[int(label) if is_numbered else at] for at, label in enumerate(ordered)}
    if missing := [label for label in labels if str(label) not in names]:
        raise ValueError(f"{path} has no name for {len(missing)} of the labels, such as {missing[0]!r}.")
    return {label: names[str(label)] for label in labels}


def read_names(path: Path) -> list[str] | dict[str, str]:
    if path.suffix.lower() == ".json":
        content = read_json(path)
        if isinstance(content, list):
            return [", ".join(each) if isinstance(each, list) else str(each) for each in content]
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a list of names, or an object from each label to its name.")
        names: dict[str, str] = {}
        for key, value in content.items():
            parts = [str(each) for each in (value if isinstance(value, list) else [value])]
            ids = [part for part in parts if _WORDNET_ID.fullmatch(part)]  # Keras' {"0": ["n01440764", "tench"]}
            names |= dict.fromkeys([key, *ids], ", ".join(part for part in parts if part not in ids))
        return names
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    if path.suffix.lower() == ".csv":
        rows = list(csv.reader(lines, delimiter=max(",;\t", key="".join(lines[:1]).count), skipinitialspace=True))
        if rows and _HEADING.fullmatch(rows[0][-1].strip()):
            lines, rows = lines[1:], rows[1:]
        if all(len(row) > 1 for row in rows):
            return {row[0].strip(): ", ".join(filter(None, map(str.strip, row[1:]))) for row in rows}
    pairs = [[part for part in match.groups() if part] for line in lines if (match := _ID_THEN_NAME.fullmatch(line))]
    return {label: name.strip() for label, name in pairs} if 2 * len(pairs) > len(lines) else lines
