"""Evaluation data in every supported format, as one list of samples."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from datasets import Dataset
from PIL import Image
from torch import Tensor

from ..attacks import seed_for
from ..files import read_json, read_json_lines
from ..images import list_images, locate, open_dataset, read_picture
from ..images.sources import as_stored

_LABEL_KEYS = {"captions", "caption", "question", "answers", "answer", "label", "prompt", "choices", "options"}


@dataclass(frozen=True)
class Sample:
    """A photo with at most one question. `name` is the photo's, so several samples may share it."""

    name: str
    source: Path | Callable[[], Any]
    references: tuple[str, ...] = ()
    question: str | None = None
    prompt: str | None = None
    choices: tuple[str, ...] = ()

    @property
    def options(self) -> dict[str, str]:
        """Each choice by its letter."""
        return dict(zip(ascii_uppercase, self.choices, strict=False))

    @property
    def asked(self) -> str | None:
        """The question, followed by its options."""
        return self.question and "\n".join([self.question, *(f"{key}. {text}" for key, text in self.options.items())])

    def stored(self) -> Any:
        return self.source if isinstance(self.source, Path) else self.source()

    def picture(self) -> Tensor:
        return read_picture(self.stored())

    def seed(self, *parts: object) -> int:
        return seed_for(self.name, self.question, *parts)


def read_samples(
    data: str | Dataset, task: str | None = None, image_dir: str | None = None, annotations: str | None = None
) -> tuple[str, list[Sample]]:
    """The task, guessed from the data unless given, and every sample."""
    path = Path("." if isinstance(data, Dataset) else data).expanduser().absolute()
    root = Path(image_dir).expanduser().absolute() if image_dir else path if path.is_dir() else path.parent
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder at {data}.")
    if isinstance(data, Dataset):
        rows, data = _dataset_rows(data, root), "the Dataset"
    else:
        rows = _rows(path, root, task, annotations)
    found, samples = None, []
    for place, row in rows:
        kind, sample = _sample(row, root, f"{data}, {place}", task)
        if kind != (found := found or kind):
            raise ValueError(f"{data}, {place}: this row is for the task `{kind}`, but the first is for `{found}`.")
        samples.append(sample)
    if found is None:
        raise ValueError(f"No images were found in {data}.")
    if not any(not isinstance(sample.source, Path) or sample.source.is_file() for sample in samples):
        raise FileNotFoundError(
            f"None of the images exist, such as {samples[0].source}. Name their folder in `image_dir`."
        )
    return found, samples


def choose(samples: Sequence[Sample], limit: int | None, seed: int) -> list[Sample]:
    """A fixed sample in the data's order. A larger limit keeps all that a smaller one chose."""
    ranked = sorted(range(len(samples)), key=lambda index: samples[index].seed(seed))
    return [samples[index] for index in sorted(ranked[:limit])]


def digest(samples: Sequence[Sample]) -> str:
    """Changes if any label or any byte of a photo does."""
    total, seen = hashlib.sha256(), set()
    for sample in samples:
        total.update(repr((sample.name, sample.references, sample.asked, sample.prompt)).encode())
        if sample.name not in seen:
            seen.add(sample.name)
            stored = sample.stored()
            stored = stored["bytes"] if isinstance(stored, dict) else stored
            if isinstance(stored, Image.Image):
                stored = stored.tobytes()
            elif hasattr(stored, "shape"):
                stored = sample.picture().numpy().tobytes()
            if isinstance(stored, bytes) or (
                isinstance(stored, Path) and os.access(stored, os.R_OK) and stored.is_file()
            ):
                total.update(stored if isinstance(stored, bytes) else stored.read_bytes())
    return total.hexdigest()


Rows = Iterator[tuple[str, dict[str, Any]]]


def _rows(path: Path, root: Path, task: str | None, annotations: str | None) -> Rows:
    if path.is_dir():
        for name in list_images(path):
            # Subfolders are class names only when asked: photos are sorted into folders for many reasons.
            label = name.split("/")[0] if task == "classes" and "/" in name else None
            yield name, {"image": name, "label": label}
    elif path.suffix.lower() == ".parquet":
        yield from _dataset_rows(open_dataset(path), root)
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        yield from read_json_lines(path)
    elif path.suffix.lower() == ".json":
        yield from _json_rows(path, annotations)
    elif path.name in list_images(path.parent, recursive=False):
        yield path.name, {"image": path.name}
    else:
        raise ValueError(f"{path} is not a folder, an image, or a JSON, JSON Lines or Parquet file.")


def _json_rows(path: Path, annotations: str | None) -> Rows:
    try:
        content = read_json(path)
    except ValueError as error:
        if "Extra data" not in str(error):
            raise
        yield from read_json_lines(path)  # as POPE's files are
        return
    try:
        if isinstance(content, dict) and "questions" in content:
            yield from _vqa_rows(path, content, annotations)
        elif isinstance(content, dict) and "images" in content and "annotations" in content:
            captions = defaultdict(list)
            for note in content["annotations"]:
                captions[note["image_id"]].append(note["caption"])
            for image in content["images"]:
                if image["id"] in captions:
                    yield f"image {image['id']}", {"image": image["file_name"], "captions": captions[image["id"]]}
        elif isinstance(content, dict) and "annotations" in content:
            raise ValueError(
                f"{path} holds VQA's answers. Give its questions file as `data`, and this as `annotations`."
            )
        else:
            yield from read_json_lines(path)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not a COCO captions file, a VQAv2 questions file or a list of rows ({error!r})."
        ) from error


