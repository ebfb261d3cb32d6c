import json
import shutil
from collections import Counter
from html.parser import HTMLParser

import pytest
import torch
from PIL import Image

from tests import tiny
from tests.models.test_vlm import stock_inputs
from tests.training.helpers import stock
from trl_adpo import attack_folder, evaluate
from trl_adpo.cli import main
from trl_adpo.evaluation.attacker import Attacker
from trl_adpo.evaluation.flags import find_flags
from trl_adpo.evaluation.subject import Subject
from trl_adpo.images import read_picture
from trl_adpo.models import load_vlm
from trl_adpo.models.chat import Chat

QUICK = {"steps": 3, "max_completion_length": 4, "examples": 0, "epsilon": "16/255", "prompt": "what is this ?"}


@pytest.fixture
def run(saved, photos, tmp_path):
    def call(name="out", **settings):
        return evaluate(**({"model": saved("llava"), "data": photos, "output_dir": tmp_path / name} | QUICK | settings))

    return call


def scores(results):
    return {row["condition"]: row["score"] for row in results["scores"]}


def records(folder, condition):
    return [json.loads(path.read_text()) for path in sorted((folder / "records" / "0" / str(condition)).iterdir())]


def labelled(saved, photos, row_for):
    """A data file whose labels are the model's own answers, so that it starts with full marks."""
    paths = sorted(photos.glob("*.png"))
    answers = load_vlm(saved("llava")).answer([read_picture(path) for path in paths], [QUICK["prompt"]] * 6, 4)
    rows = [{"image": path.name, **row_for(answer)} for path, answer in zip(paths, answers, strict=True)]
    (photos / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return photos / "rows.jsonl"


def test_epsilon_zero_reproduces_the_clean_score(run, saved, photos):
    data = labelled(saved, photos, lambda answer: {"captions": [answer, "a cat"]})
    results = scores(run(data=data, epsilon=[0, "32/255"], attack=["cosine"], protocol="quick", steps=10))
    assert results["clean"] == results["quick 0/255"] == results["cosine 0/255"] == results["noise 0/255"]
    assert results["quick 32/255"] < results["clean"]


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_vl", "blip2_t5", "instructblip"])
def test_a_reopened_png_gives_the_reported_answer(run, saved, tmp_path, family):
    run(model=saved(family), attack="output", limit=3, examples=1)
    model, processor = stock(saved(family))
    for record in records(tmp_path / "out", 2):
        inputs = stock_inputs(processor, Image.open(tmp_path / "out" / record["picture"]), record["prompt"])
        output = model.generate(**inputs, max_new_tokens=4, suppress_tokens=load_vlm(saved(family)).placeholder_ids)
        assert output[0, -len(record["ids"]) :].tolist() == record["ids"]
        assert record["levels_moved"] == 16


def test_the_batch_size_changes_nothing(run):
    alone, together = (run(f"by-{size}", batch_size=size, gaussian_noise="2/255") for size in (1, 6))
    assert scores(alone) == scores(together)


def test_models_are_compared_on_the_first_ones_answers(run, saved):
    results = run(model=[saved("llava"), saved("llava"), saved("llava", tower_seed=1)], clip_model=saved("clip"))
    clean = [row for row in results["scores"] if row["condition"] == "clean"]
    assert [row["score"] for row in clean[:2]] == [100, 100]
    assert clean[2]["interval"][0] <= clean[2]["score"] < 100
    assert all(row["count"] == row["clip_score"]["count"] == 6 and row["perplexity"]["score"] > 1 for row in clean)
    assert [row["interval"] for row in results["differences"][:3]] == [[0, 0]] * 3
    assert results["differences"][3]["difference"] == pytest.approx(clean[2]["score"] - 100)
    hashes = [model["weights_sha256"] for model in results["models"]]
    assert hashes[0] == hashes[1] != hashes[2]


def test_the_robustvlm_protocol(run, saved, photos, monkeypatch):
    data = labelled(saved, photos, lambda answer: {"question": QUICK["prompt"], "answers": [answer] * 8 + ["x", "y"]})
    calls, real = [], Attacker.run

    def spy(self, attack, pictures, epsilon, *args, **kwargs):
        if attack.name == "noise":
            return real(self, attack, pictures, epsilon, *args, **kwargs)
        start = kwargs["start"] if isinstance(kwargs["start"], str) else "best"
        calls.append((attack.target, kwargs["half"], start, len(pictures)))
        assert (attack.search, attack.step_size) == ("apgd", epsilon)
        return real(self, attack, pictures, epsilon, *args, **kwargs)

    monkeypatch.setattr(Attacker, "run", spy)
    results = run(data=data, protocol="robustvlm", epsilon="1/255", prompt="{question}")
    assert [call[:3] for call in calls] == [(None, True, "clean")] * 3 + [
        (None, False, "best"),
        ("maybe", False, "clean"),
        ("Word", False, "clean"),
    ]
    sizes = [call[3] for call in calls]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == 6 > sizes[-1]
    assert scores(results)["clean"] == 100
    assert scores(results)["robustvlm 1/255"] <= 100 * sizes[-1] / 6
    assert results["scores"][-1]["success_rate"]["score"] == pytest.approx(100 - scores(results)["robustvlm 1/255"])


def test_pictures_attacked_earlier(run, saved, photos, tmp_path):
    attack_folder(
        model=saved("llava"),
        images=photos,
        attack="output",
        limit=4,
        output_dir=tmp_path / "attacked",
        **{key: value for key, value in QUICK.items() if key != "examples"},
    )
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"image": f"photos/{index}.png"}) for index in range(6)))
    results = run(data=tmp_path / "rows.jsonl", attacked_dir=tmp_path / "attacked", epsilon=[], examples=1)
    assert [(row["count"], row["levels_moved"]) for row in results["scores"]] == [(6, 0), (4, 16)]
    expected = [
        json.loads(line)["answer"] for line in (tmp_path / "attacked" / "photos.jsonl").read_text().splitlines()
    ]
    assert [record["answer"] for record in records(tmp_path / "out", 1) if "answer" in record] == expected
    assert results["settings"]["transfer"][0]["attack"] == "output"


