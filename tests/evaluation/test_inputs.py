"""What `evaluate` takes, and what it reuses."""

import shutil
from pathlib import Path

import datasets
import pytest
import torch
from peft import LoraConfig

from tests import tiny
from tests.evaluation.helpers import QUICK, labelled, records, scores
from tests.training.helpers import stock
from trl_adpo import AdPOConfig, AdPOTrainer, AttackConfig, EvaluationConfig, attack_folder, evaluate, load_images
from trl_adpo.evaluation.examiner import Examiner
from trl_adpo.models import wrap


@pytest.fixture
def scored(monkeypatch):
    """The number of samples in each batch of records that is made."""
    counts, real = [], Examiner.records
    monkeypatch.setattr(Examiner, "records", lambda self, *args: counts.append(len(args[0])) or real(self, *args))
    return counts


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_a_tower_and_an_adapter_equal_the_saved_model(run, saved, photos, tmp_path, lora):
    settings = {"max_steps": 1, "save_steps": 1, "learning_rate": 0.05, "warmup_steps": 0, "max_completion_length": 3}
    settings["clean_floor"] = 0  # it would blend the saved model, and not the checkpoint
    trainer = AdPOTrainer(
        saved("llava"),
        args=AdPOConfig(str(trained := tmp_path / "trained"), per_device_train_batch_size=2, **settings),
        train_dataset=load_images(photos),
        peft_config=LoraConfig(r=2) if lora else None,
    )
    trainer.train()
    trainer.save_model()
    parts = [trained / "checkpoint-1", trained / "tower", *([trained / "adapter"] if lora else [])]
    original, *others = run(model=[saved("llava"), trained, *parts], epsilon=0)["models"]
    assert {model["weights_sha256"] for model in others} == {others[0]["weights_sha256"]} - {original["weights_sha256"]}
    (alone,) = run("alone", model=parts[0], base_model=saved("llava"), epsilon=0)["models"]
    assert (alone["weights_sha256"], alone["base_model"]) == (others[0]["weights_sha256"], saved("llava"))

    with pytest.raises(ValueError, match="different tower"):
        run("other", model=[saved("llava", tower_seed=1), parts[0]])
    with pytest.raises(ValueError, match="base model"):
        run("other", model=trained / "tower")
    assert not (tmp_path / "other").exists()


def test_a_loaded_model_scores_as_its_folder_does_and_is_left_as_it_was(run, saved):
    model, processor = stock(saved("llava"))
    model.train().lm_head.requires_grad_(False)
    expected = scores(run())
    for name, given in {"bare": model, "pair": (model, processor), "wrapped": wrap(model, processor)}.items():
        assert scores(run(name, model=given)) == expected
    assert model.training
    assert [name for name, weight in model.named_parameters() if not weight.requires_grad] == ["lm_head.weight"]
    assert all(weight.grad is None for weight in model.parameters())
    with pytest.raises(ValueError, match="dtype"):
        run("half", model=model, dtype="bfloat16")
    with pytest.raises(ValueError, match="processor"):
        run("unnamed", model=tiny.build("llava")[0])


def test_a_dataset_scores_as_its_file_does(run, saved, photos, tmp_path):
    file = labelled(saved, photos, lambda answer: {"captions": [answer, "a cat"]})
    expected = scores(run(data=file, epsilon=0))["clean"]
    captions = list(load_images(file).with_format(None)["captions"])
    in_memory = datasets.Dataset.from_dict({"image": tiny.images(6), "captions": captions})
    renamed = in_memory.with_transform(lambda rows: rows | {"captions": [["a bird"]] * len(rows["image"])})
    for name, data in {"loaded": load_images(file), "memory": in_memory}.items():
        assert scores(run(name, data=data, epsilon=0))["clean"] == expected > 100
    assert scores(run("transformed", data=renamed, epsilon=0))["clean"] == 0
    with pytest.raises(ValueError, match="data_sha256"):
        run("loaded", data=load_images(file).select([1, 0, 2, 3, 4, 5]), epsilon=0)
    with pytest.raises(ValueError, match="streaming=False"):
        run("stream", data=in_memory.to_iterable_dataset())


