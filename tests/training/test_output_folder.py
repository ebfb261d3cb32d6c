"""Nothing of the user's, or of another run's, is overwritten."""

import pytest
from safetensors import SafetensorError
from transformers import TrainerCallback

from tests.training.helpers import changed, stock, trainer_for, weights
from trl_adpo import export, transplant
from trl_adpo.cli import main

SAVING = {"save_strategy": "steps", "save_steps": 1}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_users_files_stay(saved, tmp_path):
    (tmp_path / "README.md").write_text("my notes")
    (tmp_path / "tokenizer.json").write_text("my tokenizer")
    trainer = trainer_for(saved("llava"), tmp_path, **SAVING)
    trainer.train()
    for _ in range(2):
        trainer.save_model()
    trainer.create_model_card(tags="second")
    assert (tmp_path / "README.md").read_text() == "my notes"
    assert (tmp_path / "tokenizer.json.kept").read_text() == "my tokenizer"
    assert "- second" in (tmp_path / "MODEL_CARD.md").read_text()
    assert len(list(tmp_path.glob("*.md*"))) == 2


def test_a_card_that_the_user_edited_stays(saved, tmp_path):
    trainer = trainer_for(saved("llava"), tmp_path)
    trainer.save_model()
    trainer.train()
    trainer.save_model()
    card = tmp_path / "README.md"
    assert "| steps | 2 |" in card.read_text()
    card.write_text(edited := card.read_text().replace("## Use", "## How I use it"))
    trainer.save_model()
    assert card.read_text() == edited


def test_another_runs_model_is_not_saved_over(saved, tmp_path):
    first, second = (trainer_for(saved("llava"), tmp_path / name, **SAVING) for name in ("first", "second"))
    for trainer in (first, second):
        trainer.train()
    first.save_model(tmp_path / "final")
    transplant(tmp_path / "final", saved("llava"), tmp_path / "transplanted")
    stock(saved("llava"))[0].save_pretrained(tmp_path / "stock")
    before = contents(tmp_path)
    attempts = [(second, "final"), (second, "first"), (first, "transplanted"), (first, "stock")]
    for trainer, name in attempts:
        with pytest.raises(FileExistsError, match="earlier run"):
            trainer.save_model(tmp_path / name)
    with pytest.raises(FileExistsError, match="earlier run"):
        trainer_for(saved("llava"), tmp_path / "second").train(tmp_path / "first" / "checkpoint-1")
    assert contents(tmp_path) == before

    resumed = trainer_for(saved("llava"), tmp_path / "first", max_steps=3)
    resumed.train(True)
    resumed.save_model(tmp_path / "final")
    assert not changed(weights(resumed.model), weights(stock(tmp_path / "final")[0]))


def test_two_runs_cannot_share_a_folder(saved, tmp_path):
    refusals = []

    class Meanwhile(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            for work in (second.train, second.save_model):
                with pytest.raises(FileExistsError, match="Another run") as refusal:
                    work()
                refusals.append(refusal)

    second = trainer_for(saved("llava"), tmp_path)
    trainer_for(saved("llava"), tmp_path, max_steps=1, extra={"callbacks": [Meanwhile]}).train()
    assert len(refusals) == 2


@pytest.mark.parametrize(
    ("writer", "error"),
    [
        ("torch.save", RuntimeError("[enforce fail at inline_container.cc:672] . unexpected pos 704 vs 598")),
        ("trl_adpo.shipping.artefact.save_file", SafetensorError("I/O error: No space left on device (os error 28)")),
    ],
)
def test_a_full_disk_gets_one_line_and_leaves_no_half_file(saved, photos, tmp_path, monkeypatch, capsys, writer, error):
    def full(*args, **kwargs):
        raise error

    monkeypatch.setattr(writer, full)
    line = f"train --model {saved('llava')} --dataset_name {photos} --max_steps 1 --check_photos 0"
    with pytest.raises(SystemExit, match="2"):
        main(f"{line} --max_completion_length 2 --output_dir {tmp_path}/out".split())
    assert "the disk is full" in capsys.readouterr().err.splitlines()[-1]
    assert not contents(tmp_path / "out")


def test_what_a_killed_run_left_is_cleared_by_the_next(saved, tmp_path):
    for name in (
        "out/.saving/checkpoint-9/optimizer.pt",
        "out/.saving1x2y/model.safetensors",
        "out/.lock",
        ".tower.partial/x",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("half")
    trainer_for(saved("llava"), tmp_path / "out", log_completions=True, **SAVING).train()
    with (tmp_path / "out" / "completions.jsonl").open("a") as file:
        file.write('{"step": 3, "pro')
    trainer_for(saved("llava"), tmp_path / "out", log_completions=True).train(tmp_path / "out" / "checkpoint-1")
    export(tmp_path / "out" / "checkpoint-2", tmp_path / "tower")
    assert not list(tmp_path.rglob(".*"))
    assert [line[:10] for line in (tmp_path / "out" / "completions.jsonl").read_text().splitlines()] == [
        '{"step": 1',
        '{"step": 2',
    ]
