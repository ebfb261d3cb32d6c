"""Zero-shot classes and retrieval, against stock transformers."""

import open_clip
import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

from tests.evaluation.helpers import records, scores, write_rows
from trl_adpo import attack, evaluate, export
from trl_adpo.cli import main
from trl_adpo.evaluation import load_results
from trl_adpo.models import wrap

NAMES = ["cat", "dog", "bird", "grass", "red", "blue", "yes", "no", "maybe"]
TEMPLATES = ["a {} sits", "the {} runs on grass"]
QUICK = {"epsilon": "16/255", "examples": 0}


def choices(folder, paths, sentences):
    """`sentences` has a list for each candidate."""
    model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    settings = {"images": [Image.open(path) for path in paths], "padding": "max_length", "max_length": 12}
    inputs = [processor(text=each, **settings, return_tensors="pt") for each in sentences]
    outputs = [model(input_ids=each["input_ids"], pixel_values=each["pixel_values"]) for each in inputs]
    texts = torch.nn.functional.normalize(torch.stack([each.text_embeds.mean(0) for each in outputs]))
    return (outputs[0].image_embeds @ texts.T).argmax(1).tolist()


def classes(folder, paths, templates=("a photo of a {}.",)):
    return [NAMES[at] for at in choices(folder, paths, [[each.format(name) for each in templates] for name in NAMES])]


def labelled(photos, labels):
    (photos / "names.txt").write_text("\n".join(NAMES))
    rows = [{"image": f"{index}.png", "label": label} for index, label in enumerate(labels)]
    return {"data": write_rows(photos / "rows.jsonl", rows), "class_names": photos / "names.txt"}


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_zero_shot_is_among_all_the_names_and_every_score_is_that_of_its_picture(saved, photos, tmp_path, kind):
    own = classes(saved(kind), sorted(photos.glob("*.png")), TEMPLATES)
    data = labelled(photos, [*own[:5], next(name for name in NAMES if name != own[5])])
    (tmp_path / "templates.txt").write_bytes("\ufeff{}\r\n\r\n{}\r\n".format(*TEMPLATES).encode())
    flags = f"--data {data['data']} --class_names {data['class_names']} --templates {tmp_path}/templates.txt"
    main(f"evaluate --model {saved(kind)} {flags} --epsilon 32/255 --output_dir {tmp_path}/out".split())
    results = load_results(out := tmp_path / "out")
    assert (results["task"], [each["answer"] for each in records(out, 0)]) == ("zero-shot", own)
    assert (scores(results)["clean"], scores(results)["worst 32/255"]) == (pytest.approx(500 / 6), 0)
    attacked = records(out, 2)
    assert [each["answer"] for each in attacked] == classes(
        saved(kind), [out / each["picture"] for each in attacked], TEMPLATES
    )
    assert "among 9 texts" in (out / "report.html").read_text()


