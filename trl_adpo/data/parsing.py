"""A stored row, in any layout, as a `DataRow`."""

import ast
import json
import math
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import TYPE_CHECKING, NamedTuple

from ..images import UnusableRowError
from ..models.chat import Prompt, text_of
from .columns import Layout, keyword

if TYPE_CHECKING:
    Prompts = str | list[str]
else:
    Prompts = list[str]  # so that the command line takes several

_SPEAKERS = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_IMAGE_MARK = re.compile(r"\s*<image(?: 1)?>\s*")
_TEMPLATE_MARK = re.compile(
    r"^\s*<(?:s|bos)>|\[INST\]|<start_of_turn>|<end_of_utterance>"
    r"|(?s:\bUSER ?:.*\bASSISTANT ?:)|(?s:^User:.*\nAssistant:)"
    r"|<\|(?:im_start|im_end|user|assistant|start_header_id|begin_of_text)\|>"
)
_QUOTED = re.compile(r"""\[\s*['"{]|\{\s*['"](?:from|role)['"]""")
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_CHECKED, _ENOUGH_IF_SOUND = 200, 12


class DataRow(NamedTuple):
    """One row with one set of names. Its images are still as they were stored."""

    image: object
    adversarial_image: object = None
    prompt: Prompt | None = None
    question: str | None = None
    system: str | None = None
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()  # for a row with choices, the right one's letter
    has_answer_list: bool = False
    chosen: str | None = None
    rejected: str | None = None
    captions: tuple[str, ...] = ()
    label: int | str | None = None
    is_undesirable: bool = False  # `rejected` is an unpaired completion that is known to be bad

    @property
    def best_answer(self) -> str | None:
        return self.chosen or (Counter(self.answers).most_common(1)[0][0] if self.answers else None)


def fill_prompt(prompt: Prompt, question: str | None, choices: Sequence[str] = (), system: str | None = None) -> Prompt:
    """The prompt with the question and its options in place of `{question}`, or else before it."""
    if isinstance(prompt, str):
        options = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, choices, strict=False)]
        if "{question}" in prompt:
            if not question:
                raise ValueError(f"The prompt {prompt!r} holds {{question}}, but a row comes with no question.")
            prompt = prompt.replace("{question}", "\n".join([question, *options]))
        elif question and question not in prompt:
            prompt = "\n".join([question, *options, prompt])
        elif not all(text in prompt for text in choices):
            prompt = "\n".join([prompt, *options])
    if not system:
        return prompt
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{"role": "system", "content": system}, *turns]


def checked_prompts(prompts: Prompts) -> Prompts:
    """The `prompt` setting: one text, or a list of several."""
    listed = list(prompts) if isinstance(prompts, list | tuple) else [prompts]
    if not listed or not all(isinstance(prompt, str) for prompt in listed):
        raise ValueError(f"`prompt` takes a text or a list of texts, not {prompts!r}.")
    for prompt in listed:
        require_untemplated(prompt)
    return listed[0] if len(listed) == 1 else listed


def require_untemplated(text: str) -> None:
    if mark := _TEMPLATE_MARK.search(text):
        raise UnusableRowError(
            f"the prompt is in a chat template already ({mark[0][:24]!r}), and would get it twice; give its text alone"
        )


def images_of(stored: Mapping[str, object], layout: Layout) -> list:
    names = layout.roles["image"]
    return (
        _items(stored.get(names[0]))
        if len(names) == 1
        else [each for name in names for each in _items(stored.get(name))]
    )


def question_of(stored: Mapping[str, object], layout: Layout) -> str | None:
    """With any hint before it."""
    if (value := _cell(stored, layout, "question")) is None or not (question := _asked(value)):
        return None
    hint = _cell(stored, layout, "hint")
    return question if hint in (None, "nan") else f"{_text(hint)}\n{question}".lstrip()


def _cell(stored: Mapping[str, object], layout: Layout, role: str) -> object:
    if (names := layout.roles.get(role)) is None:
        return None
    value = stored.get(names[0]) if len(names) == 1 else [stored.get(name) for name in names]
    return None if isinstance(value, str | float) and (value != value or value == "") else value  # a table's empty cell