def test_a_killed_run_resumes_without_repeating_work(run, monkeypatch):
    whole, real, scored = run("whole", batch_size=2), Subject.records, []

    def counting(self, samples, *args):
        if len(scored) == 4 and dying:
            raise KeyboardInterrupt
        scored.append(len(samples))
        return real(self, samples, *args)

    monkeypatch.setattr(Subject, "records", counting)
    dying = True
    with pytest.raises(KeyboardInterrupt):
        run(batch_size=2)
    dying = False
    assert scores(run(batch_size=3)) == scores(whole)
    assert sum(scored) == 6 * 3


def test_a_resume_under_other_settings_is_refused(run, saved, photos, tmp_path):
    model = shutil.copytree(saved("llava"), tmp_path / "model")
    run(model=model)
    with pytest.raises(ValueError, match="steps was 3, now 4"):
        run(model=model, steps=4)
    shutil.copytree(saved("llava", tower_seed=1), model, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="weights_sha256"):
        run(model=model)
    shutil.copy(photos / "1.png", photos / "0.png")
    with pytest.raises(ValueError, match="data_sha256"):
        run(model=model)


def test_a_blind_model_is_flagged_and_fails_the_gate(run, tmp_path):
    model, processor = tiny.build("llava")
    torch.nn.init.zeros_(model.model.vision_tower.embeddings.patch_embedding.weight)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "blind")
    results = run(model=tmp_path / "blind", fail_under=0)
    assert {flag["kind"] for flag in results["flags"]} == {"broken_gradients", "constant_answer"}
    assert scores(results) == {"clean": 100, "noise 16/255": 100, "quick 16/255": 0}
    assert not results["gate"]["passed"]


@pytest.mark.parametrize(
    ("attacked", "kinds"),
    [((40, 20), set()), ((80, 20), set()), ((80, 80), {"noise_as_strong"}), ((20, 40), {"rises_with_epsilon"})],
)
def test_weak_attacks_are_flagged(attacked, kinds):
    lines = [
        ("clean", None, 80),
        ("noise", 2, 80),
        ("quick", 2, attacked[0]),
        ("noise", 4, 80),
        ("quick", 4, attacked[1]),
    ]
    rows = [
        {"attack": name, "epsilon": epsilon, "score": score, "condition": name, "faulty": 0}
        for name, epsilon, score in lines
    ]
    assert {flag["kind"] for flag in find_flags("m", rows, Counter(range(9)), 9)} == kinds


def test_unreadable_photos_are_named_and_left_out(run, photos):
    (photos / "0.png").write_text("no")
    results = run(examples=2)
    assert list(results["skipped"]) == ["0.png"]
    assert {row["count"] for row in results["scores"]} == {5}


def test_the_page_is_self_contained_and_text_stays_text(run, saved, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(Chat, "decode", lambda self, ids: "<script>alert(1)</script>")
    (photos / "0.png").rename(photos / '"><script>.png')
    run(model=shutil.copytree(saved("llava"), tmp_path / "<script>$\\x$"), examples=1, prompt="<script> ?")
    tags, texts = [], []

    class Reader(HTMLParser):
        handle_data = staticmethod(texts.append)

        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

    Reader().feed((tmp_path / "out" / "report.html").read_text())
    assert not {"script", "link", "iframe", "a"} & {tag for tag, _ in tags}
    assert texts.count("<script>alert(1)</script>") == 2
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 7  # the curve; clean, attacked, difference; two cluster maps; t-SNE
    assert all(source.startswith("data:image/png") for source in sources)


def test_the_command_is_a_release_gate(saved, photos, tmp_path, capsys):
    command = f"evaluate --model {saved('llava')} --data {photos} --output_dir {tmp_path}/out"
    command += " --epsilon 8/255 32/255 --steps 3 --examples 0"
    main([*command.split(), "--fail_under", "0"])
    assert "quick 32/255" in capsys.readouterr().out
    with pytest.raises(SystemExit) as stop:
        main([*command.split(), "--fail_under", "99.9"])
    assert stop.value.code == 1
    assert json.loads((tmp_path / "out" / "results.json").read_text())["format_version"] == 1
