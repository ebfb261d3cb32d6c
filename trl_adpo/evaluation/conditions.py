"""The conditions under which each photo is scored: clean, under each attack at each epsilon, and attacked earlier."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..attacks.budget import levels
from ..files import read_json, read_json_lines
from ..images import list_images, read_picture
from .attacking import MANIFEST, PHOTOS, output_names
from .config import EvaluationConfig
from .protocols import PROTOCOLS, run_protocol
from .samples import Sample, digest
from .subject import Outcome, Subject


@dataclass(frozen=True)
class Condition:
    attack: str  # "clean", "transfer", a protocol or a named attack
    epsilon: float | None = None
    folder: str | None = None
    files: dict[str, Path] = field(default_factory=dict)  # each photo's attacked picture, for transfer

    @property
    def label(self) -> str:
        if self.folder is not None:
            return f"transfer {self.folder}"
        return self.attack if self.epsilon is None else f"{self.attack} {levels(self.epsilon)}/255"

    def covers(self, sample: Sample) -> bool:
        return self.folder is None or sample.name in self.files

    def apply(self, subject: Subject, samples: Sequence[Sample], clean: Sequence[Outcome]) -> list[Outcome]:
        if self.folder is not None:
            return subject.observe(
                samples, [self._earlier(*pair) for pair in zip(samples, (seen.picture for seen in clean), strict=True)]
            )
        if not self.epsilon:
            return list(clean)
        if self.attack in PROTOCOLS:
            return run_protocol(self.attack, subject, samples, clean, self.epsilon)
        config = subject.config
        found = subject.attacker.run(
            subject.attacker.resolve(config.named(self.attack)),
            [seen.picture for seen in clean],
            self.epsilon,
            [sample.seed(config.seed) for sample in samples],
            subject.prompts(samples),
            answers=[seen.ids for seen in clean],
            captions=[sample.references[0] for sample in samples] if subject.task.name == "captions" else (),
            half=config.half_precision,
        )
        outcomes = zip(subject.observe(samples, found.pictures), found.faulty.tolist(), strict=True)
        return [replace(seen, faulty=faulty, unmeasured=faulty) for seen, faulty in outcomes]

    def _earlier(self, sample: Sample, clean: Tensor) -> Tensor:
        picture = read_picture(self.files[sample.name])
        if picture.shape != clean.shape:
            raise ValueError(
                f"{self.files[sample.name]} is not the size of {sample.name}, so it is no attacked copy of it."
            )
        return picture

    def provenance(self) -> dict[str, Any]:
        """For transfer: how the pictures were made, where that is known, and a digest of them."""
        manifest = Path(self.folder or "", MANIFEST)
        made = read_json(manifest) if manifest.is_file() else {}
        return {
            "folder": self.folder,
            **{name: made.get(name) for name in ("model", "attack", "epsilon", "steps", "prompt", "weights_sha256")},
            "sha256": digest([Sample(name, path) for name, path in self.files.items()]),
        }


def list_conditions(config: EvaluationConfig, samples: Sequence[Sample]) -> list[Condition]:
    resolved = [config.named(name).resolve(True, config.text_encoder is not None).name for name in config.attack]
    attacks = dict.fromkeys(["noise", *resolved, *([config.protocol] if config.protocol else [])])
    budgets = {levels(epsilon): epsilon for epsilon in config.epsilon}.values()
    return [
        Condition("clean"),
        *(Condition(attack, epsilon) for epsilon in budgets for attack in attacks),
        *(Condition("transfer", folder=folder, files=_match(Path(folder), samples)) for folder in config.attacked_dir),
    ]


def _match(folder: Path, samples: Sequence[Sample]) -> dict[str, Path]:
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
    if not matched:
        raise ValueError(f"{folder} holds no attacked copy of these photos, such as {names[0]}.")
    if len(set(matched.values())) < len(matched):
        raise ValueError(
            f"Several photos match one picture in {folder}. Attack the same folder or file that is evaluated."
        )
    return {name: folder / output for name, output in matched.items()}