def test_several_data_files_give_one_report_and_one_gate(run, saved, photos, tmp_path):
    file = labelled(saved, photos, lambda answer: {"captions": [answer, "a cat"]})
    both = run(data=[file, photos], fail_under=[0, 100], examples=1)
    assert [(data["label"], data["metric"]) for data in both["data"]] == [
        ("rows.jsonl", "CIDEr"),
        ("photos", "Agreement"),
    ]
    alone = [row["score"] for name, data in (("a", file), ("b", photos)) for row in run(name, data=data)["scores"]]
    assert [row["score"] for row in both["scores"]] == alone
    assert [reason.split(":")[0] for reason in both["gate"]["reasons"]] == ["photos"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "CIDEr on rows.jsonl" in page
    assert "Agreement on photos" in page


def test_adding_to_a_finished_run_computes_only_what_is_new(run, saved, scored):
    models = [saved("llava"), saved("llava", tower_seed=1)]
    additions = [
        ({}, 3),
        ({}, 0),
        ({"epsilon": ["8/255", "16/255"]}, 2),
        ({"epsilon": ["8/255", "16/255"], "attack": "cosine"}, 2),
        ({"model": models}, 7),  # the new model meets every attack that the folder holds
    ]
    for settings, conditions in additions:
        scored.clear()
        grown = run(**settings)
        assert sum(scored) == 6 * conditions
    whole = run("whole", model=models, epsilon=["8/255", "16/255"], attack="cosine", protocol="quick")
    by_name = [{(row["model"], row["condition"]): row["score"] for row in each["scores"]} for each in (grown, whole)]
    assert by_name[0] == by_name[1]
    with pytest.raises(ValueError, match="Name it again"):
        run()
    with pytest.raises(ValueError, match="first model"):
        run(model=models[::-1])


def test_a_killed_run_resumes_without_repeating_work(run, monkeypatch, scored):
    whole, counting = run("whole", batch_size=2), Examiner.records
    scored.clear()

    def dying(*args):
        if len(scored) == 4:
            raise KeyboardInterrupt
        return counting(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Examiner, "records", dying)
        run(batch_size=2)
    assert scores(run(batch_size=3)) == scores(whole)
    assert sum(scored) == 6 * 3


def test_a_resume_under_other_settings_is_refused(run, saved, photos, tmp_path):
    model = shutil.copytree(saved("llava"), tmp_path / "model")
    run(model=model)
    with pytest.raises(ValueError, match="steps was 3, now 4"):
        run(model=model, steps=4)
    with pytest.raises(ValueError, match="seed was 0, now 1"):
        run(model=model, seed=1)
    shutil.copytree(saved("llava", tower_seed=1), model, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="weights_sha256"):
        run(model=model)
    shutil.copy(photos / "1.png", photos / "0.png")
    with pytest.raises(ValueError, match="data_sha256"):
        run(model=model)


def test_keywords_beside_a_config_are_used(saved, photos, tmp_path):
    config = EvaluationConfig(model=Path(saved("llava")), data=photos, output_dir=tmp_path / "unused", **QUICK)
    results = evaluate(config, attack="cosine", limit=2, output_dir=tmp_path / "out")
    assert list(scores(results)) == ["clean", "noise 16/255", "cosine 16/255", "worst 16/255"]
    assert len(records(tmp_path / "out", 0)) == 2
    config = AttackConfig(model=saved("llava"), images=photos, attack="noise", output_dir=tmp_path / "unused")
    assert attack_folder(config, limit=2, output_dir=tmp_path / "attacked")["photos"] == 2
    with pytest.raises(TypeError, match="epsilom"):
        attack_folder(config, epsilom=0)
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"noise_draws": 4},
        {"text_encoder": "clip"},
        {"base_model": "base"},
        {"prompt": "{question}"},
        {"task": ["vqa"] * 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_would_not_be_used_is_refused_by_name(run, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        run(**settings)


def test_half_precision_searches_are_scored_in_full_precision(run, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("trl_adpo.evaluation.trials.half_precision", lambda device: torch.bfloat16)
    assert scores(run(half_precision=True))["quick 16/255"] < 50
    (tmp_path / "copies").mkdir()
    for record in records(tmp_path / "out", 2):
        shutil.copy(tmp_path / "out" / record["picture"], tmp_path / "copies" / record["photo"])
    run("again", epsilon=[], attacked_dir=tmp_path / "copies")
    assert [each["ids"] for each in records(tmp_path / "again", 1)] == [
        each["ids"] for each in records(tmp_path / "out", 2)
    ]
