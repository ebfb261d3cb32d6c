"""The texts that a CLIP or SigLIP chooses among, and the sentences that stand for each."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..files import expanded, read_text
from ..models.matching import Candidates
from ..terminal import printable
from .class_names import read_names, synonyms
from .source import Source

DEFAULT_TEMPLATE = "a photo of a {}."
MOST_SENTENCES = 1_000_000  # ImageNet's 1,000 classes with OpenAI's 80 templates make 80,000

Given = str | os.PathLike[str] | Sequence[str] | None


def read_texts(given: Given) -> list[str]:
    """Several values are the texts themselves, and one is a file of them."""
    values = _listed(given)
    if len(values) == 1:
        if not (path := Path(expanded(values[0]))).is_file():
            raise ValueError(f"`texts` takes a file or at least two texts, and there is no file {values[0]}.")
        values = listed_names(path)
    texts = list(dict.fromkeys(filter(None, map(_tidy, values))))
    if _listed(given) and len(texts) < 2:
        raise ValueError(f"`texts` must give at least two different texts, and it gives {len(texts)}.")
    return texts


def read_templates(given: Given) -> list[str]:
    """Each value is a template, which holds `{}`, or a file with one on each line."""
    templates: list[str] = []
    for value in _listed(given):
        is_file = "{}" not in value and os.path.isfile(expanded(value))  # noqa: PTH113 (a long text is no error)
        lines = [_tidy(line) for line in read_text(Path(expanded(value))).splitlines()] if is_file else [value]
        if not any(lines):
            raise ValueError(f"`templates` has {value!r}, which holds no template.")
        if bad := [line for line in lines if line and "{}" not in line]:
            raise ValueError(f"A template needs {{}} where the name goes, and {bad[0]!r} in `templates` has none.")
        templates += filter(None, lines)
    return list(dict.fromkeys(templates))


def require_no_conversation(source: Source) -> None:
    """A CLIP or SigLIP has no use for a row's prompt or its answers."""
    for role, (column, *_) in source.layout.roles.items():
        if role not in ("image", "adversarial_image", "label", "captions"):
            name = printable(source.renamed.get(column, column))
            raise ValueError(
                f"{source.name}: a CLIP or SigLIP cannot use `{name}` as {role}. Say `--columns ignore={name}`, or "
                "map it to `label` or `captions`."
            )


def listed_names(file: str | Path) -> list[str]:
    names = read_names(Path(file).expanduser())
    return list(dict.fromkeys(names.values() if isinstance(names, dict) else names))


def candidates(names: Iterable[str], templates: Sequence[str], captions: Iterable[str] = ()) -> Candidates:
    """A name's first synonym goes into each template, and a caption stands for itself.

    The template `{}` alone leaves a name whole, since it may be a sentence.
    """
    templates, names = list(templates) or [DEFAULT_TEMPLATE], list(dict.fromkeys(names))
    if len(names) * len(templates) > MOST_SENTENCES:
        raise ValueError(
            f"{len(names):,} texts in {len(templates):,} templates are over the limit of {MOST_SENTENCES:,} sentences."
        )
    spoken = {name: name if templates == ["{}"] else next(iter(synonyms(name)), name) for name in names}
    found = {name: tuple(each.replace("{}", spoken[name]) for each in templates) for name in names}
    return found | {caption: (caption,) for caption in captions}


def _tidy(text: str) -> str:
    return " ".join(text.split())


def _listed(given: Given) -> list[str]:
    return [os.fspath(given)] if isinstance(given, str | os.PathLike) else list(map(str, given or ()))