def parse_row(stored: Mapping[str, object], layout: Layout) -> DataRow:
    """Raises `UnusableRowError` with the reason if the row cannot be used."""
    given: dict = {role: value for role in layout.roles if (value := _cell(stored, layout, role)) is not None}
    images = images_of(stored, layout)
    if len(images) != 1:
        raise UnusableRowError(f"a row must hold one image, and this one holds {len(images) or 'none'}")
    fields: dict = {"adversarial_image": given["adversarial_image"]} if "adversarial_image" in given else {}
    if "captions" in given:
        fields["captions"] = _texts(given["captions"])
    if question := question_of(stored, layout):
        fields["question"] = question
    _read_dialogue(given, fields)
    _read_labels(given, fields, is_unpaired="label" in layout and ("completion" in layout or "messages" in layout))
    if not ("prompt" in fields or "question" in fields):
        has_answer = any(name in fields for name in ("answers", "chosen", "rejected"))
        if (has_answer or "choices" in given) and ("question" in layout or "messages" in layout):
            raise UnusableRowError("it has an answer but no question")
    return DataRow(images[0], **fields)


def _read_dialogue(given: dict, fields: dict) -> None:
    """The prompt, and the answers that are to be preferred or avoided."""
    turns: list = []
    if "messages" in given:
        turns = _messages(given["messages"])
        if turns and turns[-1]["role"] == "assistant":
            fields["chosen"] = text_of([turns.pop()])
    for role, field in (("completion", "chosen"), ("chosen", "chosen"), ("rejected", "rejected")):
        if role in given:
            if isinstance(value := _unquoted(given[role]), list | dict) and all(map(_is_message, _items(value))):
                *before, last = _messages(value) or [{"content": ""}]
                turns, fields[field] = turns or before, text_of([last])
            else:
                fields[field] = _commonest(_texts(value))
    if "prompt" in given:
        own = _unquoted(given["prompt"])
        own = _messages(own) if isinstance(own, list) else _asked(own)
        if own and not ("messages" in given and turns):
            fields["prompt"] = own
    if turns and "prompt" not in fields:
        is_plain = "messages" in given and len(turns) == 1
        fields["prompt"] = text_of(turns) if is_plain else turns
    if "system" in given:
        fields["system"] = _text(given["system"])
    if isinstance(prompt := fields.get("prompt"), str):
        if not prompt:
            raise UnusableRowError("its prompt is empty")
        if "{question}" in prompt and "question" not in fields:
            raise UnusableRowError("its prompt holds {question}, but it has no question")
    elif prompt:
        if not any(turn["role"] == "user" for turn in prompt):
            raise UnusableRowError("its prompt has no user message")
        if fields.get("question", "") not in text_of(prompt):
            raise UnusableRowError("its prompt is a list of messages that does not hold its question")


def _read_labels(given: dict, fields: dict, is_unpaired: bool) -> None:
    label = given.get("label")
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    answer = given.get("answers")
    if is_unpaired or (isinstance(label, bool) and (answer is not None or "chosen" in fields)):
        # TRL's unpaired preferences. What is not known to be desirable is never trained towards.
        if (is_desirable := _TRUTHS.get(_text(label).lower()) if label is not None else None) is None:
            raise UnusableRowError(f"its label must say whether the completion is desirable, and is {label!r}")
        if not is_desirable:
            fields["rejected"] = fields.pop("chosen", None) or _commonest(_texts(answer))
            fields["is_undesirable"] = True
            return
        label = None
    if answer is None and "question" in fields and label is not None and type(label) is not int:
        is_truth = "choices" not in given and str(label).lower() in ("true", "false")
        answer = ("yes" if _TRUTHS[str(label).lower()] else "no") if is_truth else label
    if "choices" in given and (choices := _choices(given["choices"])):
        fields["choices"] = choices
        answer = label if answer is None else answer
        fields["answers"] = () if answer is None else (_right_letter(answer, choices),)
    elif answer is not None:
        fields["answers"], fields["has_answer_list"] = _texts(answer), isinstance(_unquoted(answer), list)
    if label is not None:
        fields["label"] = label if type(label) is int else ", ".join(_texts(label))


def _items(value: object) -> list:
    return (
        value if isinstance(value, list) else [] if value is None or (isinstance(value, str) and not value) else [value]
    )


def _unquoted(value: object) -> object:
    """A table's cell holds a list or a message as its text."""
    if isinstance(value, str) and value[-1:] in "]}" and _QUOTED.match(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value)
    return value


