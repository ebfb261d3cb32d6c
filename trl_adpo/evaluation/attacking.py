"""`trl-adpo attack`: attacked copies of pictures, in memory or as PNG files."""

import json
import logging
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from ..attacks import Attack, seed_for
from ..attacks.budget import whole_epsilon
from ..attacks.tokens import Encoder
from ..data import require_mostly_usable, spread
from ..files import Json, atomic_file, expanded, read_json, require_empty, write_json
from ..images import read_picture, to_image
from ..models import Prompt, Reply, TextMatcher, load_text_encoder
from ..models.chat import whole_text
from .attacker import Attacker, load_target, require_whole_gradients, writes_target
from .batching import Batcher, suitable_dtype
from .config import AttackConfig, AttackSettings
from .results.store import RunStore, describe, process_state, versions
from .results.versions import FORMAT_VERSION, require_readable
from .samples import Sample, choose, digest
from .sampling import UNUSED_PROMPT, read_samples, with_prompts
from .tasks import TASKS
from .tasks.captions import Captions

logger = logging.getLogger(__name__)

MANIFEST = "attack.json"
PHOTOS = "photos.jsonl"
_ANSWER_LENGTH = 32


def attack(
    model: str | os.PathLike[str] | Encoder,
    images: Sequence[object],
    attack: str = "vt",
    epsilon: float | str = 8 / 255,
    captions: Sequence[str] | None = None,
    **settings: Any,
) -> list[Image.Image]:
    """Return attacked 8-bit copies of images, at their own sizes. Each one's `info["attack"]` names what really ran.

    Args:
        model: A name, or what `trl_adpo.models.wrap(model, processor)` or `load_encoder` returns.
        images: Paths, PIL images or arrays.
        attack: One of the attacks in docs/attacks.md.
        epsilon: The budget, as a fraction of the pixel range.
        captions: One for each image, for the attacks that use a text encoder.
        **settings: Fields of `AttackConfig`, such as `steps`. The images take several `target` strings in turn.

    Example:
        >>> (attacked,) = attack("hardened", ["cat.jpg"], attack="output", epsilon=4 / 255, steps=20)
    """
    options, budget = AttackSettings(**settings), whole_epsilon(epsilon)
    options.check_attacks([attack])
    if captions is not None and len(captions) != len(images):
        raise ValueError(f"There are {len(images)} images but {len(captions)} captions.")
    prompts = _prompts("photos", [Sample(str(at), Path()) for at in range(len(images))], options)
    target = (
        load_target(expanded(model), process_state().device, options) if isinstance(model, str | os.PathLike) else model
    )
    target = target.encoder if isinstance(target, TextMatcher) else target  # it has no texts to choose among
    paired = load_text_encoder(options.text_encoder, target.device) if options.text_encoder else None
    attacker = Attacker(target, paired, thinking_length=options.max_thinking_length)
    attacks = [attacker.resolve(each, captions is not None) for each in options.named(attack)]
    _check_gradients(target, attacks[0])
    results = {}

    def work(chosen: Attack, rows: dict[int, Tensor]) -> None:
        pictures = list(rows.values())
        seeds = [seed_for(options.seed, zlib.crc32(picture.numpy().data)) for picture in pictures]
        texts, asked = [captions[row] for row in rows] if captions else [], [prompts[row] for row in rows]
        attacked = _attack_batch(attacker, chosen, options, budget, pictures, seeds, asked, texts)
        for row, (picture, record) in zip(rows, attacked, strict=True):
            if record["faulty"]:
                raise RuntimeError(
                    "The attack met a zero or NaN gradient, so its result says nothing about robustness."
                )
            results[row] = to_image(picture)
            results[row].info.update(record, attack=chosen.name)

    batcher = Batcher(target, options.batch_size)
    for turn, chosen in enumerate(attacks):
        batcher.run(
            partial(work, chosen), range(turn, len(images), len(attacks)), lambda at: read_picture(_home(images[at]))
        )
    return [results[row] for row in range(len(images))]


