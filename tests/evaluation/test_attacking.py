import json
import random

import numpy as np
import pytest
from PIL import Image

from tests import tiny
from tests.evaluation.helpers import write_rows
from trl_adpo import attack_folder
from trl_adpo.evaluation.attacking import output_names


def test_outputs_are_pngs_at_the_sources_size_and_name(saved, photos, tmp_path):
    (photos / "deep").mkdir()
    tiny.images(4)[3].save(photos / "deep" / "x.JPG")
    tiny.images(3)[2].save(photos / "0.jpg")
    (photos / "bad.png").write_text("no")
    before = {path: path.read_bytes() for path in photos.rglob("*.*")}
    done = attack_folder(model=saved("llava"), images=photos, epsilon="4/255", steps=6, output_dir=tmp_path / "out")

    assert (done["photos"], done["skipped"]) == (8, 1)
    manifest = json.loads((tmp_path / "out" / "attack.json").read_text())
    assert (manifest["attack"], manifest["epsilon"], manifest["steps"], manifest["search"]) == (
        "vt-feature-relation",
        4 / 255,
        6,
        "pgd",
    )
    records = [json.loads(line) for line in (tmp_path / "out" / "photos.jsonl").read_text().splitlines()]
    outputs = {record["source"]: record["output"] for record in records if "output" in record}
    assert [outputs[name] for name in ("0.png", "0.jpg", "deep/x.JPG")] == ["0.png", "0.jpg.png", "deep/x.png"]
    for source, output in outputs.items():
        attacked = Image.open(tmp_path / "out" / output)
        assert attacked.format == "PNG"
        assert np.abs(np.array(attacked).astype(int) - np.array(Image.open(photos / source))).max() == 4
    assert before == {path: path.read_bytes() for path in photos.rglob("*.*")}


@pytest.mark.parametrize("seed", range(30))
def test_two_sources_never_share_an_output(seed):
    chance = random.Random(seed)
    parts = (["", "../", "/"], ["a", "A"], ["", ".jpg", ".png", ".2"], [".jpg", ".png", ".PNG"])
    names = list({"".join(map(chance.choice, parts)) for _ in range(12)})
    outputs = output_names(names).values()
    assert len({output.casefold() for output in outputs}) == len(names)
    assert all(output.endswith(".png") and "/" not in output for output in outputs)


def test_sources_and_other_results_are_never_overwritten(saved, photos, tmp_path):
    settings = {"model": saved("clip"), "images": photos, "attack": "noise"}
    for folder in (photos, photos / "out"):
        with pytest.raises(ValueError, match="lies inside"):
            attack_folder(**settings, output_dir=folder)
    with pytest.raises(FileExistsError):
        attack_folder(**settings, output_dir=tmp_path)
    attack_folder(**settings, output_dir=tmp_path / "out")
    with pytest.raises(ValueError, match="epsilon was"):
        attack_folder(**settings, epsilon=2 / 255, output_dir=tmp_path / "out")


@pytest.mark.parametrize(
    ("questions", "prompt", "expected"),
    [
        ([], None, "Describe the image briefly in one sentence."),
        (["a cat ?"] * 2, "Q: {question}", "Q: a cat ?"),
        (["a cat ?"] * 2, None, "a cat ?\nAnswer yes or no."),
        (["a cat ?", "a dog ?"], "{question}", {"0.png": "a cat ?", "1.png": "a dog ?"}),
    ],
)
def test_the_prompt_and_the_epsilon_are_recorded_as_they_ran(saved, photos, tmp_path, questions, prompt, expected):
    rows = [{"image": f"{index}.png", "question": each, "label": "no"} for index, each in enumerate(questions)]
    images = write_rows(photos / "rows.jsonl", rows) if rows else photos
    attack_folder(
        model=saved("llava"), images=images, attack="noise", epsilon=0.01, prompt=prompt, output_dir=tmp_path / "out"
    )
    manifest = json.loads((tmp_path / "out" / "attack.json").read_text())
    assert (manifest["prompt"], manifest["epsilon"]) == (expected, 2 / 255)


def test_photos_take_several_targets_in_turn_and_hits_are_counted(saved, photos, tmp_path):
    settings = {
        "target": ["dog", "bird"],
        "steps": 40,
        "epsilon": "96/255",
        "max_completion_length": 2,
        "prompt": "what ?",
    }
    done = attack_folder(model=saved("llava"), images=photos, attack="target", output_dir=tmp_path / "out", **settings)
    records = [json.loads(line) for line in (tmp_path / "out" / "photos.jsonl").read_text().splitlines()]
    assert [record["target"] for record in records] == ["dog", "bird"] * 3
    assert 0 < done["hits"] == sum(record["target"] in record["answer"] for record in records)
    assert done["hit_rate"] == pytest.approx(100 * done["hits"] / 6)
