"""The one place that knows column names: which column plays which role, in each of the field's layouts."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..terminal import printable

# Each role with the names that it goes by. Case, spaces and hyphens do not matter.
ROLES = {
    "image": (
        *("image", "images", "img", "photo", "picture"),
        *("file_name", "filename", "image_path", "img_path", "image_file", "file_path", "filepath", "path", "file"),
    ),
    "adversarial_image": ("adversarial_image",),
    "prompt": ("prompt",),  # asked as it is
    "question": ("question", "query", "instruction", "problem"),  # asked in the task's wording
    "system": ("system", "system_prompt"),
    "hint": ("hint",),  # MMBench and ScienceQA
    "messages": ("messages", "conversations", "conversation"),  # TRL, LLaVA and ShareGPT
    "choices": ("choices", "options"),
    "answers": ("answers", "answer", "gt_answer", "ground_truth"),
    "completion": ("completion", "response"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "captions": ("captions", "caption", "sentences", "sentences_raw", "annotations_captions", "txt"),
    "label": ("label", "labels", "class", "cls", "class_name", "kto_tag"),
}
IGNORE = "ignore"
PLACE = "__place__"  # the row's line or number in its file, for messages
FOLDER = "folder"  # a photo's subfolder, which is its class only on request
SPLIT = "split"
NESTED = "json"  # WebDataset keeps its labels in one object

_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
_ONE_OF_SEVERAL_IMAGES = re.compile(r"image_?\d+|jpe?g|png|webp")  # MMMU's columns, and WebDataset's file endings
_LETTERS = "abcdefghij"
_IGNORED = "ignored: "
# The words that make an unknown column look as if it had a role.
_LOOKS_LIKE = {
    "question": "prompt question query instruction input text ask q message conversation dialog dialogue turn",
    "answers": "answer ans response reply completion output target truth gt gold reference",
    "chosen": "chosen accepted preferred",
    "rejected": "rejected dispreferred",
    "captions": "caption description",
    "label": "label class cls",
}
_POSSIBLE_LABEL = re.compile(r"(category|label|class)(_(id|idx|index|name))?|categories|tags?|synset|wnid|y")
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|ids|idx|index|key|type|count|length|score|rating|model|source|tokens|url|path|name|split|dataset|"
    r"category|license|licence|author|date|status|sha256|exif|error_message)|__\w+__|"
    r"(score|rating|num)_.*|multiple_choice_answer|full_answer|image_classes"
)


@dataclass(frozen=True)
class Layout:
    """The columns of each role that the data has."""

    roles: Mapping[str, tuple[str, ...]]
    others: tuple[str, ...]

    def __contains__(self, role: str) -> bool:
        return role in self.roles

    @property
    def possible_labels(self) -> list[str]:
        """Columns that are mere bookkeeping beside a label or a question, but may be the label where there is none."""
        return [name for name in self.others if _POSSIBLE_LABEL.fullmatch(_key(name))] if len(self.roles) == 1 else []

    def roles_of_a_preference(self) -> set[str]:
        """Captions describe a photo but answer no prompt, so AdPO does not train on them unless they are mapped."""
        has_answer = any(role in self for role in ("completion", "messages", "chosen"))
        label_is_used = "completion" in self or "messages" in self or ("question" in self and "answers" not in self)
        unused = {"captions", *([] if label_is_used else ["label"]), *(["answers"] if has_answer else [])}
        return set(ROLES) - unused

    def describe(self, used: Collection[str], renamed: Mapping[str, str]) -> str:
        """Which columns a run that reads these roles takes as what, and which it leaves out."""
        roles = {role: [renamed.get(name, name) for name in names] for role, names in self.roles.items()}
        taken = [f"{_listed(names)} as {role}" for role, names in roles.items() if role in used]
        unused = [name for role, names in roles.items() if role not in used for name in names]
        left_out = _listed([*unused, *(name.removeprefix(_IGNORED) for name in self.others)])
        return f"using {', '.join(taken)}; leaving out {left_out or 'nothing'}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{printable(name)}`" for name in names)


def keyword(value: object) -> str:
    """A speaker's or a split's name, however it was typed."""
    return unicodedata.normalize("NFKC", str(value)).casefold().strip(" .")


def _key(name: str) -> str:
    split = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unicodedata.normalize("NFKC", name).strip())
    return re.sub(r"[\s.-]+", "_", split).casefold()


def role_of(name: str) -> str | None:
    key = _key(name)
    return "image" if _ONE_OF_SEVERAL_IMAGES.fullmatch(key) else _ROLE_OF.get(key)


def _looks_like(name: str) -> str | None:
    key = _key(name)
    if name.startswith(_IGNORED) or (_BOOKKEEPING.fullmatch(key) and key != "label_name"):
        return None
    words = {word.removesuffix("s") for word in re.split(r"[_\d]+", key)} | set(key.split("_"))
    return next((role for role, signs in reversed(_LOOKS_LIKE.items()) if words & set(signs.split())), None)


@lru_cache(64)
def find_layout(names: tuple[str, ...]) -> Layout:
    """Refuses columns that would be misread or dropped, with the mapping that would mend it."""
    found: dict[str, list[str]] = {}
    for name in names:
        if role := role_of(name):
            found.setdefault(role, []).append(name)
    if "image" not in found:
        raise ValueError(
            f"A row needs `image`, and the columns are {_listed(name for name in names if name != PLACE)}. "
            "Name the right one with `--columns image=NAME`."
        )
    found["image"] = _image_columns(found["image"])
    letters = {_key(name): name for name in names if _key(name) in _LETTERS}
    if "choices" not in found and {"a", "b"} <= letters.keys():
        found["choices"] = [letters[letter] for letter in sorted(letters)]
    for role, columns in found.items():
        if len(columns) > 1 and role != "image" and not set(columns) <= set(letters.values()):
            raise ValueError(f"{_listed(columns)} could each be the {role}. Choose with `--columns {role}=NAME`.")
    taken = {name for columns in found.values() for name in columns}
    others = tuple(name for name in names if name not in taken and name != PLACE)
    for name in others:
        if role := _looks_like(name):
            either = f" or `captions={printable(name)}`" if _key(name) == "text" else ""
            raise ValueError(
                f"The column {_listed([name])} looks like the {role}, but would not be used. Give it a role with "
                f"`--columns {role}={printable(name)}`{either}, or leave it out with `{IGNORE}={printable(name)}`."
            )
    return Layout({role: tuple(found[role]) for role in ROLES if role in found}, others)


def _image_columns(candidates: list[str]) -> list[str]:
    """Beside the photo itself there is often its old path. Only some names may share the role, row by row."""
    for names in (["image", "images"], ["img"], ["photo"], ["picture"]):
        if columns := [name for name in candidates if _key(name) in names]:
            return columns
    several = [name for name in candidates if _ONE_OF_SEVERAL_IMAGES.fullmatch(_key(name))]
    return several or [min(candidates, key=lambda name: ROLES["image"].index(_key(name)))]


def require_a_question(layout: Layout, rows: Sequence[Mapping[str, object]]) -> None:
    """Answers to a question that was not found would be taken as answers to the default prompt."""
    if any(role in layout for role in ("prompt", "question", "messages")):
        return
    answers = [name for role in ("answers", "completion", "chosen", "rejected") for name in layout.roles.get(role, ())]
    if not answers or any(
        isinstance(row.get(name), list) and "answers" not in layout for row in rows for name in answers
    ):
        return  # a list of messages brings its own prompt
    texts = [
        name
        for name in layout.others
        if not name.startswith(_IGNORED)
        and name != FOLDER
        and not _BOOKKEEPING.fullmatch(_key(name))
        and any(isinstance(row.get(name), str | list | dict) for row in rows)
    ]
    if texts:
        raise ValueError(
            f"The data has {_listed(answers)} but no question. If that is {_listed(texts[:1])}, say `--columns "
            f"question={printable(texts[0])}`. If there is none, say `--columns {IGNORE}={printable(','.join(texts))}`."
        )
    if "answers" in layout:
        raise ValueError(
            f"The data has {_listed(answers)} but no question. Add a `question`, or say what that column holds with "
            f"`--columns captions={answers[0]}`, `label={answers[0]}` or `chosen={answers[0]}`."
        )


def parse_mapping(columns: Mapping[str, str | Sequence[str]] | Sequence[str] | None) -> list[tuple[str, str]]:
    """Pairs of a role and a column, from a dict or from `role=column` words."""
    words = [columns] if isinstance(columns, str) else columns or []
    given = words.items() if isinstance(words, Mapping) else [word.partition("=")[::2] for word in words]
    pairs = []
    for role, value in given:
        role = role if role == IGNORE else _ROLE_OF.get(role, role) if f"{role}s" in ROLES else role
        if role not in (*ROLES, IGNORE) or not value:
            raise ValueError(f"`columns` takes ROLE=COLUMN, and {role!r} is not one of {', '.join((*ROLES, IGNORE))}.")
        names = (value.split(",") if role == IGNORE else [value]) if isinstance(value, str) else value
        pairs += [(role, name) for name in names]
    return pairs


def renaming(
    names: Sequence[str], pairs: Sequence[tuple[str, str]], typed_images: Sequence[str], rows: Sequence[Mapping]
) -> dict[str, str]:
    """New names for the columns whose role the user gave, or that only their type or their values show."""
    renamed = {name: _IGNORED + name if role == IGNORE else role for role, name in pairs if name in names}
    if len(set(renamed.values())) < len(renamed):
        raise ValueError("`columns` gives one role to two columns.")
    decided = set(renamed.values())
    decided |= {"question"} if "prompt" in decided else set()
    for name in set(names) - set(renamed):
        role = role_of(name)
        if role in renamed.values() or (role is None and _looks_like(name) in decided):
            renamed[name] = _IGNORED + name  # the user chose another column for its role
    rest = [name for name in names if name not in renamed]
    roles = {role_of(name) for name in rest} | set(renamed.values())

    if "image" not in decided:
        named = [name for name in rest if role_of(name) == "image"]
        images = _image_columns(named) if named else []
        typed = [name for name in typed_images if name in rest and role_of(name) != "adversarial_image"]
        if len(typed) == 1 and not {"image", "images"} & set(map(_key, images)):
            images = typed
        if len(images) == 1 and images[0] != "images":
            renamed[images[0]] = "image"
    if not roles & {"question", "messages"}:
        # `text` is the question in LLaVA's and POPE's files, and a caption in many others.
        is_question_file = "question_id" in map(_key, rest) or bool(roles & {"answers", "chosen", "choices"})
        for name in (name for name in rest if _key(name) == "text"):
            is_asked = all(re.search("[?\uff1f]", str(row.get(name))) for row in rows)
            labels = {str(row.get(each)).strip().lower() for row in rows for each in rest if role_of(each) == "label"}
            if is_question_file or is_asked or (labels and labels <= {"yes", "no", "true", "false"}):
                renamed[name] = "question"
    return {old: new for old, new in renamed.items() if old != new}
