import json
import shutil

import pytest
import torch

from tests import tiny
from tests.evaluation.helpers import QUICK, kinds, labelled, save, scores, write_rows
from trl_adpo import attack_folder
from trl_adpo.cli import main
from trl_adpo.evaluation.results.flags import answer_flags, attack_flags
from trl_adpo.evaluation.samples import Sample
from trl_adpo.evaluation.tasks import TASKS


@pytest.fixture
def command(saved, photos, tmp_path, capsys):
    """The exit status and the output of a gate whose threshold any score meets."""

    def call(words="", model=None, data=photos):
        line = f"evaluate --model {model or saved('llava')} --data {data} --output_dir {tmp_path}/out"
        try:
            main(f"{line} --steps 3 --examples 0 --fail_under 0 {words}".split())
        except SystemExit as stop:
            return stop.code, "".join(capsys.readouterr())
        return 0, "".join(capsys.readouterr())

    return call


def test_the_command_is_a_release_gate(command, tmp_path):
    status, output = command("--epsilon 8/255 32/255")
    assert (status, "worst 32/255" in output, "The gate passed." in output) == (0, True, True)
    status, output = command("--epsilon 8/255 32/255 --fail_under 99.9")
    assert (status, "at worst" in output) == (1, True)
    assert json.loads((tmp_path / "out" / "results.json").read_text())["gate"]["fail_under"] == 99.9


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--epsilon 0", "needs a real attack"),
        ("--attack noise", "needs a real attack"),
        ("--attacked_dir {copies}", "needs a real attack"),
        ("--fail_under nan", "not nan"),
        ("--fail_under -5", "zero or more"),
        ("--fail_under 0.9", "did you mean 90?"),
        ("--max_clean_drop nan", "not nan"),
        ("--max_clean_drop 5", "original first"),
    ],
)
def test_a_gate_that_could_not_fail_is_refused_before_any_work(command, photos, tmp_path, words, cause):
    status, output = command(words.format(copies=shutil.copytree(photos, tmp_path / "copies")))
    assert (status, cause in output) == (2, True)
    assert not (tmp_path / "out").exists()


def test_clean_copies_fail_it_beside_a_real_attack(command, photos, tmp_path):
    status, output = command(f"--epsilon 4/255 --attacked_dir {shutil.copytree(photos, tmp_path / 'copies')}")
    assert (status, "6 of 6 pictures equal the clean photo" in output) == (1, True)


@pytest.mark.parametrize(("missing", "status"), [(0, 0), (1, 1), (594, 2)])
def test_it_needs_nearly_all_of_the_samples(command, photos, missing, status):
    rows = write_rows(photos / "rows.jsonl", [{"image": f"{index}.png"} for index in range(6 + missing)])
    code, output = command("--epsilon 4/255", data=rows)
    assert (code, ["The gate passed", "only 6 of 7 samples", "Most rows"][status] in output) == (status, True)


@pytest.mark.parametrize("words", ["", "--limit 2"])
def test_a_collapsed_model_fails_it(command, tmp_path, words):
    model, processor = tiny.build("llava")
    model.model.vision_tower.embeddings.patch_embedding.weight.data *= 1e-4  # its gradients stay sound
    status, output = command(f"--epsilon 4/255 {words}", model=save(tmp_path / "collapsed", model, processor))
    assert (status, "the same clean answer" in output, "NaN gradient" in output) == (1, True, False)


def test_a_blind_model_is_flagged_and_fails_the_gate(run, tmp_path):
    model, processor = tiny.build("llava")
    torch.nn.init.zeros_(model.model.vision_tower.embeddings.patch_embedding.weight)
    results = run(model=save(tmp_path / "blind", model, processor), fail_under=0)
    assert kinds(results) == {"broken_gradients", "constant_answer"}
    assert scores(results) == {"clean": 100, "noise 16/255": 100, "quick 16/255": 0, "worst 16/255": 0}
    assert not results["gate"]["passed"]
    assert results["verdict"][0].startswith("Do not rely")


def test_the_loss_of_clean_score_has_its_own_limit(run, saved, photos):
    settings = {"model": [saved("llava"), saved("llava", tower_seed=1)]}
    drop = -run(**settings)["differences"][0]["difference"]
    for limit, expected in ((drop - 1, True), (drop, False)):
        reasons = run(**settings, max_clean_drop=limit)["gate"]["reasons"]
        assert any("clean score" in reason for reason in reasons) == expected


def test_a_gate_always_gets_an_aimed_protocol(run, saved, photos, tmp_path):
    assert "quick 16/255" in scores(run("single", attack="cosine", fail_under=0))
    attack_folder(model=saved("llava"), images=photos, attack="cosine", steps=2, output_dir=tmp_path / "attacked")
    assert "quick 8/255" in scores(run("transfer", epsilon=[], attacked_dir=tmp_path / "attacked", fail_under=0))


def test_a_run_that_names_no_class_and_a_model_given_twice_are_flagged(run, saved, photos):
    data = labelled(saved, photos, lambda answer: {"label": "tench"})
    assert kinds(run(data=data, model=[saved("llava")] * 2, prompt=QUICK["prompt"])) == {
        "no_class_named",
        "same_weights",
    }


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["a cat", "a dog"] * 10, set()),
        (["a red cat", "the blue cat", "Cats", "one cat"] * 5, {"constant_answer"}),
        (["a cat", "a cat", "a dog", "a dog"] * 5, {"no_better_than_chance"}),
    ],
)
def test_a_collapse_is_seen_through_its_filler(answers, expected):
    samples = [Sample(str(index), None, (label,)) for index, label in enumerate(["cat", "dog"] * 10)]
    task = TASKS["classes"]()
    task.fit(samples)
    pairs = zip(samples, answers, strict=True)
    clean = [(sample, {"answer": answer, "score": task.score(answer, sample)}) for sample, answer in pairs]
    assert {flag.kind for flag in answer_flags(task, clean)} == expected


@pytest.mark.parametrize(
    ("attacked", "expected"),
    [((40, 20), set()), ((80, 20), set()), ((80, 80), {"noise_as_strong"}), ((20, 40), {"rises_with_epsilon"})],
)
def test_weak_attacks_are_flagged(attacked, expected):
    lines = [
        ("clean", None, 80),
        ("noise", 2, 80),
        ("quick", 2, attacked[0]),
        ("noise", 4, 80),
        ("quick", 4, attacked[1]),
    ]
    sound = dict.fromkeys(["faulty", "missed_by_gradients", "unfinished_thoughts", "target"], 0)
    rows = [
        {"attack": name, "epsilon": each, "score": score, "condition": name, **sound} for name, each, score in lines
    ]
    assert {flag.kind for flag in attack_flags(rows)} == expected
