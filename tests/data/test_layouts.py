"""Each layout, in each container, must read the same for training, attacks and evaluation."""

import csv
import io
import json
import logging
import tarfile

import datasets
import pytest

from tests import tiny
from tests.evaluation.helpers import write_rows
from tests.training.helpers import stock
from trl_adpo import DataCollatorForAdPO, load_images
from trl_adpo.data import DataOptions, open_source
from trl_adpo.data.loading import for_loader
from trl_adpo.data.splits import HELD_OUT
from trl_adpo.evaluation.sampling import read_samples
from trl_adpo.evaluation.tasks import TASKS
from trl_adpo.models.chat import whole_text
from trl_adpo.training.rows import read_rows

ASKED, YES_NO, SHORT = "a cat ?", "\nAnswer yes or no.", "\nAnswer the question using a single word or phrase."
DEFAULT, CAPTION = "What is the content of the image?", TASKS["captions"].prompt
USER, SYSTEM = {"role": "user", "content": ASKED}, {"role": "system", "content": "be brief"}
PARTS = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": ASKED}]}
SENTENCES = ["a cat sits on grass", "the cat is on the grass"]


def said(text):
    return {"role": "assistant", "content": text}


def turns(*texts):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]


# A row; what training takes as (prompt, chosen, rejected); and what evaluation takes as (task, prompt, references).
LAYOUTS = {
    "preference": ({"prompt": ASKED, "chosen": "yes", "rejected": "no"}, (ASKED, "yes", "no"), ("pope", ASKED, "yes")),
    "RLAIF-V": (
        {"ds_name": "x", "question": ASKED, "chosen": "yes", "rejected": "no", "origin_split": "{}", "image_path": "x"},
        (ASKED, "yes", "no"),
        ("pope", ASKED + YES_NO, "yes"),
    ),
    "capitals": ({"Prompt": ASKED, "Chosen ": "A", "REJECTED": "B"}, (ASKED, "A", "B"), ("vqa", ASKED, "A")),
    "as pasted": (
        {"prompt": "a\xa0cat ? ", "chosen": "cafe\u0301"},
        (ASKED, "caf\xe9", None),
        ("vqa", ASKED, "caf\xe9"),
    ),
    "numbers": ({"prompt": ASKED, "chosen": 3, "rejected": 0}, (ASKED, "3", "0"), ("vqa", ASKED, "3")),
    "mixed content": (
        {"prompt": [SYSTEM, PARTS], "chosen": [said([{"type": "text", "text": "red"}])], "rejected": [said("no")]},
        (f"be brief\n{ASKED}", "red", "no"),
        ("vqa", f"be brief\n{ASKED}", "red"),
    ),
    "implicit": (
        {"chosen": [USER, said("red")], "rejected": [USER, said("no")]},
        (ASKED, "red", "no"),
        ("vqa", ASKED, "red"),
    ),
    "completion": ({"prompt": ASKED, "completion": "red"}, (ASKED, "red", None), ("vqa", ASKED, "red")),
    "desirable": ({"prompt": ASKED, "completion": "red", "label": True}, (ASKED, "red", None), ("vqa", ASKED, "red")),
    "messages": ({"messages": [USER, said("red")]}, (ASKED, "red", None), ("vqa", ASKED, "red")),
    "LLaVA": (
        {"id": "7", "conversations": turns(f"<image>\n{ASKED}", "no")},
        (ASKED, "no", None),
        ("pope", ASKED, "no"),
    ),
    "several turns": (
        {"conversations": turns("<image>\nwhat ?", "grass", ASKED, "red"), "system": "be brief"},
        (f"be brief\nwhat ?\ngrass\n{ASKED}", "red", None),
        ("vqa", f"be brief\nwhat ?\ngrass\n{ASKED}", "red"),
    ),
    "ShareGPT pairs": (
        {"conversations": turns(ASKED), "chosen": turns("", "red")[1], "rejected": turns("", "blue")[1]},
        (ASKED, "red", "blue"),
        ("vqa", ASKED, "red"),
    ),
    "question file": (
        {"question_id": 1, "text": "Name it.", "category": "x"},
        ("Name it.", None, None),
        ("photos", "Name it."),
    ),
    "POPE": ({"text": ASKED, "label": "No"}, (ASKED, "No", None), ("pope", ASKED + YES_NO, "no")),
    "lmms-eval POPE": (
        {"question": ASKED, "answer": "yes", "image_source": "a"},
        (ASKED, "yes", None),
        ("pope", ASKED + YES_NO, "yes"),
    ),
    "lmms-eval captions": (
        {"question": "Describe it.", "answer": SENTENCES},
        ("Describe it.", SENTENCES[0], None),
        ("captions", "Describe it.", *SENTENCES),
    ),
    "lmms-eval VQA": (
        {
            "question": ASKED,
            "answers": [{"answer": each} for each in "abb"],
            "multiple_choice_answer": "b",
            "answer_type": "x",
        },
        (ASKED, "b", None),
        ("vqa", ASKED + SHORT, *"abb"),
    ),
    "a large number": (
        {"question": ASKED, "answer": 1234567},
        (ASKED, "1234567", None),
        ("vqa", ASKED + SHORT, "1234567"),
    ),
    "a date": (
        {"question": ASKED, "answer": "2020-01-01"},
        (ASKED, "2020-01-01", None),
        ("vqa", ASKED + SHORT, "2020-01-01"),
    ),
    "a row's template": (
        {"question": ASKED, "answers": ["None"], "prompt": "Q: {question} A:"},
        (f"Q: {ASKED} A:", "None", None),
        ("vqa", f"Q: {ASKED} A:", "None"),
    ),
    "a row's instruction": (
        {"question": ASKED, "answers": ["red"], "prompt": "One word."},
        (f"{ASKED}\nOne word.", "red", None),
        ("vqa", f"{ASKED}\nOne word.", "red"),
    ),
    "ScienceQA": (
        {"question": ASKED, "hint": "Look.", "choices": ["cat", "dog"], "answer": 1},
        (f"Look.\n{ASKED}\nA. cat\nB. dog", "B", None),
        ("choices", TASKS["choices"].prompt.format(question=f"Look.\n{ASKED}\nA. cat\nB. dog"), "B"),
    ),
    "captions": ({"caption": "a cat"}, (DEFAULT, None, None), ("captions", CAPTION, "a cat")),
    "class": ({"class": "cat"}, (DEFAULT, None, None), ("classes", DEFAULT, "cat")),
}


