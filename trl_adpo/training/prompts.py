"""The prompt that each row is shown with, and whether the model can be shown the row at all."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from ..attacks import seed_for
from ..data import fill_prompt
from ..images import UnusableRowError
from ..models.chat import Prompt, Wording
from .rows import Row, Rows, skip
from .settings import PairSettings


@dataclass(frozen=True)
class Prompter:
    """Call it with rows to get their prompts: each row's own, or else one from the `prompt` setting."""

    chat: Wording
    settings: PairSettings

    def __call__(self, rows: Sequence[Row]) -> list[Prompt]:
        return [fill_prompt(self._wording(row), row.data.question, row.data.choices, row.data.system) for row in rows]

    def check(self, row: Row) -> None:
        """Raise `UnusableRowError` if the model cannot be shown this row."""
        if not (row.data.prompt or row.data.question) and "{question}" in self._wording(row):
            raise UnusableRowError(f"{row.place}: `prompt` holds {{question}}, but this row has no question")
        if refusal := self.chat.refusal(self([row])[0], row.pixels):
            raise UnusableRowError(f"{row.place}: {refusal}")

    def usable(self, rows: Rows) -> Rows:
        """Without the rows that fail `check`, which are named in a warning."""
        slots = list(rows.slots)
        for at, row in enumerate(slots):
            try:
                if row is not None:
                    self.check(row)
            except UnusableRowError as error:
                skip(error)
                slots[at] = None
        return Rows(slots)

    def _wording(self, row: Row) -> Prompt:
        if row.data.prompt:
            return row.data.prompt
        prompt = self.settings.prompt
        if isinstance(prompt, list):  # by the pixels, so the draw is the same in any batch, on any rank, after a resume
            prompt = prompt[seed_for(self.settings.seed, zlib.crc32(row.pixels.numpy().data)) % len(prompt)]
        return "{question}" if row.data.question and "{question}" not in prompt else prompt
