"""`trl-adpo attack`: attacked copies of pictures, in memory or as PNG files."""

import json
import logging
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from ..attacks import Attack, check_epsilon, seed_for
from ..attacks.tokens import Encoder
from ..files import atomic_file
from ..images import read_picture, to_image
from ..models import load_text_encoder
from .attacker import Attacker, load_target
from .config import AttackConfig, AttackSettings
from .runs import Run, describe, picture_batches, process_state, suitable_batch_size, versions
from .samples import Sample, choose, digest, read_samples
from .tasks import CAPTION_PROMPT

logger = logging.getLogger(__name__)

MANIFEST = "attack.json"
PHOTOS = "photos.jsonl"
_ANSWER_LENGTH = 32


def attack(
    model: str | Encoder,
    images: Sequence[Any],
    attack: str = "vt",
    epsilon: float | str = 8 / 255,
    captions: Sequence[str] | None = None,
    **settings: Any,
) -> list[Image.Image]:
    """Attacked 8-bit copies of `images` (paths, PIL images or arrays), at their own sizes.

    `model` is a name, or what `trl_adpo.models.wrap(model, processor)` or `load_encoder` returns. The other settings
    are `AttackConfig`'s. Each image's `info["attack"]` names the attack that was really run.
    """
    options, budget = AttackSettings(**settings), check_epsilon(epsilon)
    options.check_attacks([attack])
    if captions is not None and len(captions) != len(images):
        raise ValueError(f"There are {len(images)} images but {len(captions)} captions.")
    target = load_target(model, process_state().device, options) if isinstance(model, str) else model
    paired = load_text_encoder(options.text_encoder, target.device) if options.text_encoder else None
    attacker = Attacker(target, paired)
    chosen = attacker.resolve(options.named(attack), captions is not None)
    results = []
    size = options.batch_size or suitable_batch_size(target)
    for rows in picture_batches(range(len(images)), lambda row: read_picture(images[row]), size):
        pictures = list(rows.values())
        seeds = [seed_for(options.seed, zlib.crc32(picture.numpy().data)) for picture in pictures]
        texts = [captions[row] for row in rows] if captions else []
        prompts = [options.prompt or CAPTION_PROMPT] * len(rows)
        for picture, record in _attack_batch(attacker, chosen, options, budget, pictures, seeds, prompts, texts):
            if record["faulty"]:
                raise RuntimeError(
                    "The attack met a zero or NaN gradient, so its result says nothing about robustness."
                )
            results.append(to_image(picture))
            results[-1].info.update(record, attack=chosen.name)
    return results


def attack_folder(config: AttackConfig | None = None, **settings: Any) -> dict[str, Any]:
    """Write an attacked PNG of each photo, `attack.json` and `photos.jsonl`. Run it again to resume."""
    config = config or AttackConfig(**settings)
    task, samples = read_samples(config.images, image_dir=config.image_dir)
    photos = list({sample.name: sample for sample in samples}.values())
    outputs = output_names([photo.name for photo in photos])
    photos = choose(photos, config.limit, config.seed)

    device = process_state().device
    target = load_target(config.model, device, config)
    attacker = Attacker(target, load_text_encoder(config.text_encoder, device) if config.text_encoder else None)
    chosen = attacker.resolve(config.named(config.attack), task == "captions" or config.caption is not None)
    if chosen.name != config.attack:
        logger.warning("The semantics term needs a paired text encoder and a caption. Running `%s`.", chosen.name)
    manifest = (
        config.recorded() | asdict(chosen) | describe(target) | {"attack": chosen.name, "data_sha256": digest(photos)}
    )
    del manifest["name"]
    run = Run(config.output_dir, MANIFEST, manifest)

    mine = run.share(len(photos))
    waiting = [index for index in mine if not run.has(f"{index:06d}")]
    bar = tqdm(
        desc=chosen.name,
        total=len(mine),
        initial=len(mine) - len(waiting),
        unit="photo",
        disable=not run.state.is_main_process,
    )

    def finish(index: int, **record: Any) -> None:
        run.write(f"{index:06d}", {"source": photos[index].name, **record})
        bar.update()

    size = config.batch_size or suitable_batch_size(target)
    for pictures in picture_batches(
        waiting, lambda at: photos[at].picture(), size, lambda at, why: finish(at, skipped=why)
    ):
        batch = [photos[index] for index in pictures]
        results = _attack_batch(
            attacker,
            chosen,
            config,
            config.epsilon,
            list(pictures.values()),
            [photo.seed(config.seed) for photo in batch],
            [photo.prompt or config.prompt or CAPTION_PROMPT for photo in batch],
            [photo.references[0] if task == "captions" else config.caption for photo in batch],
        )
        for index, photo, (picture, record) in zip(pictures, batch, results, strict=True):
            run.save_picture(outputs[photo.name], picture)
            finish(index, output=outputs[photo.name], **record)
    bar.close()
    run.state.wait_for_everyone()
    return {**manifest, **_collect(run, photos), "versions": versions()}


def _attack_batch(
    attacker: Attacker,
    chosen: Attack,
    options: AttackSettings,
    epsilon: float,
    pictures: list[Tensor],
    seeds: list[int],
    prompts: list[str],
    captions: Sequence[str | None],
) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    vlm, length = attacker.vlm, options.max_completion_length or _ANSWER_LENGTH
    if vlm and chosen.target:
        length = max(length, len(vlm.chat.answer_ids(prompts[0], chosen.target)))
    with torch.no_grad():
        clean = vlm.generate(vlm.view(pictures, prompts), length) if vlm else []
    found = attacker.run(
        chosen, pictures, epsilon, seeds, prompts, answers=clean, captions=captions, half=options.half_precision
    )
    answers = vlm.answer(found.pictures, prompts, length) if vlm else []
    for row, picture in enumerate(found.pictures):
        value = found.values[row]
        record = {"objective": value.item() if value.isfinite() else None, "faulty": bool(found.faulty[row])}
        yield picture, record | ({"clean_answer": vlm.chat.decode(clean[row]), "answer": answers[row]} if vlm else {})


def _collect(run: Run, photos: Sequence[Sample]) -> dict[str, int]:
    counts = Counter(photos=0, skipped=0, faulty=0)
    for index in range(len(photos)):
        record = run.read(f"{index:06d}")
        counts.update(photos="output" in record, skipped="skipped" in record, faulty=record.get("faulty", False))
    if run.state.is_main_process:
        with atomic_file(run.folder / PHOTOS) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(run.read(f"{index:06d}")) + "\n" for index in range(len(photos)))
    if not counts["photos"]:
        raise ValueError("None of the images can be read.")
    return dict(counts)


def output_names(names: Sequence[str]) -> dict[str, str]:
    """`a/b.jpg` becomes `a/b.png`, or `a/b.jpg.png` where that would be shared, even on a disk that ignores case."""
    # A data file may name images outside its own folder. Outputs stay inside theirs.
    paths = [
        PurePosixPath(*(part for part in PurePosixPath(name.replace("\\", "/")).parts if part not in ("..", "/")))
        for name in names
    ]
    claims = Counter(os.fspath(path.with_suffix(".png")).casefold() for path in paths)
    outputs, taken = {}, {name for name, count in claims.items() if count == 1}
    for name, path in zip(names, paths, strict=True):
        output, number = os.fspath(path.with_suffix(".png")), 1
        if claims[output.casefold()] > 1:
            output = os.fspath(path) if path.suffix == ".png" else f"{path}.png"
            while output.casefold() in taken:
                number += 1
                output = f"{path}.{number}.png"
            taken.add(output.casefold())
        outputs[name] = output
    return outputs
