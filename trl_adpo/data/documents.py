"""JSON files that are one document and not a list of rows: COCO's and Karpathy's captions, and VQA's questions."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ..files import Json, read_json, read_json_lines
from .columns import keyword
from .text_files import Rows

logger = logging.getLogger(__name__)


def json_rows(
    path: Path, root: Path, choose: Callable[[Collection[str]], str], annotations: str | None, needs_answers: bool
) -> Rows:
    """`choose` picks one of the file's splits."""
    try:
        content = read_json(path)
    except ValueError as error:
        if "Extra data" not in str(error):
            raise
        yield from read_json_lines(path)  # as POPE's files are
        return
    try:
        if isinstance(content, dict) and "questions" in content:
            yield from _vqa_rows(content, root, _answers(path, annotations, needs_answers))
        elif isinstance(content, dict) and "images" in content and "annotations" in content:
            yield from _coco_rows(content)
        elif isinstance(content, dict) and "annotations" in content:
            raise ValueError(f"{path} holds answers alone. Give its questions file, and this as `annotations`.")
        elif isinstance(content, dict) and any(isinstance(each, dict) for each in content.get("images") or ()):
            yield from _karpathy_rows(content["images"], root, choose)
        else:
            rows = content.get("data", [content]) if isinstance(content, dict) else content
            yield from ((f"row {number}", {**row}) for number, row in enumerate(rows, start=1))
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not a list of rows, nor COCO's or Karpathy's captions, nor VQA's questions ({error!r})."
        ) from error


def _coco_rows(content: Json) -> Iterator[tuple[str, Json]]:
    captions = defaultdict(list)
    for note in content["annotations"]:
        captions[note["image_id"]].append(note["caption"])
    if bare := sum(image["id"] not in captions for image in content["images"]):
        logger.warning("Leaving out %d photos that have no caption.", bare)
    for image in content["images"]:
        if image["id"] in captions:
            yield f"image {image['id']}", {"image": image["file_name"], "captions": captions[image["id"]]}


def _karpathy_rows(images: list[Json], root: Path, choose: Callable[[Collection[str]], str]) -> Rows:
    splits = [keyword(image["split"]).replace("restval", "train") for image in images]
    chosen = choose(set(splits))
    folders = {folder for folder in {image.get("filepath") for image in images} if folder and (root / folder).is_dir()}
    for number, (image, split) in enumerate(zip(images, splits, strict=True), start=1):
        if split == chosen:
            name = f"{image['filepath']}/{image['filename']}" if image.get("filepath") in folders else image["filename"]
            yield f"image {number}", {"image": name, "captions": [sentence["raw"] for sentence in image["sentences"]]}


def _answers(path: Path, annotations: str | None, are_needed: bool) -> dict[int, list] | None:
    beside = path.with_name(path.name.replace("OpenEnded_", "").replace("questions", "annotations"))
    notes = Path(annotations).expanduser() if annotations else beside
    if notes != path and notes.is_file():
        return {note["question_id"]: note["answers"] for note in read_json(notes)["annotations"]}
    if are_needed or annotations:
        raise FileNotFoundError(f"The answers to {path.name} were not found at {notes}. Name them in `annotations`.")
    return None


def _vqa_rows(content: Json, root: Path, answers: dict[int, list] | None) -> Rows:
    # VQAv2 and OK-VQA number COCO's photos. In the same format, VizWiz gives a file's name and TextVQA its stem.
    part = content.get("data_subtype") or root.name
    coco = [f"COCO_{part}_{{:012d}}.jpg", f"{part}/COCO_{part}_{{:012d}}.jpg", "{:012d}.jpg", "{}.jpg"]
    numbers = [asked["image_id"] for asked in content["questions"][:20] if isinstance(asked["image_id"], int)]
    pattern = next((each for each in coco if any((root / each.format(at)).is_file() for at in numbers)), coco[0])
    for asked in content["questions"]:
        name = asked["image_id"]
        name = pattern.format(name) if isinstance(name, int) else name if os.path.splitext(name)[1] else f"{name}.jpg"  # noqa: PTH122
        row = {"image": name, "question": asked["question"]}
        if answers is not None:
            row["answers"] = [
                each["answer"] if isinstance(each, dict) else each for each in answers.get(asked["question_id"], ())
            ]
        yield f"question {asked['question_id']}", row
