"""Which photo each row is about, and which rows a run with a limit has to read at all."""

import hashlib
import heapq
import math
import os
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress

from ..attacks import seed_for
from ..data import Source, locate
from ..data.parsing import images_of, question_of
from ..images import UnusableRowError
from .samples import stored_bytes

BACKGROUND = 5000  # as many photos as Karpathy's test split has


def photo_names(source: Source) -> list[str | None]:
    """One name for all rows about a photo: its file's as first written, or else the number of its first row."""
    known: dict[Hashable, str] = {}
    names: list[str | None] = []
    for index, stored in enumerate(source.rows(["image"])):
        images = images_of(stored, source.layout)
        if len(images) != 1:
            names.append(None)
        elif (name := known.get(identity := _identity(images[0]))) is None:
            names.append(known.setdefault(identity, _name(source, images[0], index)))
        else:
            names.append(name)
    return names


def _identity(image: object) -> Hashable:
    if isinstance(image, dict) and not image.get("bytes"):
        image = image.get("path")
    if not isinstance(image, str):
        return hashlib.sha256(stored_bytes(image)).digest()
    is_tidy = "./" not in image and "\\" not in image and "//" not in image
    return image if is_tidy else os.path.normpath(image.replace("\\", "/"))


def _name(source: Source, image: object, index: int) -> str:
    if source.naming == "by row" or not isinstance(image, str):
        return f"{index:06d}"
    if source.naming == "as written":
        return image
    path = str(locate(image, source.root)) if image.startswith("file:///") else image  # a name in another encoding
    return path.removeprefix(f"{source.root}/")


def shortlist(source: Source, names: list[str | None], limit: int, seed: int) -> list[int]:
    """The rows that `choose` would pick, and a background from all over the data.

    The background is enough to tell the task, to give CIDEr its weights and to hold every class.
    """
    layout = source.layout
    questions: list[str | None] = [None] * len(names)
    if "question" in layout:
        questions = [_question(stored, source) for stored in source.rows(["question", "hint"])]
    rows = defaultdict(list)
    for index, key in enumerate(zip(names, questions, strict=True)):
        rows[key].append(index)
    keys = list(rows)
    chosen = heapq.nsmallest(limit, keys, key=lambda key: seed_for(key[0], key[1], seed))
    most = None if "captions" in layout else limit  # a photo's rows are all needed only to gather its captions
    wanted = {index for key in (*chosen, *keys[:: math.ceil(len(keys) / BACKGROUND)]) for index in rows[key][:most]}
    if "label" in layout and "question" not in layout:
        (column,) = layout.roles["label"]
        wanted.update({str(stored[column]): at for at, stored in enumerate(source.rows(["label"]))}.values())
    return sorted(wanted)


def _question(stored: dict, source: Source) -> str | None:
    with suppress(UnusableRowError):
        return question_of(stored, source.layout)
    return None