def attack_folder(config: AttackConfig | None = None, **settings: Any) -> Json:
    """Write an attacked PNG of each photo, `attack.json` and `photos.jsonl`. Run it again to resume.

    Args:
        config: The settings. Without it, the keywords must give `model`, `images` and `output_dir`.
        **settings: Fields of `AttackConfig`, which replace those of `config`.

    Returns:
        The settings, with counts of `photos`, `skipped` and `faulty`. The `target` attack adds `hits` and `hit_rate`.

    Example:
        >>> attack_folder(model="hardened", images="photos/", attack="cosine", output_dir="attacked")
    """
    config = replace(config, **settings) if config else AttackConfig(**settings)
    task, samples, _ = read_samples(config.images, None, config.data_options(image_dir=config.image_dir), scored=False)
    photos = list({sample.name: sample for sample in samples}.values())
    if len(photos) < len(samples) and samples[0].question:
        logger.warning("A photo gets one attacked copy, so only the last question about each is asked.")
    outputs = output_names([photo.name for photo in photos])
    photos = choose(photos, config.limit, config.seed)
    prompts = _prompts(task, photos, config)
    if config.prompt and with_prompts(photos, config.prompt, config.seed) == photos:
        raise ValueError(UNUSED_PROMPT)

    store = RunStore(config.output_dir)
    config = replace(
        config, dtype=config.dtype or suitable_dtype([config.model], store.state.device, config.trust_remote_code)
    )
    target = load_target(config.model, store.state.device, config)
    paired = load_text_encoder(config.text_encoder, store.state.device) if config.text_encoder else None
    attacker = Attacker(target, paired, thinking_length=config.max_thinking_length)
    has_captions = task == "captions" or config.caption is not None
    attacks = [attacker.resolve(each, has_captions) for each in config.named(config.attack)]
    if attacks[0].name != config.attack:
        logger.warning("The semantics term needs a paired text encoder and a caption. Running `%s`.", attacks[0].name)

    def picture_of(index: int) -> Tensor:
        return photos[index].picture(target, prompts[index])

    require_mostly_usable(spread(len(photos)), picture_of, config.images)
    _check_gradients(target, attacks[0])
    manifest = _manifest(config, attacks, photos, prompts if attacker.vlm else []) | describe(target)
    store.once(lambda: _begin(store, manifest, config))

    mine = store.share(len(photos))
    waiting = [index for index in mine if not store.has(f"{index:06d}")]
    bar = tqdm(
        desc=attacks[0].name,
        total=len(mine),
        initial=len(mine) - len(waiting),
        unit="photo",
        disable=not store.state.is_main_process,
    )

    def finish(index: int, **record: object) -> None:
        store.write(f"{index:06d}", {"source": photos[index].name, **record})
        bar.update()

    def work(chosen: Attack, pictures: dict[int, Tensor]) -> None:
        batch = [photos[index] for index in pictures]
        results = _attack_batch(
            attacker,
            chosen,
            config,
            config.epsilon,
            list(pictures.values()),
            [photo.seed(config.seed) for photo in batch],
            [prompts[index] for index in pictures],
            [(photo.references and TASKS[task]().caption(photo)) or config.caption for photo in batch],
        )
        for index, photo, (picture, record) in zip(pictures, batch, results, strict=True):
            store.save_picture(outputs[photo.name], picture)
            finish(index, output=outputs[photo.name], **record)

    batcher = Batcher(target, config.batch_size)
    for turn, chosen in enumerate(attacks):
        indices = [index for index in waiting if index % len(attacks) == turn]
        batcher.run(partial(work, chosen), indices, picture_of, lambda at, why: finish(at, skipped=why))
    bar.close()
    store.state.wait_for_everyone()
    return {**manifest, **_collect(store, photos), "versions": versions()}


def _check_gradients(target: Encoder, attack: Attack) -> None:
    if attack.search in ("pgd", "apgd"):
        require_whole_gradients(target, through_language_model=attack.name in ("output", "target"))


