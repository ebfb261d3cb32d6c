"""Prompts and answers as the tokens that a model's chat template gives them."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import ProcessorMixin

from ..files import Json
from .pixels import require_not_too_thin

Prompt = str | list[Json]  # plain text, or TRL's list of messages

# What a processor returns besides the pixels, and the language model's side needs.
TOKEN_INPUTS = ("input_ids", "token_type_ids", "mm_token_type_ids")
ROW_INPUTS = ("image_grid_thw", "qformer_input_ids")
_CACHED_PROMPTS = 256
_THOUGHTS_OPEN, _THOUGHTS_CLOSE = "<think>", "</think>"


def text_of(answer: Prompt) -> str:
    """An answer's text, whether it was given plain or as messages."""
    if isinstance(answer, str):
        return answer
    return "".join(part["text"] for part in _parts(answer[-1]["content"]) if part["type"] == "text")


def whole_text(prompt: Prompt) -> str:
    """A prompt's text, a line for each message."""
    return prompt if isinstance(prompt, str) else "\n".join(text_of([message]) for message in prompt)


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    # Arrow gives every part every key, and some templates look only at which keys exist.
    return [{"type": "text", "text": part["text"]} if part["type"] == "text" else {"type": "image"} for part in content]


class Wording(Protocol):
    """How a model's answers go from text to tokens and back."""

    stop_ids: list[int]

    def refusal(self, prompt: Prompt, picture: Tensor) -> str | None:
        """Why the model cannot be shown this row, or else `None`."""

    def answer_ids(self, prompt: Prompt, answer: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def spell_out(self, ids: list[int]) -> str:
        """As `decode`, with the special tokens and the white space around the text."""

    def spellings(self, text: str) -> frozenset[tuple[int, ...]]:
        """The ways in which the model could write `text`."""

    def holds(self, answer: str, target: str) -> bool:
        """Whether an answer is a hit for an attack towards `target`."""


class Chat:
    def __init__(self, processor: ProcessorMixin, stop_ids: Iterable[int], placeholder_ids: Iterable[int]) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.stop_ids = list(stop_ids)
        marks = self.tokenizer.convert_ids_to_tokens(list(placeholder_ids))
        marks += [getattr(processor, name, None) for name in ("image_token", "video_token")]
        self._placeholders = {str(mark) for mark in marks if mark}
        self._cache: OrderedDict[tuple[str, int, int], dict[str, Tensor]] = OrderedDict()
        self._known_spellings: dict[str, frozenset[tuple[int, ...]]] = {}  # a cached method cannot be pickled

    def prompt_inputs(self, prompt: Prompt, picture: Tensor) -> dict[str, Tensor]:
        """One row's unpadded inputs, less the pixels. They depend on the picture's size alone."""
        key = (repr(prompt), picture.shape[1], picture.shape[2])
        if key not in self._cache:
            require_not_too_thin(self.processor.image_processor, picture)
            text = self._render(prompt)
            bos = self.tokenizer.bos_token
            inputs = self.processor(
                text=[text],
                images=[[picture.detach().byte().cpu()]],
                return_tensors="pt",
                input_data_format="channels_first",
                **({"add_special_tokens": False} if bos and text.startswith(bos) else {}),
            )
            self._cache[key] = {name: inputs[name][0] for name in TOKEN_INPUTS + ROW_INPUTS if name in inputs}
            self._cache[key]["pixel_count"] = torch.tensor(inputs["pixel_values"].numel())
            if len(self._cache) > _CACHED_PROMPTS:
                self._cache.popitem(last=False)
        return self._cache[key]

    def refusal(self, prompt: Prompt, picture: Tensor) -> str | None:
        """Why the processor or the chat template cannot take this row, such as an extreme shape, or else `None`."""
        try:
            self.prompt_inputs(prompt, picture)
        except (ValueError, RuntimeError, ArithmeticError, TemplateError) as error:
            return f"the processor refuses this {picture.shape[2]}x{picture.shape[1]} image or its prompt ({error})"
        return None

    def answer_ids(self, prompt: Prompt, answer: str) -> list[int]:
        """A given answer as the template writes it, up to its end token. One is added if the template has none."""
        answer = self._without_placeholders(answer)
        if self.processor.chat_template is None:
            ids = self._tokenize(answer)
        else:
            # Tokenised in context, because a leading space changes the first token.
            head, whole = self._render(prompt), self._render(prompt, answer)
            ids = self._tokenize(whole)
            start = shared_length(self._tokenize(head), ids)
            ids = ids[start:] if set(ids[start:]) & set(self.stop_ids) else self._tokenize(whole.rstrip())[start:]
        return self.until_end([*ids, self.stop_ids[0]])

    def until_end(self, ids: list[int]) -> list[int]:
        """What follows the first end token is never generated."""
        return ids[: next((at + 1 for at, token in enumerate(ids) if token in self.stop_ids), None)]

    def answer_start(self, prompt_ids: Tensor, ids: list[int]) -> int | None:
        """Where the answer begins, after any thoughts. `None` if the thoughts have not ended."""
        text = self.tokenizer.decode(ids)
        if _THOUGHTS_CLOSE in text:
            return bisect_left(range(len(ids)), True, key=lambda at: _THOUGHTS_CLOSE in self.tokenizer.decode(ids[:at]))
        opened = self.tokenizer.decode(prompt_ids[-8:]).rstrip().endswith(_THOUGHTS_OPEN)
        return None if opened or text.lstrip().startswith(_THOUGHTS_OPEN) else 0

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def spell_out(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def holds(self, answer: str, target: str) -> bool:
        """In any case. Some tokenizers write the target with other spacing."""
        ids = self._tokenize(target)
        respaced = target if self.tokenizer.unk_token_id in ids else self.decode(ids) or target
        return any(text.casefold() in answer.casefold() for text in (target, respaced))

    def spellings(self, text: str) -> frozenset[tuple[int, ...]]:
        if text not in self._known_spellings:
            self._known_spellings[text] = self._spellings(text)
        return self._known_spellings[text]

    def _spellings(self, text: str) -> frozenset[tuple[int, ...]]:
        """The tokens of `text` in each usual case, after a space and after none. Unknown words give none."""
        found = set()
        for before, space in (("a", " "), ("\n", "")):  # in context, since tokenizers treat a text's start apart
            context = self._tokenize(before)
            for form in {text, text.lower(), text.capitalize(), text.title(), text.upper()}:
                ids = self._tokenize(before + space + form)
                found.add(tuple(ids[shared_length(context, ids) :]))
        return frozenset(ids for ids in found if ids and self.tokenizer.unk_token_id not in ids)

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _without_placeholders(self, text: str) -> str:
        # LLaVA-style data marks the picture's place in the text. The template adds the real mark.
        while marks := [mark for mark in self._placeholders if mark in text]:
            text = text.replace(marks[0], "").strip()
        return text

    def _render(self, prompt: Prompt, answer: str | None = None) -> str:
        if self.processor.chat_template is None:
            # BLIP's processors add their own image tokens.
            mark = "" if hasattr(self.processor, "num_query_tokens") else str(self.processor.image_token)
            return mark + self._without_placeholders(text_of(prompt))
        messages: list[Json] = [
            {"role": message["role"], "content": _parts(message["content"])}
            for message in ([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        ]
        parts = [part for message in messages for part in message["content"]]
        for part in parts:
            if part["type"] == "text":
                part["text"] = self._without_placeholders(part["text"])
        places = sum(part["type"] == "image" for part in parts)
        users = [message for message in messages if message["role"] == "user"]
        if places > 1 or not users:
            raise ValueError(f"A prompt needs a user message and has room for one image. Found {prompt!r}.")
        if not places:
            users[0]["content"].insert(0, {"type": "image"})
        if answer is not None:
            messages.append({"role": "assistant", "content": _parts(answer)})
        return self.processor.apply_chat_template(messages, add_generation_prompt=answer is None, tokenize=False)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many tokens two sequences share at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
