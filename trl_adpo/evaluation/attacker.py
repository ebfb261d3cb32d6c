"""Runs a named attack on a batch, supplying whatever it needs: answers, captions, precision, a noisy input."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..attacks import Attack, Found, Objective, seed_for
from ..attacks.budget import Start
from ..attacks.searches import BrokenCheck
from ..attacks.tokens import Encoder
from ..models import ContrastiveEncoder, VisionLanguageModel, load_encoder, load_vlm
from ..models.encoders import is_open_clip
from ..models.loading import half_precision, is_vlm, load_config, splits_images
from .config import AttackSettings
from .tasks import CAPTION_PROMPT

logger = logging.getLogger(__name__)

_CAPTION_LENGTH = 32


def load_target(name: str, device: torch.device, settings: AttackSettings) -> Encoder:
    loading = {"dtype": getattr(torch, settings.dtype), "trust_remote_code": settings.trust_remote_code}
    if is_open_clip(name) or not is_vlm(load_config(name, **loading)):
        return load_encoder(name, device, **loading)
    vlm = load_vlm(name, device, settings.do_image_splitting, **loading)
    if splits_images(vlm.processor) and device.type == "cpu":
        logger.warning(
            "%s cuts each photo into many tiles. On a CPU, `--do_image_splitting false` is far faster.", name
        )
    return vlm


def add_gaussian_noise(picture: Tensor, deviation: float, generator: torch.Generator) -> Tensor:
    """Rounded to whole levels. A float picture's gradient passes straight through."""
    noise = torch.randn(picture.shape, generator=generator).to(picture.device) * (255 * deviation)
    noisy = (picture.detach() + noise).round().clamp(0, 255)
    return picture + (noisy - picture.detach()) if picture.is_floating_point() else noisy.byte()


class Attacker:
    def __init__(self, model: Encoder, paired: ContrastiveEncoder | None = None, gaussian_noise: float = 0) -> None:
        self.model, self.gaussian_noise = model, gaussian_noise
        self.vlm = model if isinstance(model, VisionLanguageModel) else None
        self.paired = paired or (model if isinstance(model, ContrastiveEncoder) and model.has_text else None)
        if paired is not None:  # a text encoder for another tower fails here, not after long work
            with torch.no_grad():
                paired.embed_states(model.tower_states([torch.full((3, 64, 64), 100, dtype=torch.uint8)])[1])

    def resolve(self, attack: Attack, has_captions: bool = False) -> Attack:
        can_caption = has_captions or self.vlm is not None
        if self.paired and not can_caption and attack.needs_caption and attack.name != "vt":
            raise ValueError(f"`{attack.name}` needs a caption, and a bare encoder cannot write one. Give `caption`.")
        return attack.resolve(self.vlm is not None, self.paired is not None and can_caption)

    def run(
        self,
        attack: Attack,
        pictures: Sequence[Tensor],
        epsilon: float,
        seeds: Sequence[int],
        prompts: Sequence[str],
        *,
        answers: Sequence[list[int]] = (),
        captions: Sequence[str | None] = (),
        half: bool = False,
        start: Start | Sequence[Tensor] | None = None,
        is_broken: BrokenCheck | None = None,
    ) -> Found:
        pictures = [picture.to(self.model.device) for picture in pictures]
        texts = self._captions(pictures, captions) if attack.needs_caption else []
        objective = attack.objective(self.model, pictures, prompts, answers, texts, self.paired)
        if self.gaussian_noise:
            objective = self._through_noise(objective, seeds)
        if half and (dtype := half_precision(self.model.device)):
            objective = torch.autocast(self.model.device.type, dtype)(objective)
        if attack.target and is_broken is None:
            is_broken = self._writes(attack.target, prompts)
        # A slow search shows its own progress, since the run's bar moves only when a batch is done.
        quiet = os.environ.get("RANK", "0") != "0"
        with tqdm(
            desc=attack.name, total=(attack.steps or 0) + 1, unit="pass", leave=False, delay=10, disable=quiet
        ) as bar:

            def counted(attacked: list[Tensor], rows: list[int]) -> Tensor:
                bar.update()
                return objective(attacked, rows)

            return attack.run(counted, pictures, epsilon, seeds, start, is_broken)

    def _captions(self, pictures: Sequence[Tensor], given: Sequence[str | None]) -> list[str]:
        if self.vlm is None or (given and all(given)):
            return [str(caption) for caption in given]
        own = self.vlm.answer(pictures, [CAPTION_PROMPT] * len(pictures), _CAPTION_LENGTH)
        return [caption or fallback for caption, fallback in zip(given or own, own, strict=True)]

    def _through_noise(self, objective: Objective, seeds: Sequence[int]) -> Objective:
        """The attacker knows the defence, and meets a fresh draw of its noise at each step."""
        generators = [torch.Generator().manual_seed(seed_for(seed, "defence")) for seed in seeds]

        def noisy(pictures: list[Tensor], rows: list[int]) -> Tensor:
            pairs = zip(pictures, rows, strict=True)
            return objective(
                [add_gaussian_noise(picture, self.gaussian_noise, generators[row]) for picture, row in pairs], rows
            )

        return noisy

    def _writes(self, target: str, prompts: Sequence[str]) -> Callable[[list[Tensor], list[int]], list[bool]]:
        vlm: Any = self.vlm

        def check(pictures: list[Tensor], rows: list[int]) -> list[bool]:
            wanted = [vlm.chat.answer_ids(prompts[row], target) for row in rows]
            said = vlm.answer(
                [picture.byte().cpu() for picture in pictures],
                [prompts[row] for row in rows],
                max(map(len, wanted)) + 1,
            )
            return [answer == vlm.chat.decode(ids) for answer, ids in zip(said, wanted, strict=True)]

        return check
