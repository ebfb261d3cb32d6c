import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from transformers import TrainerCallback

from tests.training.helpers import changed, stock, trainer_for, weights
from trl_adpo import AdPOConfig
from trl_adpo.cli import COMMANDS, main
from trl_adpo.commands import help_pages, train
from trl_adpo.commands.parsing import parse

EXAMPLES = Path(__file__).parents[1] / "examples"
UNCOMPILED = Path(__file__).parent / "training" / "uncompiled.py"
QUICK = [
    "--max_steps",
    "2",
    "--attack_steps",
    "1",
    "--max_completion_length",
    "3",
    "--per_device_train_batch_size",
    "2",
]


@pytest.mark.parametrize("words", [[], *([command] for command in COMMANDS)], ids=str)
def test_help_does_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "trl_adpo", *words, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("usage: trl-adpo")
    assert "torch" not in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --epsilon 4", "Did you mean 4/255"),
        ("train --model_name_or_path m", "--dataset_name"),
        ("train --model_name_or_path m --dataset_name nowhere", "nowhere is neither"),
        ("train --config", "YAML"),
        ("train --dataset_name photos", "--model"),
        ("train --model m --dataset_name photos --lora_r 4", "--use_peft"),
        ("export --model nowhere --output_dir o", "no tower or model at nowhere"),
        ("attack --model m --images nowhere --output_dir o", "no file or folder at nowhere"),
        ("attack --model m --images . --attack target --output_dir o", "`target`"),
        ("evaluate --model m --data . --epsilon 2/255 4 --output_dir o", "Did you mean 4/255"),
        ("transplant --encoder nowhere --model m --output_dir o", "no tower or model at nowhere"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(words, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_train_evaluates_saves_and_resumes(saved, photos, tmp_path):
    command = ["train", "--model_name_or_path", saved("llava"), "--dataset_name", str(photos), *QUICK]
    command += [
        "--output_dir",
        str(tmp_path / "out"),
        "--epsilon",
        "2/255",
        "--use_peft",
        "--bf16",
        "--eval_strategy",
        "epoch",
    ]
    main(command)
    with pytest.raises(SystemExit):
        main(command)
    main([*command, "--resume_from_checkpoint", "true", "--max_steps", "3"])
    settings = json.loads((tmp_path / "out" / "tower" / "tower.json").read_text())["settings"]
    assert (settings["epsilon"], settings["steps"]) == (2 / 255, 3)
    assert "own check" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    "launcher",
    [[], ["--config_file", EXAMPLES / "accelerate" / "zero3.yaml", "--num_processes", "2", UNCOMPILED]],
    ids=["plain", "zero3"],
)
def test_the_example_script_under_accelerate(saved, photos, tmp_path, launcher):
    command = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", str(free_port()), *launcher]
    command += [
        EXAMPLES / "train.py",
        "--config",
        EXAMPLES / "configs" / "paper.yaml",
        *QUICK,
        "--gradient_accumulation_steps",
        "2",
    ]
    command += ["--model_name_or_path", saved("llava"), "--dataset_name", photos, "--learning_rate", "0.01"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    hardened = stock(tmp_path / "trl-adpo-output")[0]
    moved = changed(weights(stock(saved("llava"), dtype=hardened.dtype)[0]), weights(hardened))
    assert moved
    assert all("vision_tower" in name for name in moved)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*/*.yaml")), ids=lambda path: path.name)
def test_example_configs_parse(path):
    if path.parent.name == "accelerate":
        assert load_config_from_file(str(path)).num_processes == yaml.safe_load(path.read_text())["num_processes"]
    else:
        _, args, _ = parse("train", [train.ScriptArguments, AdPOConfig, train.ModelConfig], ["--config", str(path)])
        assert args.epsilon in (2 / 255, 4 / 255)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_stored_help_page_is_that_of_the_settings(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    shown = capsys.readouterr().out
    assert shown == help_pages.page(command), "Run `python -m trl_adpo.commands.help_pages`."
    assert "--model" in shown


def test_trains_help_shows_ours_first_and_never_what_is_refused(capsys):
    pages = []
    for flag in ("--help", "--help_all"):
        with pytest.raises(SystemExit, match="0"):
            main(["train", flag])
        pages.append([line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  --")])
    short, whole = pages
    assert "--epsilon" in short[:5]
    assert whole[: len(short)] == short
    assert "--save_steps" in set(whole) - set(short)
    assert not {"--max_length", "--fsdp", "--sync_ref_model"} & set(whole)


def test_a_dry_run_reports_and_leaves_nothing(saved, photos, tmp_path, capsys):
    line = f"train --model={saved('llava')} --dataset_name {photos} --dry_run --output_dir {tmp_path}/out --push_to_hub"
    main(f"{line} --max_steps 5000 --max_completion_length 2 --save_steps 1".split())
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("of 4 steps", "for 5,000 steps", "GiB", "`image` as image", "Rejected"))
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


def test_a_log_line_is_short_and_loggers_get_everything(saved, tmp_path, capsys):
    class Logger(TrainerCallback):
        def on_log(self, *args, logs, **kwargs):
            received.update(logs)

    received = {}
    trainer_for(saved("llava"), tmp_path, extra={"callbacks": [Logger]}).train()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("step 1/2: loss ")
    assert max(map(len, lines)) <= 100
    assert {"rewards/margins", "time/attack", "grad_norm"} <= set(received)


def test_a_refusal_is_all_that_the_process_says(tmp_path):
    done = subprocess.run([sys.executable, "-m", "trl_adpo", "evaluate"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "error:" in done.stderr.splitlines()[-1]
