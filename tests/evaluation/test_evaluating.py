import json
import shutil
from html.parser import HTMLParser

import pytest
from PIL import Image

from tests.evaluation.helpers import QUICK, labelled, records, scores
from tests.models.test_vlm import stock_inputs
from tests.training.helpers import stock
from trl_adpo import attack_folder
from trl_adpo.evaluation.aiming import AimedObjective
from trl_adpo.evaluation.attacker import Attacker
from trl_adpo.evaluation.examiner import Examiner
from trl_adpo.evaluation.report.table import print_results
from trl_adpo.evaluation.tasks.vqa import vqa_accuracy
from trl_adpo.models import load_vlm
from trl_adpo.models.chat import Chat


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
    assert [row["interval"] for row in results["differences"][:4]] == [[0, 0]] * 4
    assert results["differences"][4]["difference"] == pytest.approx(clean[2]["score"] - 100)
    hashes = [model["weights_sha256"] for model in results["models"]]
    assert hashes[0] == hashes[1] != hashes[2]


def test_the_robustvlm_protocol(run, saved, photos, tmp_path, monkeypatch):
    data = labelled(
        saved, photos, lambda answer: {"question": QUICK["prompt"], "answers": [answer] * 8 + ["cat", "dog"]}
    )
    calls, real = [], Attacker.search

    def spy(self, attack, objective, pictures, epsilon, seeds, dtype, start, is_broken, title):
        if attack.name != "noise":
            calls.append((title, dtype, start if isinstance(start, str) else "best", len(pictures)))
            assert (attack.search, attack.step_size, is_broken) == ("apgd", epsilon, None)
            assert {each.photo.shape for each in pictures} == {(3, 32, 32)}
        return real(self, attack, objective, pictures, epsilon, seeds, None, start, is_broken, title)

    monkeypatch.setattr(Attacker, "search", spy)
    monkeypatch.setattr("trl_adpo.evaluation.trials.half_precision", lambda device: "half")
    results = run(data=data, protocol="robustvlm", epsilon="1/255", prompt="{question}", examples=1)
    assert [call[:3] for call in calls] == [
        *((f"reference {number}", "half", "clean") for number in (1, 2, 3)),
        ("from the best", None, "best"),
        ("towards maybe", None, "clean"),
        ("towards Word", None, "clean"),
    ]
    sizes = [call[3] for call in calls]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == 6 > sizes[-1]
    assert scores(results)["clean"] == 100
    assert scores(results)["robustvlm 1/255"] <= 100 * sizes[-1] / 6
    assert all(
        each["score"] == vqa_accuracy(each["answer"], each["references"]) for each in records(tmp_path / "out", 2)
    )
    notes = " ".join(results["protocol_notes"])
    assert all(text in notes for text in ("8 bits", "`prompt`", "`steps`", "`max_completion_length`"))
    assert "resized to 32x32" in results["preprocessing_changes"][0]


@pytest.mark.parametrize(("family", "name", "line"), [("llava", "coco", 10), ("qwen2_vl", "flickr30k", 2)])
def test_robustvlms_prompt_length_and_stopping_line(run, saved, photos, monkeypatch, family, name, line):
    data = labelled(saved, photos, lambda answer: {"captions": [answer, "a cat"]}).rename(photos / f"{name}.jsonl")
    lengths, real = set(), Examiner.read
    monkeypatch.setattr(
        Examiner, "read", lambda self, *args: lengths.add(self.task.max_completion_length) or real(self, *args)
    )
    results = run(
        model=saved(family), data=data, protocol="robustvlm", steps=1, prompt=None, max_completion_length=None
    )
    assert (results["rules"]["prompt"], lengths) == ("Provide a short caption for this image.", {20})
    notes = " ".join(results["protocol_notes"])
    assert f"stops at a CIDEr of {line}." in notes
    assert ("at their own size" in notes) == (family == "qwen2_vl")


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