def _vqa_rows(path: Path, content: dict[str, Any], annotations: str | None) -> Rows:
    beside = path.with_name(path.name.replace("OpenEnded_", "").replace("questions", "annotations"))
    notes = Path(annotations) if annotations else beside
    if notes == path or not notes.is_file():
        raise FileNotFoundError(f"The answers to {path.name} were not found at {notes}. Name them in `annotations`.")
    answers = {note["question_id"]: note["answers"] for note in read_json(notes)["annotations"]}
    for asked in content["questions"]:
        image = f"COCO_{content['data_subtype']}_{asked['image_id']:012d}.jpg"
        row = {"image": image, "question": asked["question"], "answers": answers[asked["question_id"]]}
        yield f"question {asked['question_id']}", row


def _dataset_rows(dataset: Dataset, root: Path) -> Rows:
    dataset, root = as_stored(dataset, root)
    if "image" not in dataset.column_names:
        raise ValueError(f"The data has no `image` column. Its columns are {dataset.column_names}.")
    classes = getattr(dataset.features.get("label"), "names", None)
    if dataset.format["type"] == "custom":  # the user's own transform may rewrite any column
        labels = dataset
    else:
        labels = dataset.remove_columns("image") if len(dataset.column_names) > 1 else [{}] * len(dataset)
    for index, row in enumerate(labels):
        if classes and isinstance(row.get("label"), int):
            row["label"] = classes[row["label"]] if row["label"] >= 0 else None
        source = partial(lambda at: locate(dataset[at]["image"], root), index)
        yield f"row {index + 1}", {**row, "image": f"{index:06d}", "source": source}


def _sample(row: dict[str, Any], root: Path, place: str, task: str | None) -> tuple[str, Sample]:
    name, label = row.get("image"), row.get("label")
    if not isinstance(name, str) or not name:
        raise ValueError(f"{place}: a row needs `image`, a file name. Its keys are {list(row)}.")
    question = row.get("question") or (row.get("text") if label is not None else None)
    if question and isinstance(label, bool):
        label = "yes" if label else "no"
    choices = _choices(row, place) if question and task in (None, "choices") else ()
    is_yes_or_no = question and isinstance(label, str) and label.strip().lower() in ("yes", "no")
    offered = {
        "choices": _right_letter(row.get("answer", label), choices, place) if choices else None,
        "pope": str(label).strip().lower() if is_yes_or_no else None,
        "vqa": row.get("answers", row.get("answer")) if question else None,
        "captions": row.get("captions", row.get("caption")),
        "classes": None if question else label,
    }
    kind = task or next((kind for kind, value in offered.items() if value is not None), "photos")
    if kind == "photos" and task is None and (stray := {"question", "answers", "answer"} & set(row)):
        raise ValueError(
            f"{place}: found {sorted(stray)}, but a question needs `question` with `answers` or a yes/no `label`."
        )
    if task is None and (miscased := [key for key in row.keys() - _LABEL_KEYS if key.strip().lower() in _LABEL_KEYS]):
        raise ValueError(f"{place}: write the key {miscased[0]!r} in lower case, without spaces.")
    references = () if kind == "photos" else _texts(offered[kind], kind, place)
    source = row["source"] if callable(row.get("source")) else Path(locate(name, root))
    asked = str(question) if question and kind not in ("captions", "classes") else None
    return kind, Sample(name, source, references, asked, row.get("prompt") or None, choices)


def _choices(row: dict[str, Any], place: str) -> tuple[str, ...]:
    """From `choices` or `options`, or from columns named A, B, C and so on."""
    given = row.get("choices", row.get("options"))
    if given is None:
        given = list(takewhile(lambda text: text not in (None, "", "nan"), map(row.get, ascii_uppercase))) or None
    if isinstance(given, dict) and "".join(given).upper() == ascii_uppercase[: len(given)]:
        given = [text for text in given.values() if text is not None]
    if given is not None and not (isinstance(given, list) and 2 <= len(given) <= len(ascii_uppercase)):
        raise ValueError(f"{place}: `choices` must be a list of 2 to 26 options, not {given!r}.")
    return tuple(map(str, given or ()))


def _right_letter(answer: object, choices: tuple[str, ...], place: str) -> str:
    """The answer may be an option's letter, its index from 0, or its text."""
    text = str(answer).strip().casefold()
    fitting = {
        letter
        for index, (letter, choice) in enumerate(zip(ascii_uppercase, choices, strict=False))
        if text in (choice.strip().casefold(), letter.lower(), f"({letter.lower()})")
        or (type(answer) is int and answer == index)
    }
    if len(fitting) != 1:
        problem = f"could mean {' or '.join(sorted(fitting))}" if fitting else "is none of the options"
        raise ValueError(f"{place}: the answer {answer!r} {problem}. Give the right option's letter in `answer`.")
    return fitting.pop()


def _texts(value: Any, kind: str, place: str) -> tuple[str, ...]:
    items: list[Any] = [
        item.get("answer") if isinstance(item, dict) else item
        for item in (value if isinstance(value, list) else [value])
    ]
    if kind == "vqa":  # a count is often saved as a number
        items = [f"{item:g}" if type(item) in (int, float) else item for item in items]
    if not items or not all(isinstance(item, str) for item in items) or not any(map(str.strip, items)):
        needs = {"captions": "`captions`", "vqa": "`question` and `answers`", "pope": "`question` and a yes/no `label`"}
        needs["choices"] = "`question`, `choices` and `answer`"
        raise ValueError(
            f"{place}: the task `{kind}` needs {needs.get(kind, 'a class name in `label`')} as text, found {value!r}."
        )
    return tuple(items)
