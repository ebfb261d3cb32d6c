"""The texts that a CLIP or SigLIP in training chooses among."""

import logging
from collections.abc import Collection
from contextlib import suppress

from datasets import Dataset

from ..data import DataRow, Source, find_layout, parse_row
from ..data.class_names import are_ids
from ..data.loading import for_loader
from ..data.source import has_own_transform
from ..data.texts import candidates
from ..images import UnusableRowError
from ..models import AnsweringModel, TextMatcher
from .config import AdPOConfig
from .everyday_things import EVERYDAY_THINGS
from .methods import METHODS
from .methods.tecoa import class_names
from .rows import draw_rows
from .sharding import gathered

logger = logging.getLogger(__name__)

_ROWS_FOR_TEXTS = 1000


def roles_for_texts(args: AdPOConfig, data: Source) -> set[str]:
    """The columns that `offer_texts` reads."""
    if args.texts:
        return set()
    return {"label"} if _labels(data) else {"captions"}


def offer_texts(args: AdPOConfig, matcher: AnsweringModel, data: Source) -> None:
    """The user's texts, or else the data's classes, a sample of its captions, or everyday things."""
    if not isinstance(matcher, TextMatcher):
        return
    names, captions = [*(class_names(data) if METHODS[args.method].needs_labels else ()), *args.texts], []
    names = names or _labels(data)
    if not names and "captions" in data.layout:
        captions = list(dict.fromkeys(row.captions[0] for row in _some_rows(data) if row.captions))
        if len(captions) > 1 and args.templates:
            raise ValueError("`templates` are for class names, and the data's captions are matched as they are.")
    if not names and len(captions) < 2:
        names, captions = EVERYDAY_THINGS, []
    offered = candidates(names, args.templates, captions)
    if args.process_index == 0:
        source = "everyday things, as it was given no `texts`" if names is EVERYDAY_THINGS else "texts"
        logger.warning("The model chooses among %d %s.", len(offered), source)
    with gathered(matcher.model), matcher.inference():
        matcher.offer(offered)


def _labels(data: Source) -> list[str]:
    """The names of the data's classes, if it has several."""
    if "label" not in data.layout:
        return []
    labels: Collection[object] = data.label_names or ()
    if not labels and isinstance(data.dataset, Dataset) and not has_own_transform(data.dataset):
        labels = set(data.dataset.unique(data.layout.roles["label"][0]))
    labels = [each for each in labels or {row.label for row in _some_rows(data)} if each not in (None, "")]
    return [] if len(labels) < 2 or are_ids(labels) else sorted({str(label).strip() for label in labels})


def _some_rows(data: Source) -> list[DataRow]:
    rows = []
    for stored in draw_rows(for_loader(data), _ROWS_FOR_TEXTS, seed=0):
        with suppress(UnusableRowError):  # training names it
            rows.append(parse_row(stored, find_layout(tuple(stored)))._replace(image=None, adversarial_image=None))
    return rows
