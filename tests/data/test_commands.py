"""Bad rows, prompts and paths, through the commands."""

import json
import logging
import shutil

import pytest
from PIL import Image

from tests.evaluation.helpers import records, write_rows
from tests.training.helpers import changed, logged, pictures, stock, trainer_for, weights
from trl_adpo import DataCollatorForAdPO, attack_folder, evaluate, load_images
from trl_adpo.cli import main
from trl_adpo.images import read_picture
from trl_adpo.models import load_vlm

BAD_ROWS = {
    "no image": ({"image": None}, "holds none"),
    "several": ({"images": ["0.png", "1.png"]}, "holds 2"),
    "missing": ({"image": "gone.png"}, "gone.png"),
    "thin": ({"image": "thin.png"}, "600x2"),
    "templated": ({"image": "0.png", "prompt": "<s>USER : <image> a cat ? ASSISTANT :"}, "chat template"),
}
SHORT = {"max_completion_length": 2, "steps": 1}


def data_with(photos, bad, good):
    Image.new("RGB", (600, 2)).save(photos / "thin.png")
    return write_rows(photos / "rows.jsonl", [*({"image": f"{index}.png"} for index in range(good)), *bad])


@pytest.mark.parametrize("kind", BAD_ROWS)
def test_a_row_that_cannot_be_used_is_named_counted_and_skipped(saved, photos, tmp_path, caplog, kind):
    row, cause = BAD_ROWS[kind]
    model, data = saved("qwen2_vl"), data_with(photos, [row], 3)

    def train():
        trainer = trainer_for(model, tmp_path / "trained", load_images(data).shuffle(0), max_steps=1)
        trainer.train()
        return logged(trainer, "skipped_images")[-1]

    for command in (
        train,
        lambda: attack_folder(model=model, images=data, attack="cosine", output_dir=tmp_path / "a", **SHORT)["skipped"],
        lambda: len(evaluate(model=model, data=data, examples=0, output_dir=tmp_path / "e", **SHORT)["skipped"]),
    ):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            assert command() == 1
        assert any("rows.jsonl, line 4" in line and cause in line for line in caplog.messages)


@pytest.mark.parametrize("kind", BAD_ROWS)
def test_data_with_mostly_such_rows_is_refused_before_work(saved, photos, tmp_path, kind):
    model, data = saved("qwen2_vl"), data_with(photos, [BAD_ROWS[kind][0]] * 3, 1 if kind != "thin" else 0)
    for command in (
        lambda: trainer_for(model, tmp_path / "trained", load_images(data)),
        lambda: evaluate(model=model, data=data, output_dir=tmp_path / "e"),
    ):
        with pytest.raises(ValueError, match=f"Most rows .*{BAD_ROWS[kind][1]}"):
            command()
    assert not list(tmp_path.glob("e/records/0/*/*0.json"))


@pytest.mark.parametrize("is_desirable", [True, False])
def test_an_undesirable_answer_that_the_model_gives_itself_is_not_reinforced(saved, photos, tmp_path, is_desirable):
    (own,) = load_vlm(saved("llava")).answer([read_picture(photos / "0.png")], ["what ?"], 4)
    row = {"image": "0.png", "prompt": "what ?", "completion": own, "label": is_desirable}
    data = load_images(write_rows(photos / "rows.jsonl", [row]))
    trainer = trainer_for(saved("llava"), tmp_path / "out", data, feature_weight=0, mask_ties=False, max_steps=1)
    before = weights(trainer.model)
    trainer.train()
    assert bool(changed(before, weights(trainer.model))) == is_desirable


@pytest.mark.parametrize("streaming", ["true", "false"])
def test_the_command_trains_on_a_shuffled_file(saved, photos, tmp_path, streaming):
    data = write_rows(
        photos / "rows.jsonl", [{"file_name": f"{at}.png", "query": "a cat ?", "response": "no"} for at in range(6)]
    )
    line = f"train --model_name_or_path {saved('llava')} --dataset_name {data} --dataset_streaming {streaming}"
    main(f"{line} --max_steps 1 --logging_steps 1 --max_completion_length 2 --output_dir {tmp_path}/out".split())
    sample = json.loads((tmp_path / "out" / "completions.jsonl").read_text().splitlines()[0])
    assert (sample["prompt"], sample["chosen"]) == ("a cat ?", "no")


