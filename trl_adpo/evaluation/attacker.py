"""Runs a named attack on a batch, supplying whatever it needs: answers, captions, precision, a noisy input."""

import logging
import os
from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..attacks import Attack, AttackResult, Objective, seed_for
from ..attacks.budget import Start
from ..attacks.searches import BrokenCheck
from ..attacks.tokens import Encoder
from ..models import ContrastiveEncoder, Prompt, VisionLanguageModel, load_encoder, load_vlm
from ..models.encoders import is_open_clip
from ..models.loading import half_precision, is_vlm, load_config, splits_images
from ..models.vlm import THINKING_LENGTH
from .config import AttackSettings
from .tasks.captions import Captions

logger = logging.getLogger(__name__)

_FIRST_CHECK = 5


def load_target(name: str, device: torch.device, settings: AttackSettings) -> Encoder:
    loading = {"dtype": getattr(torch, settings.dtype), "trust_remote_code": settings.trust_remote_code}
    if is_open_clip(name) or not is_vlm(load_config(name, **loading)):
        return load_encoder(name, device, **loading)
    vlm = load_vlm(name, device, settings.do_image_splitting, **loading)
    if settings.do_image_splitting is not None and splits_images(vlm.processor) is None:
        logger.warning("`do_image_splitting` has no effect on %s, whose processor has no such setting.", name)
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


def writes_target(vlm: VisionLanguageModel, answer: str, target: str | None) -> bool | None:
    """Whether an answer holds the target, in any case. Some tokenizers write it with other spacing."""
    if target is None:
        return None
    ids = vlm.chat.tokenizer(target, add_special_tokens=False)["input_ids"]
    respaced = target if vlm.chat.tokenizer.unk_token_id in ids else vlm.chat.decode(ids) or target
    return any(text.casefold() in answer.casefold() for text in (target, respaced))


class Attacker:
    """Under the `gaussian_noise` defence, each gradient is averaged over `draws` draws of the noise."""

    def __init__(
        self,
        model: Encoder,
        paired: ContrastiveEncoder | None = None,
        gaussian_noise: float = 0,
        draws: int = 1,
        thinking_length: int = THINKING_LENGTH,
    ) -> None:
        self.model, self.gaussian_noise, self.draws = model, gaussian_noise, draws
        self.thinking_length = thinking_length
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
        prompts: Sequence[Prompt],
        *,
        answers: Sequence[list[int]] = (),
        captions: Sequence[str | None] = (),
        half: bool = False,
        start: Start | Sequence[Tensor] | None = None,
    ) -> AttackResult:
        """Run a named attack with its own objective."""
        pictures = [picture.to(self.model.device) for picture in pictures]
        texts = self._captions(pictures, captions) if attack.needs_caption else []
        objective = attack.objective(self.model, pictures, prompts, answers, texts, self.paired)
        is_broken = self._writes(attack.target, prompts) if attack.target else None
        dtype = half_precision(self.model.device) if half else None
        return self.search(attack, objective, pictures, epsilon, seeds, dtype, start, is_broken, attack.name)

    def search(
        self,
        attack: Attack,
        objective: Objective,
        pictures: Sequence[Tensor],
        epsilon: float,
        seeds: Sequence[int],
        dtype: torch.dtype | None,
        start: Start | Sequence[Tensor] | None,
        is_broken: BrokenCheck | None,
        title: str,
    ) -> AttackResult:
        """Run `attack`'s search on any objective, under autocast to `dtype`."""
        pictures = [picture.to(self.model.device) for picture in pictures]
        if self.gaussian_noise:
            objective = self._through_noise(objective, seeds)
        if dtype:
            objective = torch.autocast(self.model.device.type, dtype)(objective)
        # A slow search shows its own progress, since the run's bar moves only when a batch is done.
        passes = ((attack.steps or 0) + 1) * (1 if attack.search == "square" else self.draws)
        quiet = os.environ.get("RANK", "0") != "0"
        with tqdm(desc=title, total=passes, unit="pass", leave=False, delay=10, disable=quiet) as bar:

            def counted(attacked: list[Tensor], rows: list[int]) -> Tensor:
                bar.update()
                return objective(attacked, rows)

            return attack.run(counted, pictures, epsilon, seeds, start, is_broken, self.draws)

    def _captions(self, pictures: Sequence[Tensor], given: Sequence[str | None]) -> list[str]:
        if self.vlm is None or (given and all(given)):
            return [str(caption) for caption in given]
        own = self.vlm.answer(pictures, [Captions.prompt] * len(pictures), Captions.max_completion_length)
        return [caption or fallback for caption, fallback in zip(given or own, own, strict=True)]

    def _through_noise(self, objective: Objective, seeds: Sequence[int]) -> Objective:
        """The attacker knows the defence, and meets a fresh draw of its noise at each pass."""
        generators = [torch.Generator().manual_seed(seed_for(seed, "defence")) for seed in seeds]

        def noisy(pictures: list[Tensor], rows: list[int]) -> Tensor:
            pairs = zip(pictures, rows, strict=True)
            return objective(
                [add_gaussian_noise(picture, self.gaussian_noise, generators[row]) for picture, row in pairs], rows
            )

        return noisy

    def _writes(self, target: str, prompts: Sequence[Prompt]) -> BrokenCheck:
        vlm, steps, due = self.vlm, count(), _FIRST_CHECK
        assert vlm is not None
        length = len(vlm.chat.answer_ids(prompts[0], target))

        @torch.no_grad()
        def check(pictures: list[Tensor], rows: list[int]) -> list[bool]:
            nonlocal due
            if (step := next(steps)) < due:
                return [False] * len(rows)
            due = step + max(_FIRST_CHECK, step // 4)  # a check costs about a step
            encodings = vlm.view([picture.byte().cpu() for picture in pictures], [prompts[row] for row in rows])
            return [
                bool(writes_target(vlm, each.text, target))
                for each in vlm.reply(encodings, length, self.thinking_length)
            ]

        return check
