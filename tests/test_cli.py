import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file

from tests.training.helpers import changed, stock, weights
from trl_adpo import AdPOConfig
from trl_adpo.cli import COMMANDS, main
from trl_adpo.commands import parse, train

EXAMPLES = Path(__file__).parents[1] / "examples"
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


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--output_dir" in capsys.readouterr().out


def test_the_top_level_help_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, trl_adpo.cli; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --epsilon 4", "Did you mean 4/255"),
        ("train --model_name_or_path m", "--dataset_name"),
        ("train --model_name_or_path m --dataset_name nowhere", "nowhere is neither"),
        ("train --config", "YAML"),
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
    assert "clean_agreement" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    "launcher",
    [[], ["--config_file", EXAMPLES / "accelerate" / "zero3.yaml", "--num_processes", "2"]],
    ids=["plain", "zero3"],
)
def test_the_example_script_under_accelerate(saved, photos, tmp_path, launcher, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    command = [sys.executable, "-m", "accelerate.commands.launch", *launcher, "--main_process_port", str(free_port())]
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