def test_rows_without_a_prompt_draw_from_the_list_reproducibly(saved, photos, tmp_path):
    prompts, rows = ["what ?", "a cat ?"], list(pictures(12))
    collator = DataCollatorForAdPO(*stock(saved("llava")), prompt=prompts, max_completion_length=1)
    drawn = collator([*rows, rows[0] | {"prompt": "own ?"}])["prompt"]
    assert (set(drawn[:-1]), drawn[-1]) == (set(prompts), "own ?")
    assert collator(rows[::-1])["prompt"] == drawn[-2::-1]

    asked = []
    for name in "ab":
        evaluate(model=saved("llava"), data=photos, prompt=prompts, epsilon=0, examples=0, output_dir=tmp_path / name)
        asked.append([record["prompt"] for record in records(tmp_path / name, 0)])
    assert (asked[0], set(asked[0])) == (asked[1], set(prompts))


def test_the_flags_and_the_home_folder_through_every_command(saved, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(photos)
    shutil.copytree(saved("llava"), tmp_path / "model")
    write_rows(
        tmp_path / "rows.jsonl", [{"pic": f"{index}.png", "asked": "a cat ?", "chosen": "yes"} for index in range(4)]
    )
    (tmp_path / "data.yaml").write_text("image_dir: ~/photos\ncolumns: {image: pic, question: asked}\n")
    data = "--image_dir ~/photos --columns image=pic question=asked --max_completion_length 2"
    for line in (
        "train --model_name_or_path ~/model --dataset_name ~/rows.jsonl --config ~/data.yaml --max_steps 1 "
        "--logging_steps 1 --output_dir ~/trained",
        f"attack --model ~/model --images ~/rows.jsonl {data} --steps 1 --output_dir ~/attacked",
        f"evaluate --model ~/model ~/trained/tower --data ~/rows.jsonl {data} --attacked_dir ~/attacked "
        "--output_dir ~/report",
        "transplant --encoder ~/trained --model ~/model --output_dir ~/transplanted",
        "export --encoder ~/trained --output_dir ~/exported",
    ):
        main(line.split())
        assert (tmp_path / line.rpartition("~/")[2]).is_dir()
    assert not (photos / "~").exists()
    sample = json.loads((tmp_path / "trained" / "completions.jsonl").read_text().splitlines()[0])
    assert (sample["prompt"], sample["chosen"]) == ("a cat ?", "yes")


@pytest.mark.parametrize("command", ["train", "attack", "evaluate"])
@pytest.mark.parametrize(
    "line", ["prompt: Question: {question} Answer:", "prompt: {question}", 'image_dir: "C:\\Users"', "seed: 2"]
)
def test_a_malformed_config_gets_one_line_with_the_place(tmp_path, capsys, command, line):
    (tmp_path / "run.yaml").write_text(f"seed: 1\n{line}\n")
    with pytest.raises(SystemExit, match="2"):
        main([command, "--config", str(tmp_path / "run.yaml")])
    (message,) = capsys.readouterr().err.splitlines()
    assert "run.yaml, line 2" in message


def test_file_names_write_no_control_codes(saved, photos, tmp_path, capsys, caplog):
    (photos / "\x1b[2Jbad.png").write_text("no")
    attack_folder(model=saved("llava"), images=photos, attack="noise", output_dir=tmp_path / "out")
    with pytest.raises(SystemExit):
        main(["attack", "--model", "m", "--images", "\x1b[2Jgone", "--output_dir", str(tmp_path / "other")])
    shown = "".join([*caplog.messages, *capsys.readouterr()])
    assert ("[2Jbad.png" in shown, "[2Jgone" in shown, "\x1b[2J" in shown) == (True, True, False)