def _home(image: object) -> object:
    return expanded(image) if isinstance(image, str | os.PathLike) else image


def _prompts(task_name: str, photos: Sequence[Sample], options: AttackSettings) -> list[Prompt]:
    """A photo with a question is asked it as an evaluation would. Any other is asked for a caption."""
    asking, describing = TASKS[task_name](), Captions()
    return [
        "" if photo.problem else (asking if photo.question else describing).prompt_for(photo)
        for photo in with_prompts(photos, options.prompt, options.seed)
    ]


def _manifest(config: AttackConfig, attacks: list[Attack], photos: list[Sample], prompts: list[Prompt]) -> Json:
    manifest = {"format_version": FORMAT_VERSION, **config.recorded(), **asdict(attacks[0])}
    manifest |= {"attack": manifest.pop("name"), "data_sha256": digest(photos)}
    if len(attacks) > 1:
        manifest["target"] = config.target
    asked = {photo.name: whole_text(prompt) for photo, prompt in zip(photos, prompts, strict=False) if prompt}
    return manifest | {"prompt": asked if len(set(asked.values())) > 1 else next(iter(asked.values()), None)}


def _begin(store: RunStore, manifest: Json, config: AttackConfig) -> None:
    path = store.folder / MANIFEST
    if not path.is_file():
        require_empty(store.folder)
        write_json(path, manifest)
        return
    earlier = read_json(path)
    require_readable(earlier, path)
    if earlier["format_version"] == 1:  # it holds the prompt and the epsilon as they were typed
        earlier["epsilon"] = whole_epsilon(earlier["epsilon"])
        typed = manifest | {"format_version": 1, "prompt": config.prompt}
        manifest = {name: value for name, value in typed.items() if name in earlier}
    store.require_same(earlier, manifest)


def _attack_batch(
    attacker: Attacker,
    chosen: Attack,
    options: AttackSettings,
    epsilon: float,
    pictures: list[Tensor],
    seeds: list[int],
    prompts: list[Prompt],
    captions: Sequence[str | None],
) -> Iterator[tuple[Tensor, Json]]:
    vlm, length = attacker.vlm, options.max_completion_length or _ANSWER_LENGTH
    if vlm and chosen.target:
        length = max(length, len(vlm.chat.answer_ids(prompts[0], chosen.target)))

    @torch.no_grad()
    def replies(shown: list[Tensor]) -> list[Reply]:
        return vlm.reply(vlm.view(shown, prompts), length, options.max_thinking_length) if vlm else []

    clean = replies(pictures)
    answers = [reply.ids for reply in clean]
    found = attacker.run(
        chosen, pictures, epsilon, seeds, prompts, answers=answers, captions=captions, half=options.half_precision
    )
    attacked = replies(found.pictures)
    for row, picture in enumerate(found.pictures):
        value = found.values[row]
        record: Json = {"objective": value.item() if value.isfinite() else None, "faulty": bool(found.faulty[row])}
        if vlm:
            record |= {
                "prompt": whole_text(prompts[row]),
                "clean_answer": clean[row].text,
                "answer": attacked[row].text,
            }
        if vlm and chosen.target:
            record |= {"target": chosen.target, "hit": writes_target(vlm, attacked[row].text, chosen.target)}
        yield picture, record


def _collect(store: RunStore, photos: Sequence[Sample]) -> Json:
    records = [store.read(f"{index:06d}") for index in range(len(photos))]
    if store.state.is_main_process:
        with atomic_file(store.folder / PHOTOS) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    written = [record for record in records if "output" in record]
    if not written:
        raise ValueError("None of the images can be read.")
    counts = {"photos": len(written), "skipped": len(records) - len(written)}
    counts["faulty"] = sum(record["faulty"] for record in written)
    hits = [record["hit"] for record in written if "hit" in record]
    return counts | ({"hits": sum(hits), "hit_rate": 100 * sum(hits) / len(hits)} if hits else {})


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