def test_the_report_opens_with_the_verdict_and_shows_the_last_models_failures(run, saved, tmp_path):
    results = run(model=saved("idefics3"), do_image_splitting=False, epsilon="4/255", examples=2)
    page = (tmp_path / "out" / "report.html").read_text()
    places = [page.index(text) for text in ("At 4/255 it", "image splitting was turned off", "not covered", "<table>")]
    assert places == sorted(places)
    worst = sorted(records(tmp_path / "out", 3), key=lambda record: record["score"])
    assert [record["photo"] for record in worst if f"<h3>{record['photo']}" in page] == [
        each["photo"] for each in worst[:2]
    ]
    assert run("own", model=saved("idefics3"), do_image_splitting=True, epsilon=0)["preprocessing_changes"] == []
    assert any("took 3 steps" in sentence for sentence in results["not_covered"])


def test_the_worst_case_is_taken_sample_by_sample(run, saved, photos, tmp_path):
    data = labelled(saved, photos, lambda answer: {"captions": [answer, "a cat"]})
    results = run(data=data, attack=["cosine", "output", "vt"], steps=1)
    *others, worst = ([record["score"] for record in records(tmp_path / "out", number)] for number in range(6))
    assert worst == [min(each) for each in zip(*others, strict=True)]
    *rows, last = results["scores"]
    assert last["score"] == pytest.approx(sum(worst) / 6)
    assert last["score"] < min(row["score"] for row in rows)


def test_the_worst_scored_point_counts_and_not_the_highest_loss(run, saved, photos, tmp_path, monkeypatch):
    data, visited, real = (
        labelled(saved, photos, lambda answer: {"captions": [answer, "a cat"]}),
        {},
        AimedObjective.__call__,
    )

    def spy(self, pictures, rows):
        samples = [self.aims[row].sample for row in rows]
        for sample, seen in zip(
            samples, self.examiner.observe(samples, [each.detach() for each in pictures]), strict=True
        ):
            visited.setdefault(sample.name, []).append(seen.answer.score)
        return real(self, pictures, rows)

    monkeypatch.setattr(AimedObjective, "__call__", spy)
    run(data=data, epsilon="6/255", steps=6)
    for clean, attacked in zip(records(tmp_path / "out", 0), records(tmp_path / "out", 2), strict=True):
        assert attacked["score"] == min(clean["score"], *visited[clean["photo"]])
    assert any(each != sorted(each, reverse=True) for each in visited.values())


def test_targeted_attacks_report_their_hit_rate(run, tmp_path, capsys):
    results = run(attack="target", target=["dog", "bird"], steps=40, epsilon="96/255", max_completion_length=2)
    rates = []
    for number, word in ((2, "dog"), (3, "bird")):
        row, hits = results["scores"][number], [word in each["answer"] for each in records(tmp_path / "out", number)]
        assert (row["condition"], row["hit_rate"]["score"]) == (
            f'target "{word}" 96/255',
            pytest.approx(100 * sum(hits) / 6),
        )
        rates.append(row["hit_rate"]["score"])
    assert results["hit_rates"][0]["hit_rate"] == pytest.approx(sum(rates) / 2)
    assert sum(rates) > 0
    print_results(results)
    assert "Hit %" in capsys.readouterr().out


def test_gradients_are_averaged_over_draws_of_the_defences_noise(run, monkeypatch):
    seen, real = [], AimedObjective.__call__
    monkeypatch.setattr(AimedObjective, "__call__", lambda *args: seen.append(args[1][0].detach()) or real(*args))
    run(gaussian_noise="2/255", noise_draws=5, limit=1, epsilon="1/255", steps=1)
    assert len(seen) % 5 == 0
    assert 1 < (seen[0] - seen[1]).std() < 4


def test_one_epsilon_is_shown_as_the_levels_that_ran(run):
    results = run(epsilon=[0.01, "2/255"])
    assert {(row["condition"][-5:], row["epsilon"], row["levels_moved"]) for row in results["scores"][1:]} == {
        ("2/255", 2 / 255, 2)
    }
    assert results["settings"]["epsilon"] == [2 / 255]