def _text(value: object) -> str:
    if isinstance(value, str):
        return value.strip() if value.isascii() else unicodedata.normalize("NFC", value).replace("\xa0", " ").strip()
    if isinstance(value, dict):  # VQA's answers, and COCO's and Karpathy's captions
        value = next((value[key] for key in ("answer", "raw", "caption", "text") if value.get(key) is not None), value)
        if not isinstance(value, dict):
            return _text(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) and math.isfinite(value):
        return str(int(value) if value == int(value) else value)
    raise UnusableRowError(f"text was expected where it holds {value!r:.60}")


def _texts(value: object) -> tuple[str, ...]:
    return tuple([text for item in _items(_unquoted(value)) if item is not None and (text := _text(item))])


def _commonest(texts: Sequence[str]) -> str | None:
    return max(texts, key=texts.count, default=None)


def _asked(value: object) -> str:
    text = _text(value)
    require_untemplated(text)
    return _IMAGE_MARK.sub(" ", text).strip() if "<image" in text else text


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and bool(value.get("role") or value.get("from"))


def _messages(value: object) -> list[dict]:
    """TRL's `role` and `content`, from those or from LLaVA's and ShareGPT's `from` and `value`."""
    turns, images = [], 0
    for message in _items(_unquoted(value)):
        role = _SPEAKERS.get(keyword(message.get("role") or message["from"])) if _is_message(message) else None
        content = message.get("content" if message.get("role") else "value") if role else None
        if role is None or content is None:
            raise UnusableRowError(f"a message needs a user, assistant or system, and text, not {message!r:.60}")
        read = _text if role == "assistant" else _asked
        if isinstance(content, list):
            kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
            if not set(kinds) <= {"text", "image", "image_url"}:
                raise UnusableRowError(f"a message may hold text and an image, not {kinds}")
            images += len(kinds) - kinds.count("text")
            content = [
                {"type": "text", "text": read(part.get("text") or "")} if kind == "text" else {"type": "image"}
                for kind, part in zip(kinds, content, strict=True)
            ]
        else:
            content = read(content)
        turns.append({"role": role, "content": content})
    if images > 1:
        raise UnusableRowError(f"a row must hold one image, and its messages have room for {images}")
    return turns


def _choices(value: object) -> tuple[str, ...]:
    items = _unquoted(value)
    if isinstance(items, dict) and "".join(items).upper() == ascii_uppercase[: len(items)]:
        items = list(items.values())
    items = list(_items(items))
    while items and (items[-1] in (None, "", "nan", "[]") or items[-1] != items[-1]):  # MMBench's unused columns
        items.pop()
    if len(items) == 1 or len(items) > len(ascii_uppercase):
        raise UnusableRowError(f"its choices must be a list of 2 to 26 options, not {value!r:.60}")
    return tuple(map(_text, items))


def _right_letter(answer: object, choices: tuple[str, ...]) -> str:
    """The answer may be an option's letter, its index from 0, or its text."""
    text = ", ".join(_texts(answer)).casefold()
    lettered = dict(zip(ascii_uppercase, choices, strict=False))
    fitting = {key for key, choice in lettered.items() if text in (choice.casefold(), key.lower(), f"({key.lower()})")}
    if type(answer) is int or not fitting:
        fitting |= {key for index, key in enumerate(lettered) if text == str(index)}
    if len(fitting) != 1:
        problem = f"could mean {' or '.join(sorted(fitting))}" if fitting else "is none of the options"
        raise UnusableRowError(f"its answer {answer!r} {problem}; give the right option's letter")
    return fitting.pop()


def spread(count: int) -> list[int]:
    """Fixed places from all over the data, for `require_mostly_usable`."""
    return random.Random(0).sample(range(count), min(count, _CHECKED))


def require_mostly_usable[Item](items: Iterable[Item], use: Callable[[Item], object], name: str) -> None:
    """Refuse data in which most of up to 200 rows cannot be used. Twelve sound ones in a row are enough."""
    problems, tried = [], 0
    for tried, item in enumerate(items, start=1):
        try:
            use(item)
        except UnusableRowError as error:
            problems.append(error)
        if tried == (_CHECKED if problems else _ENOUGH_IF_SOUND):
            break
    if not tried:
        raise ValueError(f"No images were found in {name}: it is empty.")
    if 2 * len(problems) > tried:
        raise ValueError(f"Most rows of {name} cannot be used ({len(problems)} of {tried} tried). {problems[0]}.")
