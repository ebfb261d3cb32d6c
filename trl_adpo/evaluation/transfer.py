"""Folders of pictures that were attacked earlier, matched with the photos that they are copies of."""

from collections.abc import Sequence
from pathlib import Path

from ..data import list_images
from ..files import Json, read_json, read_json_lines
from .attacking import MANIFEST, PHOTOS, output_names
from .samples import Sample, digest


def read_manifest(folder: str) -> Json:
    """How a folder's pictures were made. Empty if another program made them."""
    return read_json(Path(folder, MANIFEST)) if Path(folder, MANIFEST).is_file() else {}


def provenance(folder: str, files: dict[str, Path]) -> Json:
    made = read_manifest(folder)
    return {
        "folder": folder,
        **{name: made.get(name) for name in ("model", "attack", "epsilon", "steps", "prompt", "weights_sha256")},
        "sha256": digest([Sample(name, path) for name, path in files.items()]),
    }


def match_copies(folder: Path, samples: Sequence[Sample]) -> dict[str, Path]:
    """Pair photos with a folder's files by the ends of their names, as the two may start from different folders."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder at {folder}.")
    names = list(dict.fromkeys(sample.name for sample in samples))
    if (folder / PHOTOS).is_file():
        records = [record for _, record in read_json_lines(folder / PHOTOS) if "output" in record]
        if any(record["faulty"] for record in records):
            raise ValueError(f"The attack that made {folder} met zero or NaN gradients, so its pictures prove nothing.")
        outputs, keys = {record["source"]: record["output"] for record in records}, {name: [name] for name in names}
    else:
        outputs = {name: name for name in list_images(folder)}
        keys = {name: [png, name] for name, png in output_names(names).items()}

    by_file_name: dict[str, list[str]] = {}
    for source in outputs:
        by_file_name.setdefault(Path(source).name, []).append(source)
    matched: dict[str, str] = {}
    for name in names:
        for key in keys[name]:
            alike = by_file_name.get(Path(key).name, [])
            fitting = (
                [key] if key in outputs else [s for s in alike if f"/{key}".endswith(f"/{s}") or s.endswith(f"/{key}")]
            )
            if len(fitting) > 1:
                raise ValueError(f"{name} matches several pictures in {folder}: {fitting[:3]}.")
            if fitting:
                matched[name] = outputs[fitting[0]]
                break
    if len(set(matched.values())) < len(matched):
        raise ValueError(
            f"Several photos match one picture in {folder}. Attack the same folder or file that is evaluated."
        )
    return {name: folder / output for name, output in matched.items()}
