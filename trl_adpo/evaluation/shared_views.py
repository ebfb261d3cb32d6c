"""One pass of the tower for all the questions about a photo."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..models import AnsweringModel, Encoding, Prompt, VisionLanguageModel


class SharedViews:
    """Stands in for `vlm.view` on 8-bit pictures. It remembers its last one, so the weights must not change."""

    def __init__(self, vlm: AnsweringModel) -> None:
        self.vlm = vlm
        self._last: list[tuple[Tensor, Encoding]] = []

    def __call__(self, pictures: Sequence[Tensor], prompts: Sequence[Prompt]) -> list[Encoding]:
        vlm = self.vlm
        if not isinstance(vlm, VisionLanguageModel) or vlm.family.has_q_former:  # a Q-Former may read the question
            return vlm.view(pictures, prompts)
        known = [*(picture for picture, _ in self._last), *pictures]
        firsts = [next(at for at, other in enumerate(known) if torch.equal(picture, other)) for picture in pictures]
        encodings = {at: encoding for at, (_, encoding) in enumerate(self._last)}
        if new := {at: prompt for at, prompt in zip(firsts, prompts, strict=True) if at not in encodings}:
            encodings.update(zip(new, vlm.view([known[at] for at in new], list(new.values())), strict=True))
        self._last = [(pictures[-1], encodings[firsts[-1]])]
        return [
            replace(encodings[at], inputs=vlm.chat.prompt_inputs(prompt, known[at]))
            for at, prompt in zip(firsts, prompts, strict=True)
        ]
