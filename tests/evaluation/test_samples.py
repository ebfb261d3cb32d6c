import json

import datasets
import pytest

from tests import tiny
from trl_adpo.data import DataOptions
from trl_adpo.evaluation.samples import choose
from trl_adpo.evaluation.sampling import read_samples


def write(path, *rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def summary(data, task=None, **options):
    task, samples, _ = read_samples(data, task, DataOptions(needs_answers=True, **options))
    assert all(sample.picture().shape[0] == 3 for sample in samples)
    return task, [(sample.question, *sample.references) for sample in samples]


@pytest.mark.parametrize(
    ("row", "task", "parsed"),
    [
        ({"captions": ["a", "b"]}, "captions", (None, "a", "b")),
        ({"caption": "a"}, "captions", (None, "a")),
        ({"question": "how many?", "answers": [2, "two"]}, "vqa", ("how many?", "2", "two")),
        ({"question": "cat?", "label": "Yes "}, "pope", ("cat?", "yes")),
        ({"question": "what?", "choices": ["cat", "dog"], "answer": 1}, "choices", ("what?", "B")),
        ({"question": "what?", "options": ["cat", "dog"], "answer": "Cat"}, "choices", ("what?", "A")),
        ({"question": "cat?", "A": "yes", "B": "no", "C": None, "label": "no"}, "choices", ("cat?", "B")),
        ({"question": "how many?", "choices": [1, 2], "answer": "(b)"}, "choices", ("how many?", "B")),
        ({"label": "cat"}, "classes", (None, "cat")),
        ({"licence": "CC"}, "photos", (None,)),
    ],
)
def test_json_lines(photos, row, task, parsed):
    assert summary(write(photos / "rows.jsonl", {"image": "0.png", **row})) == (task, [parsed])


def test_the_official_files(photos, tmp_path):
    (photos / "0.png").rename(photos / (name := "COCO_val2014_000000000042.jpg"))
    images = [{"id": 42, "file_name": name}, {"id": 1, "file_name": "uncaptioned.jpg"}]
    coco = write(
        tmp_path / "captions_val2014.json",
        {"images": images, "annotations": [{"image_id": 42, "caption": text} for text in "ab"]},
    )
    assert summary(coco, image_dir=photos) == ("captions", [(None, "a", "b")])
    with pytest.raises(ValueError, match="image_dir"):
        read_samples(coco)

    asked = {"data_subtype": "val2014", "questions": [{"image_id": 42, "question": "what?", "question_id": 7}]}
    questions = write(tmp_path / "v2_OpenEnded_mscoco_val2014_questions.json", asked)
    with pytest.raises(FileNotFoundError, match="annotations"):
        summary(questions)
    write(
        tmp_path / "v2_mscoco_val2014_annotations.json",
        {"annotations": [{"question_id": 7, "answers": [{"answer": "cat", "answer_id": 1}]}]},
    )
    assert summary(questions, image_dir=photos) == ("vqa", [("what?", "cat")])

    pope = write(
        tmp_path / "coco_pope_random.json",
        *({"question_id": 1, "image": name, "text": "cat?", "label": label} for label in ("yes", "no")),
    )
    assert summary(pope, image_dir=photos) == ("pope", [("cat?", "yes"), ("cat?", "no")])


def test_class_names_from_parquet_and_from_folders(tmp_path):
    table = datasets.Dataset.from_dict({"image": tiny.images(2), "label": [1, 0]})
    table.cast_column("label", datasets.ClassLabel(names=["cat", "dog"])).to_parquet(tmp_path / "rows.parquet")
    assert summary(tmp_path / "rows.parquet") == ("classes", [(None, "dog"), (None, "cat")])
    (tmp_path / "bird").mkdir()
    tiny.images(1)[0].save(tmp_path / "bird" / "a.png")
    assert summary(tmp_path, "classes", folders_are_classes=True) == ("classes", [(None, "bird")])
    assert summary(tmp_path) == ("photos", [(None,)])


@pytest.mark.parametrize("row", [{}, {"captions": []}, {"label": 3}, {"question": "what?"}, {"image": None}])
def test_a_bad_row_is_named(photos, row):
    data = write(photos / "rows.jsonl", {"image": "0.png", "captions": ["a"]}, {"image": "1.png", **row})
    with pytest.raises(ValueError, match=r"rows\.jsonl, line 2"):
        read_samples(data)[1][1].picture()


@pytest.mark.parametrize(("answer", "problem"), [(1, "could mean A or B"), (7, "none of"), (None, "usable `answer`")])
def test_an_unclear_choice_is_refused(photos, answer, problem):
    row = {"image": "0.png", "question": "how many?", "choices": [1, 2], "answer": answer}
    with pytest.raises(ValueError, match=problem):
        read_samples(write(photos / "rows.jsonl", row))


@pytest.mark.parametrize(
    "labels",
    [
        lambda at: {"caption": str(at)},
        lambda at: {"question": f" {at % 7} ?", "answer": "a"},
        lambda at: {"label": f"c{at % 50}"},
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_limit_on_long_data_reads_few_rows_and_picks_the_same(photos, monkeypatch, labels, seed):
    for module in ("sampling", "shortlist"):
        monkeypatch.setattr(f"trl_adpo.evaluation.{module}.BACKGROUND", 5)
    for index in range(6, 60):
        (photos / f"{index}.png").symlink_to("0.png")
    data = write(photos / "rows.jsonl", *({"image": f"{at % 60}.png", **labels(at)} for at in range(180)))
    everything, few = (read_samples(data, limit=limit, seed=seed)[1] for limit in (None, 4))
    picked = [
        [(each.name, each.question, each.references) for each in choose(samples, 4, seed)]
        for samples in (everything, few)
    ]
    assert picked[0] == picked[1]
    assert len(few) < len(everything) / 2
    if "label" in labels(0):
        assert {sample.references for sample in few} == {sample.references for sample in everything}


def test_the_limit_is_fixed_seeded_and_nested(photos):
    samples = read_samples(photos)[1]
    assert set(choose(samples, 2, 0)) < set(choose(samples, 4, 0))
    assert choose(samples[::-1], 3, 0) == choose(samples, 3, 0)[::-1]
    assert len({tuple(choose(samples, 3, seed)) for seed in range(5)}) > 1
