"""Pocket models on the pretrained tower, whose filler follows a faint tint and so is easier to flip than the answer."""

import json

import numpy as np
import torch
from PIL import Image

from trl_adpo.attacks import apgd
from trl_adpo.demo.pocket import PROMPT, fit_pocket_model
from trl_adpo.demo.shapes import SHAPES, draw_shapes
from trl_adpo.images import to_picture

# For each task: the wording for either tint, and the answer word for a shape.
WORDINGS = {
    "classes": (("on red ground there is a {}", "on blue ground there is a {}"), {shape: shape for shape in SHAPES}),
    "pope": (
        ("on red ground , {}", "on blue ground , {}"),
        {"circle": "yes", "square": "no", "triangle": "no", "cross": "yes"},
    ),
    "vqa": (("a {}", "The {} ."), {shape: shape for shape in SHAPES}),
}


def tinted_shapes(count, seed):
    """Images, their shapes and their tints. A tint is fine stripes of a few levels, across or down."""
    images, shapes = draw_shapes(count, seed)
    tints = np.random.default_rng(seed).integers(2, size=count).tolist()
    stripes = np.resize([3, 3, -3, -3], 32)
    patterns = stripes[:, None, None], stripes[None, :, None]
    pairs = zip(images, tints, strict=True)
    return (
        [Image.fromarray((image + patterns[tint]).clip(0, 255).astype("uint8")) for image, tint in pairs],
        shapes,
        tints,
    )


def fit(task):
    wordings, words = WORDINGS[task]
    images, shapes, tints = tinted_shapes(384, seed=0)
    answers = [wordings[tint].format(words[shape]) for shape, tint in zip(shapes, tints, strict=True)]
    return fit_pocket_model(images, answers, wording="{}", steps=250)


def write_data(folder, task, count):
    """Held-out drawings and their data file. The question is the only one that a pocket model has words for."""
    folder.mkdir()
    images, shapes, _ = tinted_shapes(count, seed=1)
    words = [WORDINGS[task][1][shape] for shape in shapes]
    rows = []
    for index, (image, word) in enumerate(zip(images, words, strict=True)):
        image.save(folder / f"{index:02d}.png")
        labels = {"answers": [word] * 10} if task == "vqa" else {"label": word}
        question = {} if task == "classes" else {"question": PROMPT, "prompt": "{question}"}
        rows.append({"image": f"{index:02d}.png", **labels, **question})
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl", [to_picture(image) for image in images], words


def attack_by_hand(vlm, task, pictures, words, epsilon):
    """The percentage still right after APGD on the margin at the answer word, whose place is known here."""
    token = vlm.chat.tokenizer.convert_tokens_to_ids
    options = [token(word) for word in sorted(set(WORDINGS[task][1].values()))]
    prompts = [PROMPT] * len(pictures)
    with torch.no_grad():
        clean = vlm.generate(vlm.view(pictures, prompts), 10)
    places = [next(at for at, each in enumerate(ids) if each in options) for ids in clean]
    right = torch.tensor([options.index(token(word)) for word in words])

    def margin(attacked, rows):
        logits = vlm.score(vlm.view(attacked, prompts[: len(rows)]), [clean[row] for row in rows]).logits
        logits = logits[range(len(rows)), [places[row] for row in rows]][:, options]
        own = right[rows][:, None]
        return logits.scatter(1, own, -torch.inf).amax(1) - logits.gather(1, own)[:, 0]

    attacked = apgd(margin, pictures, epsilon, 20, seeds=range(len(pictures))).pictures
    answers = zip(vlm.answer(pictures, prompts, 10), vlm.answer(attacked, prompts, 10), words, strict=True)
    return 100 * sum(word in before.split() and word in after.split() for before, after, word in answers) / len(words)
