"""The protocols against pocket models whose filler is easier to flip than their answer. They download dinov2-small."""

from functools import cache
from statistics import mean

import pytest
import torch

from tests.evaluation import pockets
from tests.evaluation.helpers import kinds, records, scores, write_rows
from trl_adpo import evaluate
from trl_adpo.demo.pocket import PROMPT
from trl_adpo.demo.shapes import SHAPES
from trl_adpo.models import wrap

fitted = cache(pockets.fit)
SETTINGS = {"max_completion_length": 10, "examples": 0}


@pytest.mark.parametrize("task", pockets.WORDINGS)
def test_quick_is_as_strong_as_an_attack_aimed_by_hand(task, tmp_path):
    # Both attacks leave POPE about a fifth right, where chance alone moves 40 photos by more than the tolerance.
    data, pictures, words = pockets.write_data(tmp_path / "data", task, 80 if task == "pope" else 40)
    settings = {"model": fitted(task), "data": data, "epsilon": 1 / 255, **SETTINGS}
    results = evaluate(**settings, output_dir=tmp_path / "quick")
    assert results["task"] == task
    assert scores(results)["clean"] > 90
    accuracy = mean(record["score"] for record in records(tmp_path / "quick", 2))
    assert accuracy <= pockets.attack_by_hand(wrap(*fitted(task)), task, pictures, words, 1 / 255) + 3

    # The trap is real: the whole answer's loss is spent on the filler.
    evaluate(**settings, attack="output", steps=10, output_dir=tmp_path / "output")
    assert mean(record["score"] for record in records(tmp_path / "output", 2)) > accuracy + 15


def test_without_labels_an_undefended_model_scores_near_zero_and_fails_the_gate(tmp_path):
    pockets.write_data(tmp_path / "data", "classes", 16)
    results = evaluate(
        model=fitted("classes"), data=tmp_path / "data", epsilon="4/255", fail_under=50, output_dir=tmp_path / "out"
    )
    assert scores(results)["noise 4/255"] > 70
    assert scores(results)["worst 4/255"] < 5
    assert results["scores"][-1]["success_rate"]["score"] == 100
    assert not results["gate"]["passed"]
    assert "is not robust" in results["verdict"][-1]


@pytest.mark.parametrize("task", ["captions", "choices"])
def test_the_other_tasks_lose_the_word_that_is_scored(task, tmp_path):
    _, _, shapes = pockets.write_data(tmp_path / "data", "classes", 12)
    labels = {
        "captions": lambda shape: {"captions": [f"there is a {shape}", f"a {shape}"]},
        "choices": lambda shape: {"question": PROMPT, "choices": SHAPES, "answer": shape},
    }[task]
    rows = [{"image": f"{index:02d}.png", **labels(shape)} for index, shape in enumerate(shapes)]
    model, processor = fitted("classes")
    vlm = wrap(model, processor)
    data = write_rows(tmp_path / "data" / "rows.jsonl", rows)
    with pytest.MonkeyPatch.context() as patch:  # a pocket model has words for one prompt
        patch.setattr("trl_adpo.evaluation.tasks.Task.prompt_for", lambda self, sample: PROMPT)
        results = evaluate(model=vlm, data=data, epsilon="4/255", output_dir=tmp_path / "out", **SETTINGS)
    assert (results["task"], scores(results)["clean"] > 90, scores(results)["quick 4/255"]) == (task, True, 0)
    assert {record["found_by"] for record in records(tmp_path / "out", 2)} <= {"untargeted", None}


def test_standard_breaks_and_flags_a_model_with_masked_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr("trl_adpo.evaluation.trials._QUERIES_A_STEP", 200)  # Square keeps its 1,000 queries
    model, processor = fitted("classes")
    data, _, _ = pockets.write_data(tmp_path / "data", "classes", 4)

    def mask(module, inputs):
        """The same pixels, with a gradient that is finite, not zero, and useless."""
        decoy = inputs[0].mean() * torch.ones_like(inputs[0])
        return inputs[0].detach() + decoy - decoy.detach()

    settings = {"model": (model, processor), "data": data, "epsilon": "12/255", "output_dir": tmp_path / "out"}
    with model.model.vision_tower.embeddings.patch_embeddings.register_forward_pre_hook(mask):
        with pytest.raises(ValueError, match="too weak to trust"):  # quick has no attack that needs no gradient
            evaluate(**settings, **SETTINGS)
        results = evaluate(**settings, **SETTINGS, protocol="standard", attack="output", steps=5, fail_under=0)
    assert scores(results)["output 12/255"] >= 75
    assert scores(results)["standard 12/255"] == scores(results)["worst 12/255"] == 0
    assert "masked_gradients" in kinds(results)
    assert not results["gate"]["passed"]