def with_images(rows):
    return datasets.Dataset.from_list(
        [row | {"image": image} for row, image in zip(rows, tiny.images(2), strict=True)], on_mixed_types="use_json"
    )


def save(container, photos, rows):
    named = [{"image": f"{index}.png", **row} for index, row in enumerate(rows)]
    if container == "jsonl":
        return write_rows(photos / "rows.jsonl", named)
    if container == "json":
        (photos / "rows.json").write_text(json.dumps(named, indent=1))
        return photos / "rows.json"
    if container == "metadata":
        write_rows(photos / "metadata.jsonl", [{"file_name": row.pop("image"), **row} for row in named])
        return photos
    if container == "csv":
        with (photos / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, named[0], delimiter=";")
            writer.writeheader()
            writer.writerows(
                {key: json.dumps(each) if isinstance(each, list | dict) else each for key, each in row.items()}
                for row in named
            )
        return photos / "rows.csv"
    folder = photos.parent / container
    if container == "saved":
        with_images(rows).save_to_disk(folder)
    else:
        for index in range(2):
            with_images(rows).select([index]).to_parquet(folder / "data" / f"part-{index}.parquet")
    return folder


@pytest.fixture(scope="module")
def collator(saved):
    return DataCollatorForAdPO(*stock(saved("llava")))


def trained(collator, dataset):
    rows = read_rows(list(for_loader(open_source(dataset, DataOptions()))), None)["rows"].readable
    asked = zip(collator.prompts(rows), rows, strict=True)
    return [(whole_text(prompt), row.data.best_answer, row.data.rejected) for prompt, row in asked]


def evaluated(data, task=None, **options):
    kind, samples, _ = read_samples(data, task, DataOptions(preferred_splits=HELD_OUT, **options))
    usable = [sample for sample in samples if not sample.problem and sample.picture().shape[0] == 3]
    return [(kind, whole_text(TASKS[kind]().prompt_for(sample)), *sample.references) for sample in usable]