def test_retrieval_counts_any_of_a_photos_captions_whatever_the_limit(saved, photos, tmp_path):
    captions = [f"{start} {name}" for name in NAMES[:6] for start in ("a", "this is the")]
    (picked, *_) = choices(saved("clip"), [photos / "0.png"], [[each] for each in captions])
    captions.insert(1, captions.pop(picked))
    rows = [{"image": f"{index}.png", "captions": captions[2 * index : 2 * index + 2]} for index in range(6)]
    expected = choices(saved("clip"), sorted(photos.glob("*.png")), [[each] for each in captions])
    settings = {"model": saved("clip"), "data": write_rows(photos / "rows.jsonl", rows), **QUICK}
    results = evaluate(**settings, output_dir=tmp_path / "all")
    found = {each["photo"]: (each["answer"], each["score"]) for each in records(tmp_path / "all", 0)}
    assert list(found.values()) == [(captions[at], 100 * (at // 2 == row)) for row, at in enumerate(expected)]
    assert (results["metric"], found["0.png"][1]) == ("Recall@1", 100)
    evaluate(**settings, limit=2, output_dir=tmp_path / "two")
    assert all(found[each["photo"]][0] == each["answer"] for each in records(tmp_path / "two", 0))


@pytest.mark.parametrize("protocol", ["standard", "robustvlm"])
def test_the_longer_protocols_and_the_gate(saved, photos, tmp_path, protocol):
    data = labelled(photos, classes(saved("siglip"), sorted(photos.glob("*.png"))))
    settings = {"protocol": protocol, "steps": 2, "epsilon": ["1/255", "48/255"], "fail_under": 50, "examples": 0}
    results = evaluate(model=saved("siglip"), **data, **settings, output_dir=tmp_path / "out")
    assert scores(results)[f"{protocol} 1/255"] > scores(results)[f"{protocol} 48/255"]
    assert not results["gate"]["passed"]


def test_photos_without_labels_a_loaded_model_and_a_target(saved, photos, tmp_path):
    model = AutoModel.from_pretrained(saved("clip"))
    target = classes(saved("clip"), [photos / "0.png"])[0]
    settings = {"data": photos, "texts": NAMES, "attack": "target", "target": target, "steps": 3, **QUICK}
    results = evaluate(model=model, **settings, output_dir=tmp_path / "out")
    assert (results["metric"], scores(results)["clean"]) == ("Agreement", 100)
    hits = [each["hit"] for each in records(tmp_path / "out", 2)]
    assert hits[0]
    assert hits == [each["answer"] == target for each in records(tmp_path / "out", 2)]


def test_open_clip_chooses_as_transformers_does(saved, photos, tmp_path, monkeypatch):
    folder = export(saved("clip"), tmp_path / "open", "open_clip", original=saved("clip"))
    words = AutoProcessor.from_pretrained(saved("clip")).tokenizer

    def tokenize(texts):
        return words(texts, padding="max_length", max_length=12, return_tensors="pt")["input_ids"]

    monkeypatch.setattr("open_clip.get_tokenizer", lambda name: tokenize)
    model = open_clip.create_model(f"local-dir:{folder}").eval()
    inputs = AutoProcessor.from_pretrained(saved("clip"))(
        images=[Image.open(path) for path in sorted(photos.glob("*.png"))], return_tensors="pt"
    )
    texts = model.encode_text(tokenize([f"a photo of a {name}." for name in NAMES]), normalize=True)
    own = [NAMES[at] for at in (model.encode_image(inputs["pixel_values"]) @ texts.T).argmax(1)]
    results = evaluate(model=folder, **labelled(photos, own), epsilon="48/255", output_dir=tmp_path / "out")
    assert scores(results)["clean"] == 100 > scores(results)["worst 48/255"]


def test_a_wrapped_clip_is_attacked_as_its_name_is(saved, photos):
    wrapped = wrap(AutoModel.from_pretrained(saved("clip")), AutoProcessor.from_pretrained(saved("clip")))
    first, second = (attack(model, [photos / "0.png"], steps=2)[0] for model in (wrapped, saved("clip")))
    assert first.tobytes() == second.tobytes()


def test_other_texts_do_not_join_an_earlier_run(saved, photos, tmp_path):
    settings = {"model": saved("clip"), **labelled(photos, NAMES[:6]), "epsilon": 0, "output_dir": tmp_path / "out"}
    evaluate(**settings, examples=0)
    with pytest.raises(ValueError, match="texts_sha256"):
        evaluate(**settings, templates="the {}")


@pytest.mark.parametrize(
    ("models", "row", "settings", "message"),
    [
        (["clip"], {}, {}, "nothing to choose among"),
        (["clip"], {"question": "a cat ?", "answer": "yes"}, {}, "cannot use `question`"),
        (["clip"], {}, {"texts": NAMES, "prompt": "what ?"}, "`prompt` does not apply"),
        (["clip"], {}, {"texts": NAMES, "attack": "target", "target": "fish"}, "none of the texts"),
        (["clip"], {"captions": ["a cat", "a dog"]}, {"templates": "a {}"}, "matched as they are"),
        (["llava"], {}, {"texts": NAMES}, "`texts` is for a CLIP"),
        (["llava", "clip"], {}, {}, "each kind on its own"),
    ],
    ids=str,
)
def test_what_does_not_suit_the_model_is_refused(saved, photos, tmp_path, models, row, settings, message):
    data = write_rows(photos / "rows.jsonl", [{"image": f"{index}.png", **row} for index in range(6)])
    with pytest.raises(ValueError, match=message):
        evaluate(model=list(map(saved, models)), data=data, output_dir=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
