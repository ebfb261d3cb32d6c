"""Runs a named attack on a batch, supplying whatever it needs: answers, captions, precision, a noisy input."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from tqdm.auto import tqdm

from ..attacks import Attack, AttackResult, Objective, seed_for
from ..attacks.budget import Start
from ..attacks.reduction import Reduced, reduced
from ..attacks.searches import BrokenCheck
from ..attacks.tokens import Encoder
from ..models import AnsweringModel, ContrastiveEncoder, Prompt, load_encoder, load_vlm
from ..models.answering import THINKING_LENGTH
from ..models.devices import half_precision, quickest_attention
from ..models.encoders import is_open_clip
from ..models.footprint import footprint
from ..models.gradient_check import cut_gradient
from ..models.loading import is_vlm, load_config, splits_images
from ..models.pixels import to_device, to_host
from .batching import suitable_dtype
from .config import AttackSettings
from .tasks.captions import Captions

logger = logging.getLogger(__name__)

_FIRST_CHECK = 5


def load_target(name: str, device: torch.device, settings: AttackSettings) -> Encoder:
    dtype = settings.dtype or suitable_dtype([name], device, settings.trust_remote_code)
    loading = {"dtype": getattr(torch, dtype), "trust_remote_code": settings.trust_remote_code}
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


def require_whole_gradients(model: Encoder, through_language_model: bool) -> None:
    if cut := cut_gradient(model, through_language_model):
        raise ValueError(
            f"An attack on this model would be too weak to trust: {cut}. The Square search needs no gradient."
        )


def add_gaussian_noise(picture: Tensor, deviation: float, generator: torch.Generator) -> Tensor:
    """Rounded to whole levels. A float picture's gradient passes straight through."""
    noise = torch.randn(picture.shape, generator=generator).to(picture.device).mul_(255 * deviation)
    noisy = noise.add_(picture.detach()).round_().clamp_(0, 255)
    return picture + (noisy - picture.detach()) if picture.is_floating_point() else noisy.byte()


def writes_target(vlm: AnsweringModel, answer: str, target: str | None) -> bool | None:
    return None if target is None else vlm.chat.holds(answer, target)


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
        self.thinking_length, self._copies = thinking_length, WeakTensorKeyDictionary()
        self.vlm = model if isinstance(model, AnsweringModel) else None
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
        photos = self.reduce(pictures)
        texts = self._captions(pictures, captions) if attack.needs_caption else []
        objective = attack.objective(self.model, [each.copy for each in photos], prompts, answers, texts, self.paired)
        is_broken = self._writes(attack.target, prompts, photos) if attack.target else None
        dtype = half_precision(self.model.device) if half else None
        return self.search(attack, objective, photos, epsilon, seeds, dtype, start, is_broken, attack.name)

    def reduce(self, pictures: Sequence[Tensor]) -> list[Reduced]:
        """What a search works on. Each picture's copy is made once."""
        for picture in pictures:
            if picture not in self._copies:
                copy = reduced(picture, self.model.preprocess).copy
                self._copies[picture] = None if copy is picture else copy
        return [Reduced(each, each if self._copies[each] is None else self._copies[each]) for each in pictures]

    def search(
        self,
        attack: Attack,
        objective: Objective,
        photos: Sequence[Reduced],
        epsilon: float,
        seeds: Sequence[int],
        dtype: torch.dtype | None,
        start: Start | Sequence[Tensor] | None,
        is_broken: BrokenCheck | None,
        title: str,
    ) -> AttackResult:
        """Run `attack`'s search under autocast to `dtype`. The objective and the check are shown the photos' copies."""
        pictures = to_device([each.copy for each in photos], self.model.device)
        if start is not None and not isinstance(start, str):
            start = [photo.shrunk(picture) for photo, picture in zip(photos, start, strict=True)]
        if self.gaussian_noise:
            objective = self._through_noise(objective, seeds, photos)
        if dtype:
            objective = torch.autocast(self.model.device.type, dtype)(objective)
        # A slow search shows its own progress, since the run's bar moves only when a batch is done.
        passes = ((attack.steps or 0) + 1) * (1 if attack.search == "square" else self.draws)
        quiet = os.environ.get("RANK", "0") != "0"
        tokens = footprint(self.model, photos[0].copy).longest_row if dtype else 0
        attention = quickest_attention(self.model.model, self.model.device, dtype, tokens)
        with attention, tqdm(desc=title, total=passes, unit="pass", leave=False, delay=10, disable=quiet) as bar:

            def counted(attacked: list[Tensor], rows: list[int]) -> Tensor:
                bar.update()
                return objective(attacked, rows)

            result = attack.run(counted, pictures, epsilon, seeds, start, is_broken, self.draws)
        return replace(
            result, pictures=[photo.enlarged(each) for photo, each in zip(photos, result.pictures, strict=True)]
        )

    def _captions(self, pictures: Sequence[Tensor], given: Sequence[str | None]) -> list[str]:
        if self.vlm is None or (given and all(given)):
            return [str(caption) for caption in given]
        own = self.vlm.answer(pictures, [Captions.prompt] * len(pictures), Captions.max_completion_length)
        return [caption or fallback for caption, fallback in zip(given or own, own, strict=True)]

    def _through_noise(self, objective: Objective, seeds: Sequence[int], photos: Sequence[Reduced]) -> Objective:
        """The attacker knows the defence, and meets a fresh draw of its noise at each pass."""
        generators = [torch.Generator().manual_seed(seed_for(seed, "defence")) for seed in seeds]
        deviations = [self.gaussian_noise * each.scale for each in photos]  # shrinking averages the noise

        def noisy(pictures: list[Tensor], rows: list[int]) -> Tensor:
            pairs = zip(pictures, rows, strict=True)
            return objective(
                [add_gaussian_noise(picture, deviations[row], generators[row]) for picture, row in pairs], rows
            )

        return noisy

    def _writes(self, target: str, prompts: Sequence[Prompt], photos: Sequence[Reduced]) -> BrokenCheck:
        vlm, steps, due = self.vlm, count(), _FIRST_CHECK
        assert vlm is not None
        length = len(vlm.chat.answer_ids(prompts[0], target))

        @torch.no_grad()
        def check(pictures: list[Tensor], rows: list[int]) -> list[bool]:
            nonlocal due
            if (step := next(steps)) < due:
                return [False] * len(rows)
            due = step + max(_FIRST_CHECK, step // 4)  # a check costs about a step
            whole = [photos[row].enlarged(picture) for row, picture in zip(rows, to_host(pictures), strict=True)]
            encodings = vlm.view(whole, [prompts[row] for row in rows])
            return [vlm.chat.holds(each.text, target) for each in vlm.reply(encodings, length, self.thinking_length)]

        return check