@pytest.mark.parametrize("container", ["jsonl", "json", "metadata", "csv", "saved", "shards"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_container(collator, photos, layout, container):
    row, training, evaluation = LAYOUTS[layout]
    path = save(container, photos, [row] * 2)
    assert trained(collator, load_images(path)) == [training] * 2
    assert evaluated(path) == [evaluation] * 2


@pytest.mark.parametrize("label", [False, 0, "FALSE"])
@pytest.mark.parametrize("row", [{"prompt": ASKED, "completion": "red"}, {"messages": [USER, said("red")]}])
def test_an_undesirable_completion_is_never_trained_towards(collator, photos, row, label):
    path = save("jsonl", photos, [row | {"label": label}, row | {"label": None}])
    assert trained(collator, load_images(path)) == [(ASKED, None, "red")]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_class_label_is_read_by_its_name(collator, streaming):
    rows = with_images([{"question": ASKED, "label": 0}, {"question": ASKED, "label": 1}])
    rows = rows.cast_column("label", datasets.ClassLabel(names=["yes", "no"]))
    assert [row[1] for row in trained(collator, load_images(rows, streaming=streaming))] == ["yes", "no"]


@pytest.mark.parametrize(
    ("row", "advice", "columns", "prompt"),
    [
        ({"frage": ASKED, "chosen": "a"}, "question=frage", {"question": "frage"}, ASKED),
        ({"notes": "x", "chosen": "a"}, "ignore=notes", ["ignore=notes"], DEFAULT),
        ({"user_prompt": ASKED}, "question=user_prompt", ["prompt=user_prompt"], ASKED),
        ({"text": "a cat"}, "captions=text", {"caption": "text"}, DEFAULT),
        ({"answer": "a cat"}, "captions=answer", {"captions": "answer"}, DEFAULT),
        ({"fine_label": "a", "coarse_label": "b"}, "label=fine_label", {"label": "fine_label"}, DEFAULT),
        ({"question": "x", "query": ASKED}, "question=NAME", {"question": "query"}, ASKED),
        ({"prompt": ASKED, "model_answer": "a"}, "answers=model_answer", {"ignore": ["model_answer"]}, ASKED),
    ],
)
def test_a_column_that_would_be_dropped_is_refused_with_the_mapping(collator, photos, row, advice, columns, prompt):
    path = save("jsonl", photos, [row] * 2)
    for read in (load_images, evaluated):
        with pytest.raises(ValueError, match=advice):
            read(path)
    assert trained(collator, load_images(path, columns=columns))[0][0] == prompt
    assert evaluated(path, columns=columns)


@pytest.mark.parametrize(
    ("columns", "cause"), [({"question": "absent"}, "`absent`"), ({"asked": "question"}, "ROLE=COLUMN")]
)
def test_a_wrong_mapping_is_refused(photos, columns, cause):
    with pytest.raises(ValueError, match=cause):
        load_images(photos, columns=columns)


def test_a_possible_label_does_not_fall_to_the_unlabelled_task(photos):
    path = save("jsonl", photos, [{"category": "cat"}] * 2)
    with pytest.raises(ValueError, match="label=category"):
        evaluated(path)
    assert [evaluated(path, "photos")[0][0], evaluated(path, columns=["label=category"])[0][0]] == ["photos", "classes"]


def test_folders_can_be_joined(collator, photos, tmp_path):
    (tmp_path / "more" / "deep").mkdir(parents=True)
    tiny.images(1)[0].save(tmp_path / "more" / "deep" / "a.png")
    assert (
        len(trained(collator, datasets.concatenate_datasets([load_images(photos), load_images(tmp_path / "more")])))
        == 7
    )


def test_a_run_says_what_it_used_and_left_out(photos, caplog):
    with caplog.at_level(logging.WARNING):
        evaluated(save("jsonl", photos, [{"Caption": "a cat", "label": "cat", "licence\x1b[2J": "CC"}] * 2))
    (line,) = caplog.messages
    assert line.endswith("using `image` as image, `Caption` as captions; leaving out `label`, `licence [2J`.")


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_rows_about_one_photo_are_one_photo(photos, container):
    def samples(**columns):
        if container == "jsonl":
            table = datasets.Dataset.from_dict({"image": ["0.png", "1.png", "./0.png"], **columns})
            return read_samples(write_rows(photos / "rows.jsonl", table))[1]
        first, second = tiny.images(2)
        datasets.Dataset.from_dict({"image": [first, second, first], **columns}).to_parquet(
            photos / f"{len(columns)}.parquet"
        )
        return read_samples(photos / f"{len(columns)}.parquet")[1]

    assert [sample.references for sample in samples(caption=["a", "b", "c"])] == [("a", "c"), ("b",)]
    first, second, third = (sample.name for sample in samples(question=["a", "b", "c"], answer=["x"] * 3))
    assert first == third != second


def test_karpathys_splits(collator, photos):
    images = [
        {"filepath": "photos", "filename": f"{index}.png", "split": split, "sentences": [{"raw": split, "tokens": []}]}
        for index, split in enumerate(["train", "test", "restval", "val", "Test"])
    ]
    (path := photos.parent / "dataset_coco.json").write_text(json.dumps({"dataset": "coco", "images": images}))
    assert [row["captions"] for row in load_images(path)] == [["train"], ["restval"]]
    assert [each[2] for each in evaluated(path)] == ["test", "Test"]
    assert [each[2] for each in evaluated(path, split="val")] == ["val"]
    with pytest.raises(ValueError, match="no split `dev`"):
        load_images(path, "dev")


@pytest.mark.parametrize(
    ("image_id", "file"),
    [(42, "COCO_val2014_000000000042.jpg"), ("VizWiz_val_1.jpg", "VizWiz_val_1.jpg"), ("0a1f", "0a1f.jpg")],
)
def test_vqa_and_its_relatives(collator, tmp_path, image_id, file):
    (tmp_path / "val2014").mkdir()
    tiny.images(1)[0].save(tmp_path / "val2014" / file)
    questions = {"questions": [{"image_id": image_id, "question": ASKED, "question_id": 7}]}
    write_rows(
        tmp_path / "val_annotations_vqa_format.json",
        [{"annotations": [{"question_id": 7, "answers": [{"answer": "red"}]}]}],
    )
    path = write_rows(tmp_path / "val_questions_vqa_format.json", [questions])
    assert evaluated(path, image_dir=tmp_path / "val2014") == [("vqa", ASKED + SHORT, "red")]
    assert trained(collator, load_images(path, image_dir=tmp_path / "val2014")) == [(ASKED, "red", None)]


@pytest.mark.parametrize("kind", ["shards", "saved", "metadata"])
def test_splits_are_never_mixed(tmp_path, kind):
    splits = {split: with_images([{"caption": split}] * 2) for split in ("train", "test")}
    for split, rows in splits.items():
        if kind == "shards":
            rows.to_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet")
        elif kind == "metadata":
            (tmp_path / split).mkdir()
            tiny.images(1)[0].save(tmp_path / split / "a.png")
            (tmp_path / split / "metadata.csv").write_text(f"file_name,caption\na.png,{split}\n")
    if kind == "saved":
        datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert {(row["caption"], row["image"].size[1]) for row in load_images(tmp_path)} == {("train", 32)}
    assert {each[2] for each in evaluated(tmp_path)} == {"test"}


@pytest.mark.parametrize("streaming", [False, True])
def test_webdataset(collator, tmp_path, streaming):
    with tarfile.open(tmp_path / "000.tar", "w") as shard:
        for index, image in enumerate(tiny.images(2)):
            image.save(buffer := io.BytesIO(), "JPEG")
            labels = json.dumps({"question": ASKED, "answer": "red", "url": "x"}).encode()
            for name, content in ((f"{index}.jpg", buffer.getvalue()), (f"{index}.json", labels)):
                (member := tarfile.TarInfo(name)).size = len(content)
                shard.addfile(member, io.BytesIO(content))
    assert trained(collator, load_images(tmp_path, streaming=streaming)) == [(ASKED, "red", None)] * 2
    assert evaluated(tmp_path / "000.tar") == [("vqa", ASKED + SHORT, "red")] * 2


def test_a_hub_dataset_is_evaluated_on_its_held_out_split(monkeypatch):
    splits = {split: with_images([{"label": split}] * 2) for split in ("train", "validation")}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, name, split, streaming: splits.get(split, splits))
    assert {each[2] for each in evaluated("someone/photos", streaming=False)} == {"validation"}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("LOC_synset_mapping.txt", "n00000002 dog, hound\nn00000001 cat\nn00000003 bird\n"),
        ("names.txt", "cat\r\ndog, hound\r\n"),
        ("names.csv", 'id,name\nn00000001,cat\nn00000002,"dog, hound"\n'),
        ("index.json", '{"0": ["n00000001", "cat"], "1": ["n00000002", "dog, hound"]}'),
    ],
)
def test_class_ids_need_a_file_of_names(tmp_path, file, content):
    for number, image in enumerate(tiny.images(2), start=1):
        (tmp_path / "val" / f"n0000000{number}").mkdir(parents=True)
        image.save(tmp_path / "val" / f"n0000000{number}" / "a.png")
    (tmp_path / file).write_text(content)
    for task in (None, "classes"):
        with pytest.raises(ValueError, match="class_names"):
            evaluated(tmp_path / "val", task, folders_are_classes=bool(task))
    assert [each[2] for each in evaluated(tmp_path / "val", class_names=tmp_path / file)] == ["cat", "dog, hound"]
    assert [row["label"] for row in load_images(tmp_path / "val", class_names=tmp_path / file)] == ["cat", "dog, hound"]


def test_numbered_labels_take_their_line_of_the_file(photos):
    (photos / "names.txt").write_text("cat\ndog\nbird\n")
    path = save("csv", photos, [{"label": 2}, {"label": 0}])
    assert [each[2] for each in evaluated(path, class_names=photos / "names.txt")] == ["bird", "cat"]
